"""The parameter cells of the real notebooks, run in a live kernel as a person or the runner would run them."""

import json
import shutil

import nbformat
import pytest
from helpers import configs
from helpers.studies import ROOT
from jupyter_client.manager import KernelManager
from papermill.parameterize import translate_parameters
from quantstudy.config.loader import check_study
from quantstudy.notebooks.runner import with_parameters
from quantstudy.notebooks.study_command import parameters_of
from quantstudy.paths import COPY_MARK
from quantstudy.runs.folder import claim, release

PRESENT = ROOT / "notebooks"
LIMIT = 'limit = "auto"'
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def code_of(notebook):
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def cells_of(name, notebooks=PRESENT):
    return code_of(nbformat.read(notebooks / f"{name}.ipynb", 4))


def cell_with(text, notebooks=PRESENT):
    (source,) = [source for source in cells_of("study", notebooks) if text in source]
    return source


PARAMETERS = cells_of("study")[0]
READ = cell_with("study_from(")
PLAN = cell_with("make_plan(")
START = cell_with("start_run(")


def edited(new, old=LIMIT, cell=PARAMETERS):
    assert old in cell
    return cell.replace(old, new)


class Kernel:
    def __init__(self, client, folder):
        self.client = client
        self.folder = folder
        self.printed = ""

    def run(self, *cells):
        """Runs every cell, even after an error, and returns the errors."""
        replies = [self._execute(cell) for cell in cells]
        return [f"{reply['ename']}: {reply['evalue']}" for reply in replies if reply["status"] == "error"]

    def value(self, expression):
        self.printed = ""
        reply = self._execute(f"print(__import__('json').dumps({expression}))", store_history=False)
        assert reply["status"] == "ok", reply["evalue"]
        return json.loads(self.printed)

    def holds(self):
        return self.value("[name for name in ('study', 'whole_plan', 'run', 'plan') if name in globals()]")

    def reset(self):
        self._execute("get_ipython().reset()", store_history=False)

    def _execute(self, source, **options):
        def note(message):
            self.printed += message["content"].get("text", "")

        reply = self.client.execute_interactive(source, stop_on_error=False, output_hook=note, timeout=300, **options)
        return reply["content"]


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    configs.write_config(folder / MODEL, configs.SMOL_135M)
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=300)
        kernel = Kernel(client, folder)
        # A reset collects garbage, which is slow unless the imported modules are set aside.
        assert kernel.run("import gc, quantstudy.api, quantstudy.steps; gc.freeze()", "%xmode minimal") == []
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.reset()
    return shared_kernel


@pytest.mark.parametrize(
    "cells",
    [
        [edited("limit: int = 48")],
        [edited("limit, seed = 48, 0")],
        [edited("limit = 40\nlimit += 8")],
        [edited("limit = 200\nif True:\n    limit = 48")],
        [edited("_half = 24\nLimit = 2 * _half")],
        [edited("%env ANY=1\nlimit = 200\n%time limit = 48")],
        [PARAMETERS, "own_variable = 48\nlimit = own_variable"],
        [edited("limit = 48"), f"model = '{MODEL}'"],
        [edited("limit = 48").partition("\n")[2]],
        [PARAMETERS.partition("\n")[2], translate_parameters("python3", "python", {"model": "m", "limit": 48})],
        [edited("limt = 1"), edited("limit = 48")],
    ],
    ids=range(11),
)
def test_any_python_that_sets_a_parameter_is_honoured(kernel, cells):
    assert kernel.run(*cells, READ) == []
    assert kernel.value("study.limit") == 48


