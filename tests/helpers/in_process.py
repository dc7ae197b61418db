"""A study's steps in the test's own process. With a tiny model, most of a notebook's time goes to imports."""

import contextlib
import io
import json
import os
import runpy
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
from quantstudy import steps
from quantstudy.api import Results
from quantstudy.notebooks.runner import with_parameters
from quantstudy.runs.folder import release
from quantstudy.stages import measure as measuring
from quantstudy.stages import preflight, quantize
from quantstudy.stages.search import trials


class _ChildHere:
    """Runs the child's real module on its real job, without a new interpreter."""

    def __init__(self, module, job, log, environment=None):
        self._module, self._job, self._log = module, job, log

    def give(self, job):
        self._job = job

    def stop(self):
        pass

    def wait(self):
        self._log.parent.mkdir(parents=True, exist_ok=True)
        job = io.StringIO(json.dumps(self._job))
        with self._log.open("w") as log, contextlib.redirect_stdout(log), mock.patch("sys.stdin", job):
            warnings.filterwarnings("ignore", ".* found in sys.modules")
            runpy.run_module(self._module, run_name="__main__")


def run_cells(notebook, parameters):
    """Executes the notebook's own cells, with the history that IPython would keep."""
    namespace = {"In": []}
    for cell in with_parameters(notebook, parameters).cells:
        if cell.cell_type == "code":
            namespace["In"].append(cell.source)
            exec(cell.source, namespace)


def _stage_here(run, notebook, label, parameters, environment):
    with mock.patch.dict(os.environ, environment):
        run_cells(notebook, parameters)
    return SimpleNamespace(wait=lambda: None)


@contextlib.contextmanager
def children_here():
    """The check of the data, the quantizer, the evaluator and a search's trials."""
    with pytest.MonkeyPatch.context() as patch:
        for stage in (preflight, quantize, measuring):
            patch.setattr(stage, "Child", _ChildHere)
        patch.setattr(trials, "start_stage", _stage_here)
        yield


def servers_from(launcher):
    """Forks servers from a launcher that has imported vLLM already."""
    return mock.patch.dict(os.environ, launcher.invitation)


def measure(study):
    """Starts the study's run, and executes measure.ipynb for each group."""
    with children_here():
        run, plan = steps.start_run(steps.make_plan(study))
        for group in plan.groups:
            run_cells("measure", {"study": str(run.folder), "group": group.number})
    release(run.folder)
    return Results(run)
