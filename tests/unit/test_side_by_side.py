"""Every free GPU, by one scheduler. No GPU runs anything here."""

import itertools
import json
import os
import time
from unittest import mock

import pytest
from helpers import configs, pretended_worker
from helpers.configs import plan_for, write_config
from helpers.made_up_runs import block, empty_run
from helpers.studies import ROOT
from quantstudy import hardware
from quantstudy.analysis.frames import Results
from quantstudy.analysis.ratios import Comparison
from quantstudy.config.named_files import named_files
from quantstudy.config.study import MODES
from quantstudy.executors.jobs import JobSpec, take_updates
from quantstudy.executors.side_by_side import LocalWorkers, SideBySide
from quantstudy.planning.describing import describe_plan
from quantstudy.planning.work import Job, forecast_seconds, jobs_for
from quantstudy.steps import executor_for


@pytest.mark.parametrize(("card", "eight_bits"), [("A100", "w8a8"), ("H100", "fp8"), ("L4", "fp8"), ("B200", "fp8")])
def test_the_default_schemes_and_modes_suit_the_card(tmp_path, card, eight_bits):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_8B), card)
    compared = [(name, mode) for name in ("baseline", "int8wo", "int4wo", "awq", "bnb-nf4") for mode in MODES[1:]]
    assert plan.ready_variants == [*compared, ("gptq", "compiled"), (eight_bits, "compiled")]
    assert sum(len(group.variants) for group in plan.groups) == 14
    assert "Calibration: 256 samples of 512 tokens" in describe_plan(plan)


def test_a_scheme_that_vllm_never_compiles_runs_in_the_best_mode_that_it_has(tmp_path):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_8B), "H100", schemes="bnb-int8")
    assert [key.mode for key in plan.ready_variants if key.scheme == "bnb-int8"] == ["eager"]


def test_a_gpus_standard_tasks_are_asked_as_model_cards_ask_them(tmp_path):
    for data_set in ("allenai/ai2_arc", "openai/gsm8k"):
        (tmp_path / "data" / data_set).mkdir(parents=True)
    model = write_config(tmp_path / "model", configs.LLAMA_8B)
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages }}")
    plan = plan_for(model, "H100", schemes=[], tasks="standard", data_dir=tmp_path / "data")
    asked = {task.name: (task.num_fewshot, task.chat_template, task.max_gen_tokens) for task in plan.tasks}
    assert asked == {"arc_challenge": (25, None, None), "gsm8k": (8, True, 1024)}
    assert "hellaswag" in plan.untested


@pytest.mark.parametrize("slow_mode", ["eager", "graphs"])
def test_a_slow_host_in_one_bundle_changes_no_compiled_speedup(tmp_path, slow_mode):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_8B), "H100x8", modes=[slow_mode, "compiled"], tasks=[])
    blocks = []
    for group in plan.groups:
        (key,) = group.variants
        seconds = 1.15 if (key.mode, group.bundle) == (slow_mode, plan.groups[-1].bundle) else 1
        blocks += [block(*key, seconds, round, group.number, bundle=group.bundle) for round in range(4)]
    comparison = Comparison(blocks)
    for key in (key for key in plan.ready_variants if key.mode == "compiled" and key.scheme != "baseline"):
        assert comparison.speedup(key, key._replace(scheme="baseline")).interval.value == pytest.approx(1)


def test_the_reference_answers_and_compiles_in_one_bundle_before_the_others_start(tmp_path):
    run, plan = empty_run(tmp_path, "H100x3", schemes="int8wo, int4wo, bnb-nf4")
    workers = mock.Mock()
    stages = SideBySide(run, plan, workers)
    with mock.patch.object(SideBySide, "_spec_for"):
        stages._start_jobs()
        assert workers.start.call_count == 1
        for group in plan.groups[:2]:
            stages._store(group.number, {})
        stages._start_jobs()
    assert workers.start.call_count == 3


def test_the_default_study_uses_all_of_eight_gpus(tmp_path):
    model = write_config(tmp_path, configs.LLAMA_8B)
    plan = plan_for(model, "H100x8")
    assert "side by side on up to 8 free GPUs" in describe_plan(plan)
    assert len(jobs_for(plan)) >= 8
    assert forecast_seconds(plan) < 0.4 * forecast_seconds(plan_for(model, "H100"))
    for _, groups in itertools.groupby(plan.groups, lambda group: group.bundle):
        keys = {key for group in groups for key in group.variants}
        assert all(("baseline", key.mode) in keys for key in keys)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two jobs need two cores")
def test_jobs_keep_to_free_gpus_and_their_own_cores_and_outlive_a_worker(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("QUANTSTUDY_LOCKS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setattr(LocalWorkers, "module", pretended_worker.__name__)
    room = {"assumed": False, "cores": 64, "free_memory_bytes": 10**12}
    machine = hardware.detect_machine("H100x3").model_copy(update=room)
    with mock.patch.multiple(hardware.pynvml, **pretended_worker.NVML):
        run, plan = empty_run(
            tmp_path, machine, schemes="int8wo, int4wo", modes="eager", tasks=[], accuracy_budget=None
        )
    assert plan.machine.places == 2
    with executor_for(run, plan) as stages:
        for group in plan.groups:
            stages.measure(group)

    assert "The worker that was measuring baseline, int4wo is lost, so that is run again." in capsys.readouterr().out
    turns = [json.loads(line) for line in (tmp_path / "turns").read_text().splitlines()]
    assert {gpu for _, _, gpu, _ in turns} == {0, 2}
    at_once = [(one, other) for one, other in itertools.combinations(sorted(turns), 2) if other[0] < one[1]]
    assert at_once
    assert all(one[2] != other[2] and set(one[3]).isdisjoint(other[3]) for one, other in at_once)
    results = Results(run)
    assert all(len({(*block.gpus,) for block in results.blocks if block.bundle == own}) == 1 for own in (1, 3))
    assert list(results.pick("latency", "speedup")["value"]) == pytest.approx([2, 2])


def test_the_study_can_read_what_the_real_worker_posts(tmp_path):
    run, plan = empty_run(tmp_path, schemes="int8wo", modes="eager")
    workers = LocalWorkers(run, plan)
    job = Job(["int8wo"], 1)
    workers.start(job, JobSpec(plan.model_copy(update={"groups": []}), job.schemes, 1, {}, tmp_path / "mailbox"))
    while not (endings := workers.endings()):
        time.sleep(0.2)
    assert [ending.error for ending in endings] == [""]
    ((_, files),) = take_updates(tmp_path / "mailbox")
    assert "notebooks/quantize-int8wo.ipynb" in files
    assert any(name.startswith("records/") for name in files)


def test_a_node_knows_of_a_flags_file_that_only_the_studys_machine_has(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    model = write_config(tmp_path / "model", configs.LLAMA_8B)
    plan = plan_for(model, "H100", schemes=[], engine_args={"chat_template": str(template)})
    template.unlink()
    assert str(template) in [file.name for file in named_files(plan)]
