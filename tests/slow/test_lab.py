"""In a live JupyterLab, each teaching notebook runs from top to bottom, and then again with its cells in reverse."""

import nbformat
import pytest
from helpers import studies, tiny_models
from helpers.lab import browser, notebook_in_lab  # noqa: F401

RUN_CELLS = """async places => {
    const notebook = jupyterapp.shell.currentWidget.content;
    for (const place of places) {
        notebook.activeCellIndex = place;
        await jupyterapp.commands.execute('notebook:run-cell');
    }
    return notebook.model.toJSON().cells.filter(cell => cell.cell_type == 'code');
}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_dense(tmp_path_factory.mktemp("model") / "tiny")


@pytest.mark.parametrize("name", ["rounding", "speed", "research", "explore"])
def test_any_cell_can_run_again_in_any_order(browser, tmp_path, model, name):  # noqa: F811
    assert studies.quantstudy("init", tmp_path).returncode == 0
    path = tmp_path / "notebooks" / f"{name}.ipynb"
    notebook = nbformat.read(path, 4)
    parameters = {} if name == "explore" else studies.for_tiny_model(name, model)
    notebook.cells[1].source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    nbformat.write(notebook, path)
    places = [place for place, cell in enumerate(notebook.cells) if cell.cell_type == "code"]
    with notebook_in_lab(browser, tmp_path, name) as page:
        for order, runs in [(places, len(places)), (places[::-1], 2 * len(places))]:
            cells = page.evaluate(RUN_CELLS, order)
            assert [output for cell in cells for output in cell["outputs"] if output["output_type"] == "error"] == []
            assert max(cell["execution_count"] for cell in cells) == runs
    assert not list(tmp_path.glob("runs/.earlier/*"))  # nothing was measured twice
