"""A study's steps in the test's own process. With a tiny model, most of a notebook's time goes to imports."""

import contextlib
import importlib
import io
import json
import os
import runpy
import warnings
from unittest import mock

import pytest
from quantstudy import steps
from quantstudy.api import Results
from quantstudy.notebooks.runner import with_parameters
from quantstudy.runs.folder import release
from quantstudy.stages import measure as measuring
from quantstudy.stages import preflight, quantize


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


class _RemoteHere:
    def __init__(self, module, log):
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        self._target = importlib.import_module(module)
        if hasattr(self._target, "Evaluator"):
            self._target = self._target.Evaluator()

    def call(self, method, *arguments):
        return getattr(self._target, method)(*arguments)

    def stop(self):
        pass


def run_cells(notebook, parameters):
    """Executes the notebook's own cells, with the history that IPython would keep."""
    namespace = {"In": []}
    for cell in with_parameters(notebook, parameters).cells:
        if cell.cell_type == "code":
            namespace["In"].append(cell.source)
            exec(cell.source, namespace)


@contextlib.contextmanager
def children_here():
    """The check of the data, the quantizer and the evaluator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantize, "Child", _ChildHere)
        for stage in (preflight, measuring):
            patch.setattr(stage, "Remote", _RemoteHere)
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
