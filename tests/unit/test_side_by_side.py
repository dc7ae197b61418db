"""Every free GPU, by one scheduler. No GPU runs anything here."""

import itertools
import json
import os
from unittest import mock

import pytest
from helpers import configs, pretended_worker
from helpers.configs import plan_for, write_config
from helpers.made_up_runs import empty_run
from helpers.studies import ROOT
from quantstudy import hardware
from quantstudy.analysis.frames import Results
from quantstudy.executors.side_by_side import LocalWorkers
from quantstudy.planning.describing import describe_plan
from quantstudy.planning.work import forecast_seconds, jobs_for
from quantstudy.steps import executor_for


@pytest.mark.parametrize(
    ("card", "added"), [("A100", ["w8a8"]), ("H100", ["fp8", "w8a8"]), ("L4", ["fp8", "w8a8"]), ("B200", ["fp8"])]
)
def test_the_default_schemes_suit_the_card(tmp_path, card, added):
    plan = plan_for(write_config(tmp_path, configs.LLAMA_8B), card)
    assert [scheme.name for scheme in plan.ready_schemes] == ["baseline", "int8wo", "int4wo", "awq", "bnb-nf4", *added]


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
