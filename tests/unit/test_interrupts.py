"""Any sequence of interrupts, repeats and changes ends as a fresh run does. Only the servers and lm-eval are fakes."""

import contextlib
import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from helpers import made_up_runs as made_up
from helpers.configs import SMOL_135M, plan_for, write_config
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from quantstudy.analysis.frames import Results
from quantstudy.analysis.looks import GrowingTask
from quantstudy.analysis.missing import missing
from quantstudy.runs.folder import Run
from quantstudy.stages import judge, timing, whole_group
from quantstudy.stages.measure import Measurement

SECONDS = {"baseline": 1, "int8wo": 0.8, "int4wo": 0.5, "bnb-nf4": 2}
LOSSES = {"baseline": 0, "int8wo": 0.001, "int4wo": 0.2, "bnb-nf4": 0.02}
FIRST = made_up.JUDGED | {"schemes": ["int8wo"], "modes": "eager", "workloads": made_up.WORKLOADS[:1], "name": "run"}
FIRST |= {"rounds": 2, "precision": None, "limit": 50, "fair_baseline": False}
MACHINES = [None, "9.0,80,1", "9.0,80,8"]
CHANGES = [
    {},
    {"schemes": ["int8wo", "int4wo"]},
    {"schemes": ["bnb-nf4", "int4wo", "int8wo"]},
    {"schemes": ["int4wo"]},
    {"modes": ["eager", "compiled"]},
    {"workloads": made_up.WORKLOADS},
    {"workloads": [{"name": "latency", "input_tokens": 99}]},
    {"rounds": 4},
    {"limit": 100},
    {"seed": 1},
    {"accuracy_budget": {"recovery": 90}},
]


class Timer:
    def __init__(self, traffic, group, repeat, bundle, *_):
        self.place = {"group": group, "repeat": repeat, "bundle": bundle}

    def warm_up(self, endpoint, workloads):
        return True

    def time_block(self, server, workload, round):
        seconds = SECONDS[server.variant.scheme] * workload.total_tokens / 100
        return made_up.block(*server.variant, seconds, round, workload=workload.name, **self.place)


class Pretending(Measurement):
    def evaluator(self):
        return self

    def start_servers(self):
        self.servers = {key: SimpleNamespace(variant=key, endpoint=None) for key in self.group.variants}

    def prove(self):
        for key, outcome in self.outcomes.items():
            outcome.proof = made_up.outcome(*key).proof

    def attempt(self, key, stage, work, usual_seconds=0):
        return work(self.servers[key])

    def read_memory(self):
        pass

    def call(self, method, *arguments):
        if method == "load":
            return [GrowingTask("text", [200], "perplexity", made_up.ENTRY)]
        *_, server, step, _ = arguments
        self.run.sketch_folder(self.plan, made_up.ENTRY).mkdir(parents=True, exist_ok=True)
        loss = LOSSES[server.variant.scheme] * (1 + self.plan.study.seed)
        return made_up.scores(server.variant.scheme, loss, step.limit)


@pytest.fixture(autouse=True)
def _without_servers(monkeypatch):
    monkeypatch.setattr(timing, "BlockTimer", Timer)
    monkeypatch.setattr(timing, "Traffic", mock.Mock())
    monkeypatch.setattr(judge, "check_mode", lambda *_: made_up.outcome("any", "eager").check)


def work(run, records_until_interrupt=None):
    """What study.ipynb's work cell does."""
    count = itertools.count()
    add = Run.add

    def add_or_interrupt(self, record):
        if next(count) == records_until_interrupt:
            raise KeyboardInterrupt
        add(self, record)

    with mock.patch.object(Run, "add", add_or_interrupt), contextlib.suppress(KeyboardInterrupt):
        for group in run.plan.groups:
            if missing(run.plan, run).part_of(group).variants:
                whole_group.measure(Pretending(run, run.plan, group.number, mock.Mock(gpus=())))


def records_of(run):
    return {path: path.read_bytes() for path in run.record_files()}


def figures_of(run):
    """Speeds have no noise here, so the number of rounds changes no value. It does change their intervals."""
    figures = Results(run).figures.set_index(["scheme", "mode", "workload", "metric"]).sort_index()
    is_accuracy = figures.index.get_level_values("workload") == "text"
    return figures["value"], figures.loc[is_accuracy, ["low", "high"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("interrupts") / "model", SMOL_135M)


interrupts = st.lists(st.none() | st.integers(0, 14), min_size=1, max_size=2)


@settings(max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(CHANGES), interrupts), max_size=4), st.sampled_from(MACHINES))
def test_no_record_is_lost_and_the_figures_are_those_of_a_fresh_run(model, history, gpus):
    with tempfile.TemporaryDirectory() as folder:

        def opened(study, place):
            return made_up.reopened(plan_for(model, gpus, output_dir=str(Path(folder, place)), **study))

        study = FIRST
        stored = {}
        for change, passes in [*history, ({}, [None])]:
            study = study | change
            run = opened(study, "disturbed")
            for records_until_interrupt in passes:
                work(run, records_until_interrupt)
                assert stored.items() <= records_of(run).items()
                stored = records_of(run)

        work(run)
        assert records_of(run) == stored
        fresh = opened(study, "fresh")
        work(fresh)
        for found, expected in zip(figures_of(run), figures_of(fresh), strict=True):
            assert list(found.index) == list(expected.index) != []
            np.testing.assert_allclose(found, expected, rtol=1e-6)
        assert opened(study, "disturbed").plan.groups == []


def test_a_finished_study_on_many_gpus_starts_no_server(model, tmp_path):
    plan = plan_for(model, "9.0,80,8", output_dir=str(tmp_path), **FIRST | {"schemes": ["int8wo", "int4wo"]})
    work(made_up.reopened(plan))
    assert made_up.reopened(plan).plan.groups == []
