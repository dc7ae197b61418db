"""Real failures, provoked in one study: each is named rightly, and the other variants finish."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import faulty_plugin, in_process, studies
from quantstudy.config.loader import check_study
from quantstudy.planning.planner import make_plan
from quantstudy.serving import server as live_server
from quantstudy.stages.whole_group import served_alone
from safetensors.torch import load_file, save_file

CAUSES = {
    ("no-compiler", "compiled"): ("starting", "found no C++ compiler", "InvalidCxxCompiler"),
    ("untraceable", "compiled"): ("starting", "cannot compile this model", "Data-dependent branching"),
    ("no-dynamo", "compiled"): ("starting", "Dynamo is switched off", "aot_compile"),
    ("small-cache", "eager"): ("starting", "KV cache is too small", "ValueError"),
    ("truncated", "eager"): ("starting", "truncated or damaged", "PytorchStreamReader"),
    ("strange", "eager"): ("starting", "not one that quantstudy knows", "LookupError: a fault that nobody foresaw"),
    ("crashing", "eager"): ("checking", "an instruction that the processor lacks", "Illegal instruction"),
    ("misspelt", "eager"): ("starting", "refused its command line", "--blok-size"),
    ("killed", "eager"): ("timing", "process was killed", "EngineDeadError"),
    ("not-a-number", "eager"): ("checking", "computes NaN", "Out of range float values"),
    ("bad-recipe", "eager"): ("quantizing", "not one that quantstudy knows", "only be applied during one-shot"),
    ("unquantized", "eager"): ("proving", "not what its label says", "0 of 8 layers are quantized"),
}

BASELINE_ALONE = {"schemes": [], "modes": "eager", "tasks": [], "fair_baseline": False}


def _with_fault(name):
    """By an argument, since a server with variables of its own must import vLLM again."""
    return {"scheme": "baseline", "name": name, "engine_args": {"additional_config": {"fault": name}}}


@pytest.fixture(scope="module")
def scratch():
    """The studies' temporary folder. pytest's own paths are too long for the sockets in it."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory, scratch):
    folder = tmp_path_factory.mktemp("failures")
    with_nan = shutil.copytree(tiny_model, folder / "nan")
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, with_nan / "model.safetensors", {"format": "pt"})
    steps = "SmoothQuantModifier: {end: 5}, QuantizationModifier: {scheme: W8A8, targets: [Linear], ignore: [lm_head]}"
    (folder / "recipe.yaml").write_text(f"one_stage: {{some_modifiers: {{{steps}}}}}")  # it fails only when it is run
    plain = {"scheme": "baseline"}
    no_compiler = {"CXX": str(folder / "no-such-g++"), "VLLM_CACHE_ROOT": str(folder / "cache")}
    schemes = [
        plain | {"name": "killed"},
        plain | {"name": "no-compiler", "modes": ["eager", "compiled"], "env": no_compiler},
        _with_fault("untraceable") | {"modes": ["compiled"]},
        plain | {"name": "no-dynamo", "modes": ["compiled"], "env": {"TORCHDYNAMO_DISABLE": 1}},
        _with_fault("strange"),
        _with_fault("crashing"),
        _with_fault("hookless") | {"env": {"OTHER_KERNELS": 1}},  # so it is scored
        plain | {"name": "small-cache", "engine_args": {"kv_cache_memory_bytes": 140_000}},
        _with_fault("misspelt"),
        _with_fault("truncated"),
        {"name": "not-a-number", "checkpoint": with_nan},
        {"name": "bad-recipe", "recipe": folder / "recipe.yaml"},
        _with_fault("unquantized") | {"scheme": "int8wo"},
    ]
    workloads = [{"name": "load", "input_tokens": 16, "output_tokens": 200, "concurrency": 4, "requests": 4}]
    settings = studies.SMALL | {"workloads": workloads, "limit": 4}
    file = studies.write_study(folder, model=tiny_model, schemes=schemes, modes="eager", **settings)
    with studies.started(file, env=os.environ | faulty_plugin.install(folder / "plugin")) as study:
        studies.wait_for(lambda: any(folder.glob("run/records/scores/*")), study)  # the next look is costly
        for _ in range(2):  # after its first death it is started again
            engine = studies.wait_for(lambda: studies.engine_of(folder / "run", "killed"), study)
            studies.wait_for(lambda: studies.is_doing(folder / "run", ("timing", "warming")), study)
            studies.wait_for(lambda: engine.status() != psutil.STATUS_STOPPED, study)  # noqa: B023  # it is its turn
            engine.kill()
            psutil.wait_procs([engine], 10)
        return folder / "run", study.communicate()[0], study.returncode


