"""An export is safe to start, and is what was measured. tests/real/test_accidents.py starts one on real vLLM."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.configs import SMOL_135M, deployment, write_config
from helpers.made_up_runs import timed_run
from quantstudy.analysis.frames import Results
from quantstudy.cache import mark_checkpoint, mark_of
from quantstudy.errors import BadInputError
from quantstudy.publishing.export import REMADE, export_scheme
from quantstudy.report import sections
from quantstudy.runs.records import Quantized
from quantstudy.stages.quantize import remake_checkpoint
from safetensors.numpy import save_file

FAKE_VLLM = f"""#!{sys.executable}
import json, os, sys, time
print(json.dumps([os.getpid(), sys.argv[1:], dict(os.environ)]), flush=True)
time.sleep(float(os.environ.get("LINGER", 0)))
"""


def write_checkpoint(folder, value=1):
    write_config(folder / "additional_chat_templates", {})
    save_file({"weight": np.full(4096, value, np.float16)}, folder / "model.safetensors")
    mark_checkpoint(folder, seconds=1)
    return folder


@pytest.fixture
def results(tmp_path):
    given = {"name": "given", "checkpoint": write_config(tmp_path / "other", SMOL_135M)}
    run = timed_run(tmp_path, lambda *_: 1, losses={}, modes="eager", schemes=["w8a8", given])
    run.add(Quantized(scheme="w8a8", digest=mark_of(write_checkpoint(run.plan.scheme("w8a8").folder)).digest))
    return Results(run)


@pytest.fixture
def start(results, tmp_path):
    (tmp_path / "vllm").write_text(FAKE_VLLM)
    (tmp_path / "vllm").chmod(0o755)

    def start(scheme, *arguments, **variables):
        export_scheme(results, scheme, tmp_path / scheme)
        environment = os.environ | {"PATH": f"{tmp_path}:{os.defpath}"} | variables
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([tmp_path / scheme / "serve.sh", *arguments], env=environment, **output)

    return start


def test_it_listens_on_loopback_answers_to_the_original_and_becomes_vllm(start, results):
    script = start("w8a8", "--port", "9", "--hos", "0.0.0.0", LINGER="30")
    pid, arguments, _ = json.loads(script.stdout.readline())
    script.terminate()
    assert (pid, script.wait()) == (script.pid, -signal.SIGTERM)
    assert arguments[-6:] == ["--port", "9", "--hos", "0.0.0.0", "--host", "127.0.0.1"]  # vLLM takes the last
    assert {results.study.model, "model", "model-w8a8"} <= set(arguments)


@pytest.mark.parametrize("opening", [["--host", "0.0.0.0"], ["--host=::"], ["--host", ""]])
def test_it_is_not_opened_without_a_key(start, opening):
    script = start("baseline", *opening)
    output, errors = script.communicate()
    assert (script.returncode, output, "Set VLLM_API_KEY" in errors) == (2, "", True)


@pytest.mark.parametrize(("arguments", "variables"), [(["--api-key", "a b"], {}), ([], {"VLLM_API_KEY": "a b"})])
def test_with_a_key_it_is_opened_and_every_route_is_guarded(start, arguments, variables):
    _, given, environment = json.loads(start("w8a8", "--host", "0.0.0.0", *arguments, **variables).communicate()[0])
    assert given[-4:] == ["--middleware", "require_key.RequireKey", "--host", "0.0.0.0"]
    assert (environment["VLLM_API_KEY"], "a b" in given) == ("a b", False)


def test_a_given_checkpoint_is_served_with_the_tokenizer_and_template_that_scored_it(start, results):
    _, arguments, _ = json.loads(start("given").communicate()[0])
    assert arguments[arguments.index("--tokenizer") + 1] == results.study.model


def test_it_samples_as_the_measured_server_did(results, tmp_path):
    variant = results.plan.variants[0]
    assert "--generation-config" not in variant.command.words + deployment(variant).words
    variant.server.shared.flags["generation_config"] = "vllm"  # as earlier releases measured
    assert "--generation-config vllm" in export_scheme(results, "baseline", tmp_path / "out")


def test_every_printed_command_stays_on_loopback_and_a_card_has_no_path(results, tmp_path):
    page = sections.deployment(results).data
    assert page.count("vllm serve") == page.count("--host 127.0.0.1") == 3
    for scheme in results.schemes:
        assert export_scheme(results, scheme, tmp_path / scheme).endswith("--host 127.0.0.1")
        card = (tmp_path / scheme / "README.md").read_text()
        assert ("--host 127.0.0.1" in card, tmp_path.name in card, REMADE in card) == (True, False, False)
    assert (tmp_path / "w8a8/additional_chat_templates/config.json").exists()


def flip_a_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\1")


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 1000), flip_a_byte, Path.unlink])
def test_damaged_weights_are_set_aside_and_a_new_checkpoint_says_so(results, tmp_path, damage, capsys):
    folder = results.plan.scheme("w8a8").folder
    damage(folder / "model.safetensors")
    with pytest.raises(BadInputError, match="not in this machine's cache"):
        export_scheme(results, "w8a8", tmp_path / "out")
    assert "model.safetensors is damaged" in capsys.readouterr().out
    export_scheme(results, "w8a8", tmp_path / "out", remake=lambda _: write_checkpoint(folder, value=2))
    assert REMADE in (tmp_path / "out/README.md").read_text()


def test_a_model_that_has_changed_since_the_study_is_refused(results, tmp_path):
    write_config(tmp_path / "model", SMOL_135M | {"rms_norm_eps": 0.5})
    with pytest.raises(BadInputError, match="changed since the study"):
        export_scheme(results, "baseline", tmp_path / "out")
    with pytest.raises(BadInputError, match="changed since the study"):
        remake_checkpoint(results.plan, "w8a8")