@pytest.mark.parametrize("notebooks", [PRESENT])
def test_an_annotated_list_and_a_revision_are_taken_as_typed(kernel, notebooks):
    cell = edited('schemes: list[str] = ["awq"]', "schemes = None", cells_of("study", notebooks)[0])
    assert kernel.run(edited("revision = 1.10", "revision = None", cell), cell_with("study_from(", notebooks)) == []
    assert kernel.value("[study.schemes[0].scheme, study.revision]") == ["awq", "1.10"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([edited("limit: 48")], "Write `limit = 48`"),
        ([PARAMETERS, "limit: 48"], "Write `limit = 48`"),
        ([edited("limit = 200\nlimit == 48")], "`limit == 48` sets nothing"),
        (["# Mine\n" + edited("limt = 48")], "Did you mean `limit`"),
        ([edited("limt = 48").partition("\n")[2]], "Did you mean `limit`"),
        ([edited("limt: int = 48")], "Did you mean `limit`"),
        ([edited("limt, seed = 48, 0")], "Did you mean `limit`"),
        ([edited("if True:\n    limt = 48")], "Did you mean `limit`"),
        ([PARAMETERS, "limt = 48"], "Did you mean `limit`"),
        ([edited("if False:\n    limit = 48")], "outside any `if`"),
        ([edited("limit *= 2")], "no plain line"),
        ([edited("%time limit = 48")], "no plain line"),
        (["%%time\n" + PARAMETERS], "no cell magic"),
        ([edited("limit = fifty")], "failed, so the parameters are incomplete"),
        ([edited("limit = = 48")], "failed, so the parameters are incomplete"),
        ([edited("limit = 0")], "greater than or equal to 1"),
        ([], "must run before this one each time"),
    ],
    ids=range(17),
)
def test_what_cannot_be_honoured_is_refused_and_leaves_no_study(kernel, cells, message):
    assert kernel.run(PARAMETERS, READ) == []
    refusal = kernel.run(*cells, READ)[-1]
    assert refusal.startswith("BadInputError")
    assert message in refusal
    assert kernel.holds() == []
    assert kernel.run(PARAMETERS, READ) == []


def test_the_value_of_a_removed_line_is_refused_once_and_then_gone(kernel):
    assert kernel.run(edited("limit = 48"), READ) == []
    (refusal,) = kernel.run(edited("# limit = 48"), READ)
    assert "a value for `limit`" in refusal
    assert kernel.run(edited("# limit = 48"), READ) == []
    assert kernel.value("study.limit") == "auto"


@pytest.mark.parametrize("notebooks", [PRESENT])
@pytest.mark.parametrize(
    ("line", "message", "left"),
    [
        ("limit = 0", "greater than or equal to 1", []),
        ("limit = fifty", "'fifty' is not defined", []),
        ("limit = 200\nreference = 'int5wo'", "int5wo", ["study"]),
    ],
)
def test_no_cell_goes_on_with_the_previous_plan(kernel, notebooks, line, message, left):
    read = cell_with("study_from(", notebooks)
    assert kernel.run(PARAMETERS, read, PLAN, "run = plan = 'previous'") == []
    errors = kernel.run(edited(line), read, PLAN, START)
    assert message in errors[0]
    assert errors[-1] == "NameError: name 'whole_plan' is not defined"
    assert "There is no `whole_plan` for the present parameters" in kernel.printed
    assert kernel.holds() == left


def test_a_parameters_cell_that_fails_ends_the_plan_even_if_the_next_cell_is_skipped(kernel):
    assert kernel.run(PARAMETERS, READ, PLAN) == []
    assert len(kernel.run(edited("limit = = 48"))) == 1
    assert kernel.holds() == []


def test_a_refused_start_leaves_no_run_and_an_error_of_ones_own_takes_nothing(kernel):
    assert kernel.run(edited("name = 'taken'", "name = None"), READ, PLAN, "run = plan = 'previous'") == []
    assert len(kernel.run("model = 'mine'\n1 / 0")) == 1
    assert kernel.holds() == ["study", "whole_plan", "run", "plan"]
    claim(kernel.folder / "runs/taken")
    (refusal,) = kernel.run(START)
    release(kernel.folder / "runs/taken")
    assert "Another study is filling" in refusal
    assert kernel.holds() == ["study", "whole_plan"]


