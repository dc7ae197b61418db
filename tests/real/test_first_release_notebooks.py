"""In a folder that the first release's `init` filled, its notebooks carry on a run that it stored."""

import json
import shutil

import pytest
from helpers import studies
from helpers.studies import FIRST_RELEASE
from quantstudy.api import Results
from quantstudy.config.loader import read_study
from quantstudy.paths import COPY_MARK
from quantstudy.planning.cache_keys import format_1_keys
from quantstudy.planning.planner import make_plan


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    shutil.copytree(FIRST_RELEASE / "notebooks", folder / "notebooks")
    (folder / "notebooks" / COPY_MARK).touch()
    run = shutil.copytree(FIRST_RELEASE / "run", folder / "run")
    settings = studies.SMALL | {"model": tiny_model, "modes": "eager", "schemes": ["int8wo"], "limit": 8}
    # The run was stored on another machine. tests/unit checks these keys against the ones that it stored there.
    study = read_study(studies.write_study(folder, **settings))
    manifest = json.loads((run / "run.json").read_text())
    manifest["plan"]["stamps"] = format_1_keys(make_plan(study), study).model_dump(exclude={"predictions"})
    (run / "run.json").write_text(json.dumps(manifest))
    file = studies.write_study(folder, **settings | {"schemes": ["int8wo", "int4wo"]})
    finished = studies.quantstudy("study", file, cwd=folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return folder


@pytest.mark.parametrize("executed", ["study", "quantize-int4wo", "measure-2", "report"])
def test_its_own_notebooks_ran(folder, executed):
    assert "from quantstudy.study.notebook import" in (folder / f"run/notebooks/{executed}.ipynb").read_text()


def test_what_it_stored_is_kept_and_only_the_new_scheme_is_added(folder):
    stored, resumed = Results(FIRST_RELEASE / "run"), Results(folder / "run")
    assert all(block in resumed.blocks for block in stored.blocks)
    assert resumed.scores["int8wo"] == stored.scores["int8wo"]
    assert [key.scheme for group in resumed.plan.groups for key in group.variants] == ["baseline", "int4wo"]
    assert list(resumed.variants["status"]) == ["measured"] * 3
    for theirs, ours in zip(stored.scores["baseline"].tasks, resumed.scores["int4wo"].tasks, strict=True):
        assert ours.items == theirs.items
        assert sum(ours.divergence.kl) > 0
    assert 'class="verdict"' in resumed.run.report.read_text()
