"""The notebooks that the last release's `init` copied still run, unchanged."""

import shutil
import subprocess
import sys

from helpers import studies
from quantstudy.paths import COPY_MARK


def test_its_notebooks_make_a_report(tiny_model, tmp_path):
    copies = shutil.copytree(studies.LAST_RELEASE / "notebooks", tmp_path / "notebooks")
    (copies / COPY_MARK).touch()
    own = {"schemes": "int8wo", "modes": "eager", "tasks": "builtin_perplexity"}
    study = studies.write_study(tmp_path, model=tiny_model, **studies.SMALL | own)
    finished = studies.quantstudy("study", study, cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "2 measured" in (tmp_path / "run/report.html").read_text()
    command = [sys.executable, "-m", "papermill", copies / "explore.ipynb", "out.ipynb", "-p", "run", "run"]
    explored = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert explored.returncode == 0, explored.stderr
