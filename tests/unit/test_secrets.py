"""No secret is stored, shown or published. tests/real/test_accidents.py searches all that a real study wrote."""

import json
import os
import shutil

import pytest
from helpers import studies
from helpers.configs import SMOL_135M, plan_for, write_config
from helpers.made_up_runs import FAILURE
from quantstudy import redaction
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.publishing.export import export_scheme
from quantstudy.runs.folder import Run

SECRET = "zq81-invented"
VARIABLES = {
    "TRACKER_APIKEY": f"{SECRET}-1",
    "STORE_PASS": f"{SECRET}-2",
    "NOBODY_WOULD_GUESS": f"{SECRET}-3",
    "VLLM_MY_PLUGIN_LOGIN": f"{SECRET}-4",
    "DATABASE_URL": f"postgres://app:a/{SECRET}-5@db.invalid/app",
    "VLLM_MIRROR_PATH": f"https://{SECRET}-6@mirror.invalid",
}


@pytest.mark.parametrize(
    "given",
    [
        {"env": VARIABLES},
        {"schemes": [{"scheme": "awq", "engine_args": {"api-key": SECRET}, "env": VARIABLES}]},
        {"engine_args": {"otlp_traces_endpoint": f"http://traces.invalid/?auth={SECRET}"}},
        {"engine_args": {"model_loader_extra_config": {"login": {"as": SECRET}}}},
        {"engine_args": {"kv_transfer_config": json.dumps({"kv_connector_extra_config": {"word": SECRET}})}},
        {"engine_args": {"additional_config.word": SECRET}},
    ],
)
def test_a_study_holds_a_reference_and_a_server_gets_the_value(given):
    study = check_study({"model": "m"} | given)
    assert SECRET not in study.model_dump_json()
    assert json.dumps(redaction.revealed(study.model_dump())).count(SECRET) == json.dumps(given).count(SECRET)


def test_settings_that_are_known_to_be_harmless_stay():
    env = {"OMP_NUM_THREADS": "16", "VLLM_CPU_OMP_THREADS_BIND": "0-7|8-15", "CXX": "/opt/g++", "MY_SWITCH": "1"}
    arguments = {"hf_overrides": {"eos_token": "a", "num_key_value_heads": 2}, "max_num_batched_tokens": 8192}
    given = {"env": env, "engine_args": arguments}
    assert check_study({"model": "m"} | given).model_dump(include=set(given)) == given


def test_two_entries_keep_their_own_values_of_one_variable():
    entries = [{"name": name, "scheme": "baseline", "env": {"MY_MODE": name}} for name in ("first", "second")]
    study = check_study({"model": "m", "schemes": entries})
    assert [redaction.revealed(entry.env) for entry in study.schemes] == [entry["env"] for entry in entries]


def test_a_reference_takes_the_shells_variable_or_is_refused(monkeypatch):
    given = {"model": "m", "env": {"THEIRS": "${MINE}"}}
    with pytest.raises(BadInputError, match="Export MINE"):
        check_study(given)
    monkeypatch.setenv("MINE", SECRET)
    assert redaction.revealed(check_study(given).env) == {"THEIRS": SECRET}


def test_a_hidden_setting_changes_the_keys_and_a_renewed_credential_does_not(tmp_path):
    model = write_config(tmp_path, SMOL_135M)

    def keys(**env):
        return plan_for(model, schemes=[], env=env).cache_keys

    assert keys(MY_MODE="careful") != keys(MY_MODE="hasty")
    assert keys(MY_TOKEN="old one", MY_URL="s3://a:old@b") == keys(MY_TOKEN="new one", MY_URL="s3://a:new@b")


@pytest.mark.parametrize(
    "given", [{"model": "m", "env": f"{{KEY: {SECRET}"}, {"model": "m", "seed": f"https://me:{SECRET}@a.invalid"}]
)
def test_a_refusal_does_not_repeat_it(given):
    with pytest.raises(BadInputError) as refusal:
        check_study(given)
    assert SECRET not in str(refusal.value)


def test_a_log_has_neither_the_studys_secrets_nor_the_shells(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CLOUD_SECRET", f'{SECRET}"shell')
    check_study({"model": "m", "env": VARIABLES})
    (tmp_path / "talker.py").write_text(f"import os\nos.system('env')\nprint(os.environ)\nexit('Bearer {SECRET}')")
    with pytest.raises(ChildFailedError):
        Child("talker", None, tmp_path / "a.log").wait()
    log = (tmp_path / "a.log").read_text()
    assert (SECRET in log, "CLOUD_SECRET=${CLOUD_SECRET}" in log, log.endswith("Bearer ***\n")) == (False, True, True)


def test_a_run_that_an_earlier_release_stored_with_secrets_gives_none_away(tmp_path):
    run = Run(shutil.copytree(studies.LAST_RELEASE / "run", tmp_path / "run", ignore=shutil.ignore_patterns("*.csv")))
    manifest = json.loads((run.folder / "run.json").read_text())
    manifest["plan"]["study"]["env"] = {"STORE_PASS": SECRET}
    for variant in manifest["plan"]["variants"]:
        variant["env"]["STORE_PASS"] = variant["deployment"]["env"]["STORE_PASS"] = SECRET
    (run.folder / "run.json").write_text(json.dumps(manifest))
    group = json.loads((run.folder / "groups/0001.json").read_text())
    group["outcomes"][-1]["failure"] = FAILURE.model_dump() | {"error": f"OSError: {SECRET}"}
    (run.folder / "groups/0001.json").write_text(json.dumps(group))

    said = export_scheme(Results(run.folder), "baseline", tmp_path / "out/export")
    published = studies.quantstudy("publish", run.folder, "--to", tmp_path / "out/reports")
    assert (published.returncode, SECRET in said + published.stderr) == (0, False), published.stderr
    assert studies.files_holding(SECRET, tmp_path / "out") == []
    assert 'export STORE_PASS="${STORE_PASS:?}"' in (tmp_path / "out/export/serve.sh").read_text()
