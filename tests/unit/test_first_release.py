"""What was written against the first release keeps working. tests/first_release holds its files, unchanged."""

import ast
import inspect
import re
import shutil

import nbformat
import pytest
from helpers import configs, studies
from helpers.studies import FIRST_RELEASE
from quantstudy import api
from quantstudy.config.loader import check_study, read_study
from quantstudy.errors import BadInputError, ExplainedError
from quantstudy.hardware import detect_machine
from quantstudy.planning import cache_keys, compatibility, resolve
from quantstudy.planning.planner import make_plan
from quantstudy.report.csv_files import csv_files
from quantstudy.report.render import render_report
from quantstudy.runs.folder import FORMAT, Run
from quantstudy.stages.resume import Carryover

API = (FIRST_RELEASE / "api.md").read_text()


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(FIRST_RELEASE / "run", tmp_path / "run"))


@pytest.mark.parametrize("path", sorted(FIRST_RELEASE.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_copied_notebook_finds_all_that_it_imports(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    imports = [node for node in ast.parse(code).body if isinstance(node, ast.ImportFrom)]
    namespace = {}
    exec(compile(ast.Module(imports, []), path.name, "exec"), namespace)
    assert {alias.name for node in imports for alias in node.names} <= set(namespace)


def test_its_explore_notebook_runs_unchanged(tmp_path):
    """tests/real runs the other four in a study."""
    finished = studies.papermill(FIRST_RELEASE / "notebooks/explore", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert 'class="verdict"' in studies.read_outputs(tmp_path / "out.ipynb")[0]


def test_the_example_and_the_charts_in_its_api_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", API, re.DOTALL)[1], namespace)
    assert (tmp_path / "latency.png").stat().st_size
    rows = re.findall(r"^\| `(plots|curves)` \| (.*) \|$", API, re.MULTILINE)
    functions = [getattr(namespace[module], name) for module, names in rows for name in re.findall(r"\w+", names)]
    assert len(functions) == 9
    results = api.open_run(FIRST_RELEASE / "run")
    assert all(chart.figure.axes for function in functions for chart in function(results))
    assert issubclass(BadInputError, ExplainedError)


def test_serving_takes_the_arguments_that_its_api_names():
    """tests/real calls them on a live server."""
    inspect.signature(api.serve).bind("model", "w8a8", "eager", max_tokens=1024, concurrency=8, seed=1)
    inspect.signature(api.Server.prompt).bind("self", "text", max_tokens=64, chat=False)
    inspect.signature(api.Server.time).bind("self", input_tokens=64, output_tokens=16, concurrency=2, rounds=5)
    with pytest.raises(TypeError):
        inspect.signature(api.Server.time).bind("self", no_such_argument=1)


@pytest.mark.parametrize("file", sorted(FIRST_RELEASE.glob("params/*.yaml")), ids=lambda file: file.stem)
def test_its_study_files_plan(file, tmp_path, monkeypatch):
    configs.write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    gpus = configs.GPU_STUDIES.get(file.stem)
    plan = make_plan(read_study(file), detect_machine(gpus) if gpus else configs.cpu(32))
    skipped = {variant.scheme for variant in plan.variants if variant.status == "skipped"}
    assert plan.reference == "baseline"
    assert skipped <= {"bnb-int8", "int8dq", "float8dq"}  # in modes that they never ran in


def test_its_run_opens_whole_and_renders(run, tmp_path):
    assert run.manifest.format == 1
    for name, text in csv_files(api.Results(run)).items():
        (tmp_path / name).write_text(text)
    stored, opened = studies.read_results(run.folder), studies.read_results(tmp_path)
    assert stored
    assert set(stored) <= set(opened)
    timed = {workload.name for workload in run.plan.workloads}
    # Absolute speeds are now read from one scale, which moves them a little.
    changed = [key for key in stored if opened[key] != pytest.approx(stored[key], nan_ok=True)]
    assert [key for key in changed if key[2] not in timed or key[3].endswith("speedup")] == []
    assert [key for key in changed if opened[key][0] != pytest.approx(stored[key][0], rel=0.15)] == []
    for key, row in studies.read_variants(run.folder).items():
        assert row.items() <= studies.read_variants(tmp_path)[key].items()
    assert "2 measured" in render_report(run).read_text()


@pytest.mark.parametrize(
    ("changes", "started", "first_rounds"),
    [
        ({}, [], []),
        ({"rounds": 6}, ["baseline", "int8wo"], [2]),
        ({"limit": 16}, ["baseline", "int8wo"], []),
        ({"seed": 1}, ["baseline", "int8wo"], [0]),
    ],
)
def test_its_run_is_resumed_on_the_machine_that_stored_it(run, monkeypatch, changes, started, first_rounds):
    stored = run.plan
    monkeypatch.setattr(resolve, "find_checkpoint", lambda *_: stored.model)
    monkeypatch.setattr(compatibility, "_check_files", lambda scheme: [])  # its weights were on that machine
    monkeypatch.setattr(cache_keys, "provenance", run.manifest.provenance.model_dump)
    monkeypatch.setattr(cache_keys, "shaping_variables", dict)
    where = {"name": "run", "output_dir": str(run.folder.parent)}
    study = check_study(stored.study.model_dump() | where | changes | {"fair_baseline": False})
    carryover = Carryover(make_plan(study, stored.machine), lambda: True)
    plan = carryover.remaining_plan()
    resumed = api.Results(carryover.open(plan))
    assert [name for group in plan.groups for name in group.schemes] == started
    assert [first for group in plan.groups for first in group.first_rounds.values()] == first_rounds
    assert resumed.run.manifest.format == FORMAT
    assert (len(resumed.blocks), len(resumed.scores)) == ((0, 0) if "seed" in changes else (4, 2))
