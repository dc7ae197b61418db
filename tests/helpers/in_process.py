"""A study's steps in the test's own process. With a tiny model, most of a notebook's time goes to imports."""

import contextlib
import io
import json
import runpy
import warnings
from unittest import mock

import pytest
from quantstudy import steps
from quantstudy.api import Results
from quantstudy.runs.folder import release
from quantstudy.serving.launcher import ADDRESS_VARIABLE
from quantstudy.stages import preflight, quantize, scoring


class _ChildHere:
    """Runs the child's real module on its real job, without a new interpreter."""

    def __init__(self, module, job, log, environment=None):
        self._module, self._job, self._log = module, job, log

    def wait(self):
        self._log.parent.mkdir(parents=True, exist_ok=True)
        job = io.StringIO(json.dumps(self._job))
        with self._log.open("w") as log, contextlib.redirect_stdout(log), mock.patch("sys.stdin", job):
            warnings.filterwarnings("ignore", ".* found in sys.modules")
            runpy.run_module(self._module, run_name="__main__")


@contextlib.contextmanager
def children_here():
    """The check of the data, the quantizer and the evaluator."""
    with pytest.MonkeyPatch.context() as patch:
        for stage in (preflight, quantize, scoring):
            patch.setattr(stage, "Child", _ChildHere)
        yield


@contextlib.contextmanager
def servers_from(launcher):
    """Forks servers from a launcher that has imported vLLM already. They end with their group, as without it."""
    finish = steps.Measurement.finish

    def finish_and_stop(measurement):
        launcher.stop([str(key) for key in measurement.group.variants])
        return finish(measurement)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ADDRESS_VARIABLE, launcher.address)
        patch.setattr(steps.Measurement, "finish", finish_and_stop)
        yield


def measure(study):
    """The steps of study.ipynb and measure.ipynb."""
    with children_here():
        run, plan = steps.start_run(steps.make_plan(study))
        for group in plan.groups:
            measurement = steps.Measurement(run, plan, group.number)
            measurement.start_servers()
            measurement.prove()
            steps.check_modes(measurement)
            steps.score(measurement)
            steps.Timing(measurement).take_turns()
            measurement.finish()
    release(run.folder)
    return Results(run)
