"""The parameter cells of the real notebooks, run in a live kernel as a person or the runner would run them."""

import json
import shutil
import subprocess
import sys

import nbformat
import pytest
from helpers import configs, studies
from helpers.studies import ROOT
from jupyter_client.manager import KernelManager
from papermill.parameterize import translate_parameters
from quantstudy.config.loader import check_study
from quantstudy.notebooks.runner import with_parameters
from quantstudy.notebooks.study_command import parameters_of
from quantstudy.paths import COPY_MARK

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
        ["mine = 48", edited("limit = mine")],
        [PARAMETERS, translate_parameters("python3", "python", {"model": "m", "limit": 48})],
        [edited("limt = 1"), edited("limit = 48")],
    ],
    ids=range(9),
)
def test_any_python_that_sets_a_parameter_is_honoured(kernel, cells):
    assert kernel.run(*cells, READ) == []
    assert kernel.value("study.limit") == 48


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (edited("limit: 48"), "Write `limit = ...`"),
        ("# Mine\n" + edited("limt = 48"), "Did you mean `limit`"),
        (edited("limt: int = 48"), "Did you mean `limit`"),
        (edited("limt, seed = 48, 0"), "Did you mean `limit`"),
        (edited("if True:\n    limt = 48"), "Did you mean `limit`"),
        (edited("limit = 0"), "greater than or equal to 1"),
        (edited("revision = 1.10"), "may lose a 0"),
        (PARAMETERS.partition("\n")[2], "starts with `# Parameters of`"),
    ],
    ids=range(8),
)
def test_a_mistake_in_the_cell_is_refused_until_it_is_mended(kernel, cell, message):
    (refusal,) = kernel.run(cell, READ)
    assert refusal.startswith("BadInputError")
    assert message in refusal
    assert kernel.run(PARAMETERS, READ) == []


def test_the_value_of_a_removed_line_counts_no_longer(kernel):
    assert kernel.run(edited("limit = 48"), READ, edited("# limit = 48"), READ) == []
    assert kernel.value("study.limit") == "auto"


def test_cells_run_twice_and_take_no_variable_of_the_users(kernel):
    own = "results = timing = chosen = plan = 'mine'\nmodels = ['a', 'b']"
    assert kernel.run(PARAMETERS, own, READ, READ, PLAN, PARAMETERS, READ) == []
    assert len(kernel.run("plan = results.plann", "1 / 0", READ)) == 2
    assert kernel.value("[results, timing, chosen, plan, models]") == [*["mine"] * 4, ["a", "b"]]


@pytest.mark.parametrize(
    "cell",
    [
        "for name in ['baseline']:\n    pass",
        "from quantstudy.api import serve",
        "from math import log",
        "from math import *",
        "limit = 5\nrounds = object()",
        "def model():\n    pass",
    ],
)
def test_a_later_cell_sets_no_parameter_and_keeps_its_variables(kernel, cell):
    assert kernel.run(edited("limit = 48"), READ) == []
    before = kernel.value("study.model_dump(mode='json')")
    assert kernel.run(cell, "ids = [id(value) for value in (name, serve, log, limit, model)]", READ) == []
    assert kernel.value("study.model_dump(mode='json')") == before
    assert kernel.value("ids == [id(value) for value in (name, serve, log, limit, model)]")


def test_a_stage_reads_its_parameters_again_after_its_own_cells_have_used_their_names(kernel):
    read = "from quantstudy.steps import study_overrides\noverrides = study_overrides(globals(), ['study', 'group'])"
    assert kernel.run(cells_of("measure")[0], read, "rounds = object()", read) == []
    assert kernel.value("overrides") == {}


@pytest.mark.parametrize("name", ["study", "quantize", "measure", "report"])
def test_the_runner_can_tell_the_cells_that_came_with_a_notebook(name):
    assert all(cell.id.startswith(f"{name}-") for cell in nbformat.read(PRESENT / f"{name}.ipynb", 4).cells)


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_only_a_cell_that_the_user_added_is_passed_over(tmp_path, keeps_ids):
    sources = {"study-1": "# Parameters of", "mine": "1 / 0", "study-2": "print('went on')", "study-3": "[][0]"}
    cells = [nbformat.v4.new_code_cell(source, id=name if keeps_ids else name[-1]) for name, source in sources.items()]
    cells[0].metadata["tags"] = ["parameters"]
    notebook = nbformat.read(PRESENT / "study.ipynb", 4)
    notebook.cells = cells
    nbformat.write(notebook, tmp_path / "copy.ipynb")
    job = json.dumps({"name": "study", "output": "out.ipynb", "parameters": {"seed": 1}, "file": "copy.ipynb"})
    command = [sys.executable, "-m", "quantstudy.notebooks.runner"]
    finished = subprocess.run(command, input=job, cwd=tmp_path, capture_output=True, text=True)
    assert ("IndexError" if keeps_ids else "ZeroDivisionError") in finished.stderr.splitlines()[-2]
    assert ("failed with ZeroDivisionError, and was passed over" in (tmp_path / "out.ipynb").read_text()) == keeps_ids


