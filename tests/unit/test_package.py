"""The wheel, as someone without a clone gets it."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from helpers import configs
from helpers.studies import ROOT


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def python(installed, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(installed)}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_the_wheel_carries_what_a_study_and_its_set_up_read(installed, tmp_path):
    root = python(installed, tmp_path, "-c", "from quantstudy.paths import ROOT; print(ROOT)").stdout.strip()
    assert root == str(installed / "quantstudy/bundled")
    for name in ["run", "environment.yml", "locks/gpu.txt", "notebooks/study.ipynb", "../report/templates/page.html"]:
        assert (installed / "quantstudy/bundled" / name).is_file()


def test_init_gives_a_study_and_notebooks_that_are_then_used(installed, tmp_path):
    configs.write_stand_ins(tmp_path)
    assert python(installed, tmp_path, "-m", "quantstudy", "init").returncode == 0
    assert "server starts" in python(installed, tmp_path, "-m", "quantstudy", "plan", "study.yaml").stdout
    which = "from quantstudy.paths import notebook_path; print(notebook_path('report'))"
    assert python(installed, tmp_path, "-c", which).stdout.strip() == str(tmp_path / "notebooks/report.ipynb")
    links = [
        path.parent / link
        for path in [*tmp_path.glob("notebooks/*.ipynb"), *tmp_path.glob("manual/*.md")]
        for link in re.findall(r"\]\((?!https:)([^)#]+)", path.read_text())
    ]
    assert len(links) > 5
    assert [link for link in links if not link.exists()] == []
    (tmp_path / "study.yaml").write_text("mine")
    assert python(installed, tmp_path, "-m", "quantstudy", "init").returncode == 2
    assert (tmp_path / "study.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("study", "files"), [("quick", []), ("rag-small", ["rag-small.csv"]), ("flagship-1.7b", ["wikitext_openings.yaml"])]
)
def test_init_copies_the_files_that_its_study_names(installed, tmp_path, study, files):
    assert python(installed, tmp_path, "-m", "quantstudy", "init", "--study", study).returncode == 0
    copies = [path for path in tmp_path.glob("params/**/*") if path.is_file()]
    assert [path.name for path in copies] == files
    assert all(path.read_bytes() == (ROOT / path.relative_to(tmp_path)).read_bytes() for path in copies)


def test_a_remedy_names_the_command_that_this_user_has(installed, tmp_path):
    code = "from quantstudy.models.hub import explain; print(explain('org/model', OSError()))"
    assert "`quantstudy plan --download`" in python(installed, tmp_path, "-c", code).stdout
