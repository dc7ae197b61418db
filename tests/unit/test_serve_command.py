"""A user's own command as a study."""

import pytest
from helpers import configs
from helpers.configs import plan_for, write_config
from helpers.made_up_runs import block, timed_run
from quantstudy.analysis.frames import Results
from quantstudy.analysis.speed import speed_metrics
from quantstudy.config.loader import check_study
from quantstudy.errors import BadInputError
from quantstudy.report.deploying import deployed, describe_change
from quantstudy.runs.records import VariantKey

SAME = {
    "one line": "vllm serve org/m --max-model-len 2048 --no-enable-prefix-caching",
    "continued": "vllm serve org/m \\\n  --max-model-len=2048 \\ \n  --no-enable-prefix-caching",
    "module": "python3 -u -m vllm.entrypoints.openai.api_server --model org/m --max_model_len 2048 "
    "--no-enable-prefix-caching",
    "script": "#!/bin/sh\n# vllm serve old/m\nset -e; cd $HOME\nexec /opt/bin/vllm serve 'org/m' --max-model-len 2048 "
    '--no-enable-prefix-caching "$@" > log 2>&1 &\n',
    "windows": "vllm serve org/m \\\r\n --max-model-len 2048 --no-enable-prefix-caching\r\n",
    "config.yaml": "model: org/m\nmax-model-len: 2048\nenable-prefix-caching: false\n",
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_study(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name].encode())
    study = check_study({"serve": str(tmp_path / name)})
    assert (study.model, study.modes) == ("org/m", ["compiled"])
    assert {key: str(value) for key, value in study.engine_args.items()} == {
        "max_model_len": "2048",
        "enable_prefix_caching": "False",
    }


def test_nothing_is_run_and_what_only_a_shell_knows_is_asked_for_by_name(tmp_path):
    with pytest.raises(BadInputError, match=r"uses \$MODEL, \$\{TP\}, \$\(touch"):
        check_study({"serve": f'vllm serve $MODEL -tp ${{TP}} --seed "$(touch {tmp_path}/ran)"'})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"serve": "start.sh"}, "is no file, and holds 0 commands"),
        ({"serve": "vllm serve a; vllm serve b"}, "2 commands"),
        ({"serve": "vllm serve a --seed '1"}, "Check its quotes"),
        ({"serve": "vllm serve a", "model": "b"}, "Remove `model`"),
    ],
)
def test_a_bad_command_is_explained(values, message):
    with pytest.raises(BadInputError, match=message):
        check_study(values)


def test_the_answer_is_their_command_changed_and_their_key_is_not_stored(tmp_path):
    model = write_config(tmp_path / "model", configs.SMOL_135M)
    command = f"VLLM_LOGGING_LEVEL=ERROR vllm serve {model} --host 0.0.0.0 --max-num-seqs 12 --api-key sk-0123456789"
    results = Results(timed_run(tmp_path, lambda *_: 1, losses={}, serve=command, schemes="int8wo"))
    theirs, ours = (VariantKey(scheme, "compiled") for scheme in ("baseline", "int8wo"))
    assert results.keys == [theirs, ours]
    assert describe_change(results, theirs).startswith("Keep it.")
    assert describe_change(results, ours).startswith("Add `--quantization torchao`")
    printed = deployed(results, ours, "out").in_shell()
    assert all(part in printed for part in ["VLLM_LOGGING_LEVEL=ERROR", "--host 0.0.0.0", "--max-num-seqs 12"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sk-0123456789" in path.read_bytes()]


def test_a_command_that_speculates_is_timed_on_real_text_with_its_own_sampling(tmp_path):
    draft = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
    model = write_config(tmp_path, configs.LLAMA_8B)
    plan = plan_for(model, "H100", serve=f"vllm serve {model} --speculative-config '{draft}'", schemes="fp8")
    assert {(workload.real_text, workload.sampling) for workload in plan.workloads} == {(True, "own")}
    blocks = [block("a", "eager", 1, round, drafted_tokens=40, accepted_tokens=10) for round in range(3)]
    assert next(own.value for name, own, _ in speed_metrics(blocks, None) if name == "acceptance_rate") == 0.25