def as_the_runner_runs(name, notebooks, saved, parameters, folder, monkeypatch):
    """The cells of a user's copy that has `saved` at the end of its parameters cell, and a cell added after that."""
    copies = shutil.copytree(notebooks, folder / "notebooks")
    (copies / COPY_MARK).touch()
    notebook = nbformat.read(copies / f"{name}.ipynb", 4)
    (index,) = [index for index, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", [])]
    notebook.cells[index].source += f"\n{saved}"
    notebook.cells.insert(index + 1, nbformat.v4.new_code_cell("seed = 7\nstudy = 'added'"))
    nbformat.write(notebook, copies / f"{name}.ipynb")
    monkeypatch.chdir(folder)
    return code_of(with_parameters(name, parameters))


@pytest.mark.parametrize("notebooks", [PRESENT])
@pytest.mark.parametrize("saved", ["name = 'saved'\nlimit = 5\nrevision = 'old'", "limt = 5", "limit = = 5"])
def test_the_study_command_runs_its_file_whatever_was_saved(kernel, notebooks, saved, tmp_path, monkeypatch):
    schemes = [{"scheme": "awq", "calibration": {"samples": 8}}]
    study = check_study({"model": "m", "schemes": schemes, "env": {"A": "true", "B": True}})
    cells = as_the_runner_runs("study", notebooks, saved, parameters_of(study), tmp_path, monkeypatch)
    assert kernel.run(*cells[:4]) == []
    assert kernel.value("study.model_dump(mode='json')") == study.model_dump(mode="json")
    assert kernel.value("study.schemes[0].calibration.model_dump(exclude_unset=True)") == {"samples": 8}


@pytest.mark.parametrize("notebooks", [PRESENT])
@pytest.mark.parametrize(("stage", "own"), [("quantize", "scheme"), ("measure", "group")])
def test_a_stage_in_a_study_takes_nothing_from_its_saved_cell(kernel, notebooks, stage, own, tmp_path, monkeypatch):
    parameters = {"study": "runs/mine", own: 1}
    cells = as_the_runner_runs(stage, notebooks, "model = 'other'\nlimit = 5\n1 / 0", parameters, tmp_path, monkeypatch)
    read = f"from quantstudy.steps import study_overrides\noverrides = study_overrides(globals(), ['study', '{own}'])"
    assert kernel.run(*cells[:3], read) == []
    assert kernel.value("[overrides, study]") == [{}, "runs/mine"]


def test_a_stage_alone_takes_overrides_from_its_cell(kernel):
    read = "from quantstudy.steps import study_overrides\noverrides = study_overrides(globals(), ['study', 'scheme'])"
    assert kernel.run(cells_of("quantize")[0] + "\nlimit: int = 5", read) == []
    assert kernel.value("[overrides, study]") == [{"limit": 5}, "quick"]


def under_papermill(kernel, arguments, injected):
    """Runs a saved edit of the cell as the papermill command would, and returns the errors."""
    command = ["python", "-m", "papermill", "study.ipynb", "out.ipynb", *arguments]
    begin = f"from unittest import mock\n_parent = mock.patch('psutil.Process.cmdline', return_value={command!r})"
    saved = edited("limit = 5")
    injected_cell = translate_parameters("python3", "python", injected)
    return kernel.run(begin, "_parent.start()", saved, injected_cell, READ, "_parent.stop()")


@pytest.mark.parametrize(
    ("file", "arguments", "injected", "expected"),
    [
        ("model: m\nrevision: 1.10", [], {"model": "m", "revision": 1.1}, ["m", "1.10", "auto"]),
        ("model: m\nrevision: a", ["-p", "revision", "0123"], {"model": "m", "revision": 123}, ["m", "0123", "auto"]),
        ("model: m\nlimit: 1", ["-y", "limit: 9"], {"model": "m", "limit": 9}, ["m", None, 9]),
        ("revision: 1.10", [], {"revision": 1.1}, [MODEL, "1.10", 5]),
        ("revision: a", ["-p", "model", "m"], {"revision": "a", "model": "m"}, ["m", "a", 5]),
    ],
)
def test_papermills_file_is_the_whole_study_if_it_names_a_model(kernel, file, arguments, injected, expected):
    (kernel.folder / "given.yaml").write_text(file)
    assert under_papermill(kernel, ["-f", "given.yaml", *arguments], injected) == []
    assert kernel.value("[study.model, study.revision, study.limit]") == expected