def test_a_failing_cell_of_the_users_costs_no_page(tmp_path):
    copies = shutil.copytree(PRESENT, tmp_path / "notebooks")
    (copies / COPY_MARK).touch()
    notebook = nbformat.read(copies / "report.ipynb", 4)
    notebook.cells.insert(-1, nbformat.v4.new_code_cell("results.samples.boxplot('no such column')"))
    nbformat.write(notebook, copies / "report.ipynb")
    finished = studies.quantstudy(
        "report", shutil.copytree(studies.FIRST_RELEASE / "run", tmp_path / "run"), cwd=tmp_path
    )
    assert (finished.returncode, "was passed over" in finished.stderr) == (0, True)
    page = (tmp_path / "run/report.html").read_text()
    assert ("was passed over" in page, "Traceback" in page) == (True, False)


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


@pytest.mark.parametrize("notebooks", [PRESENT, studies.LAST_RELEASE / "notebooks"], ids=["present", "last release"])
@pytest.mark.parametrize("saved", ["name = 'saved'\nlimit = 5\nrevision = 'old'", "limt = 5", "limit = = 5"])
def test_the_study_command_runs_its_file_whatever_was_saved(kernel, notebooks, saved, tmp_path, monkeypatch):
    schemes = [{"scheme": "awq", "calibration": {"samples": 8}}]
    study = check_study({"model": "m", "schemes": schemes, "env": {"A": "true", "B": True}})
    cells = as_the_runner_runs("study", notebooks, saved, parameters_of(study), tmp_path, monkeypatch)
    assert kernel.run(*cells[: cells.index(cell_with("study_from(", notebooks)) + 1]) == []
    assert kernel.value("study.model_dump(mode='json')") == study.model_dump(mode="json")
    assert kernel.value("study.schemes[0].calibration.model_dump(exclude_unset=True)") == {"samples": 8}


@pytest.mark.parametrize("notebooks", [PRESENT, studies.LAST_RELEASE / "notebooks"], ids=["present", "last release"])
@pytest.mark.parametrize(("stage", "own"), [("quantize", "scheme"), ("measure", "group")])
def test_a_stage_in_a_study_takes_nothing_from_its_saved_cell(kernel, notebooks, stage, own, tmp_path, monkeypatch):
    parameters = {"study": "runs/mine", own: 1}
    cells = as_the_runner_runs(stage, notebooks, "model = 'other'\nlimit = 5\n1 / 0", parameters, tmp_path, monkeypatch)
    read = f"from quantstudy.steps import study_overrides\noverrides = study_overrides(globals(), ['study', '{own}'])"
    assert kernel.run(*cells[:4], read) == []
    assert kernel.value("[overrides, study]") == [{}, "runs/mine"]


def test_a_stage_alone_takes_overrides_from_its_cell(kernel):
    read = "from quantstudy.steps import study_overrides\noverrides = study_overrides(globals(), ['study', 'scheme'])"
    assert kernel.run(cells_of("quantize")[0] + "\nlimit: int = 5", read) == []
    assert kernel.value("[overrides, study]") == [{"limit": 5}, "quick"]


@pytest.mark.parametrize(
    "arguments", [["-p", "limit", "9"], ["-y", "limit: 9"], ["-f", "given.yaml", "--cwd", "other"], None], ids=str
)
def test_what_papermill_injects_lies_over_the_cell(tmp_path, arguments):
    notebook = nbformat.read(PRESENT / "study.ipynb", 4)
    notebook.cells = [*notebook.cells[1:3], nbformat.v4.new_code_cell("print([study.limit, study.seed])")]
    notebook.cells[0].source = edited("limit = 200\nseed = 5")
    nbformat.write(notebook, tmp_path / "study.ipynb")
    (tmp_path / "other").mkdir()
    (tmp_path / "given.yaml").write_text("model: m\nlimit: 9")
    (tmp_path / "other/given.yaml").write_text("model: m\nlimit: 1\nseed: 1")
    by_python = ["-c", "import papermill; papermill.execute_notebook('study.ipynb', 'out.ipynb', {'limit': 9})"]
    words = ["-m", "papermill", "study.ipynb", "out.ipynb", *arguments] if arguments else by_python
    subprocess.run([sys.executable, *words], cwd=tmp_path, check=True, capture_output=True)
    assert studies.read_outputs(tmp_path / "out.ipynb")[0].strip() == "[9, 5]"