@pytest.mark.parametrize("variant", CAUSES, ids=lambda variant: variant[0])
def test_a_failure_is_named_in_the_table_the_terminal_and_the_report(finished, variant):
    run, terminal, _ = finished
    row, (stage, meaning, error) = studies.read_variants(run)[variant], CAUSES[variant]
    assert row["status"] == "failed"
    for words in (f"While {stage}", meaning, error):
        assert words in row["reason"]
    assert (run / row["log"]).stat().st_size
    assert all(words in terminal for words in (meaning, error, row["remedy"], row["log"]))
    assert all(words in (run / "report.html").read_text() for words in (meaning, error, row["log"]))
    assert not any(key[:2] == variant for key in studies.read_results(run))


def test_the_other_variants_finish_and_the_command_exits_1(finished):
    run, _, status = finished
    measured = [key for key, row in studies.read_variants(run).items() if row["status"] == "measured"]
    assert (status, measured) == (1, [("baseline", "eager"), ("no-compiler", "eager"), ("hookless", "eager")])
    assert studies.read_results(run)["no-compiler", "eager", "builtin_perplexity", "word_perplexity"][0] > 1
    assert studies.processes_writing_in(run) == {}


def test_a_vllm_without_our_hooks_is_measured_and_the_report_says_what_was_not_proved(finished):
    run, _, _ = finished
    figures = {key[3]: values[0] for key, values in studies.read_results(run).items() if key[0] == "hookless"}
    assert figures["recovery_word_perplexity"] == pytest.approx(100, abs=1)
    assert "speedup" in figures
    assert "kl" not in figures
    assert studies.read_variants(run)["hookless", "eager"]["quantized_layers"] == ""
    assert (run / "report.html").read_text().count("Not proved for") == 2 * 2  # also on the first screen


def test_a_study_leaves_nothing_in_the_temporary_folder(finished, scratch):
    assert list(scratch.iterdir()) == []


def test_a_frozen_engine_is_ended_and_named_but_an_idle_one_is_not(tiny_model, launcher, monkeypatch):
    monkeypatch.setattr(live_server, "LOOK_SECONDS", 0.5)
    plan = make_plan(check_study({"model": str(tiny_model)} | BASELINE_ALONE))
    with in_process.servers_from(launcher), served_alone(plan, plan.variants[0].key) as measurement:
        (key,) = measurement.servers
        engines = []

        def idle_then_freeze(server):
            time.sleep(3)
            assert server.endpoint.complete(prompt="The", max_tokens=1)
            engines.extend(child for child in psutil.Process(server.pid).children() if "EngineCore" in child.name())
            engines[-1].suspend()
            server.endpoint.complete(prompt="The", max_tokens=1)

        assert measurement.attempt(key, "timing", idle_then_freeze) is None
    failure = measurement.outcomes[key].failure
    assert "stopped making progress" in failure.meaning
    assert "did no work; it stood in" in failure.error
    assert (len(engines), studies.survivors(engines)) == (2, [])


def test_a_start_that_hangs_says_where_it_stood(tiny_model, tmp_path):
    template = tmp_path / "template"
    os.mkfifo(template)  # opening it blocks, as a dead network disk would
    file = studies.write_study(
        tmp_path,
        model=tiny_model,
        **BASELINE_ALONE,
        start_timeout=15,
        engine_args={"chat_template": template},
    )
    assert studies.quantstudy("study", file).returncode == 1
    reason = studies.read_variants(tmp_path / "run")["baseline", "eager"]["reason"]
    assert "timed out" in reason
    assert "load_chat_template" in reason
    assert "wait (threading.py" in reason  # the engine, which is idle


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_no_server_outlives_a_command_that_is_stopped(tiny_model, tmp_path, how):
    file = studies.write_study(tmp_path, model=tiny_model, rounds=1000, **BASELINE_ALONE)
    with studies.started(file) as study:
        studies.wait_for(lambda: studies.is_doing(tmp_path / "run", "timing"), study)
        family = [psutil.Process(study.pid), *psutil.Process(study.pid).children(recursive=True)]
        assert any("EngineCore" in process.name() for process in family)
        study.send_signal(how)
        assert studies.survivors(family) == []
        assert "Traceback" not in study.stdout.read()


def test_a_misspelt_task_is_found_before_any_server(tiny_model, tmp_path):
    finished = studies.quantstudy("study", studies.write_study(tmp_path, model=tiny_model, tasks="arc_eazy"))
    assert (finished.returncode, "Did you mean `arc_easy`" in finished.stderr) == (2, True)
    assert not (tmp_path / "run").exists()
