"""Bad input through the command, papermill and the run script."""

import os
import re
import shutil
import subprocess

import nbformat
import papermill
import pytest
from click.testing import CliRunner
from helpers import configs, studies
from helpers.studies import ROOT
from quantstudy.cli import main
from quantstudy.runs.folder import claim, release


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"shemes": []}, "Did you mean `schemes`"),
        ({"schemes": ["int5wo"]}, "unknown scheme"),
        ({"model": "./missing"}, "does not exist"),
        ({"model": "org/not-cached"}, "hub cannot be reached"),
        ({"schemes": [], "tasks": []}, "no weights"),
    ],
)
def test_bad_input_exits_2_before_any_work(tmp_path, parameters, message):
    file = studies.write_study(
        tmp_path, **{"model": configs.write_config(tmp_path / "m", configs.SMOL_135M)} | parameters
    )
    finished = studies.quantstudy("study", file, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert finished.returncode == 2
    assert message in finished.stderr
    assert "Traceback" not in finished.stderr, finished.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "command",
    ["plan PATH", "report PATH", "report a --output PATH", "export a awq PATH", "publish a --to PATH", "init PATH"],
)
def test_an_argument_in_nobodys_home_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quantstudy.installing.move_to_vllm", lambda: None)
    result = CliRunner().invoke(main, command.replace("PATH", "~nobodyhere/a"))
    assert result.exit_code == 2
    assert "`~nobodyhere` is no user's home" in result.stderr


def test_a_second_study_on_the_same_run_is_refused(tmp_path):
    file = studies.write_study(tmp_path, model=configs.write_config(tmp_path / "m", configs.SMOL_135M))
    claim(tmp_path / "run")
    finished = studies.quantstudy("study", file)
    release(tmp_path / "run")
    assert (finished.returncode, "Another study is filling" in finished.stderr) == (2, True)


def test_papermill_refuses_a_misspelt_parameter(tmp_path):
    finished = studies.papermill("study", tmp_path, "-p", "limt", "5")
    assert finished.returncode != 0
    assert "Unknown parameter `limt`. Did you mean `limit`?" in finished.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_only_the_notebooks_to_read_have_outputs_and_papermill_sees_every_parameter(path):
    cells = nbformat.read(path, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    if path.stem in ("study", "quantize", "measure", "report"):
        assert not outputs
    else:
        assert any("image/png" in output.get("data", {}) for output in outputs)
        texts = [output.get("text") or output.data.get("text/html") or output.data["text/plain"] for output in outputs]
        assert not re.search(r"/(tmp|home|root)/", "".join(texts))
    (source,) = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    names = [line.partition(" = ")[0] for line in source.splitlines() if line[:1].isalpha()]
    assert list(papermill.inspect_notebook(str(path))) == names


PLAIN_TOOLS = "bash env cat cut dirname flock getconf grep head mkdir rm sha256sum sort tail uname cp"


class Checkout:
    """The run script, with stand-ins for conda, uv and Python that note how they were called."""

    def __init__(self, root):
        self.root, self.tools = root, root / "tools"
        for name in ("run", "environment.yml", "environment-gpu.yml", "pyproject.toml"):
            shutil.copy(ROOT / name, root)
        shutil.copytree(ROOT / "locks", root / "locks")
        self.tools.mkdir()
        for name in PLAIN_TOOLS.split():
            (self.tools / name).symlink_to(shutil.which(name))
        self.add("noted", f'echo "$*" >> {root}/calls; [[ ! -e {root}/interrupted ]]')

    def add(self, name, script):
        (self.tools / name).unlink(missing_ok=True)
        (self.tools / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (self.tools / name).chmod(0o755)

    def add_conda(self):
        self.add(
            "mamba", f'mkdir -p "$5/bin"; cp {self.tools}/noted "$5/bin/python"; cp {self.tools}/noted "$5/bin/uv"'
        )

    def run(self):
        (self.root / "calls").write_text("")
        finished = subprocess.run(
            [self.root / "run", "plan"], capture_output=True, text=True, env={"PATH": str(self.tools)}
        )
        return finished.returncode, finished.stderr + (self.root / "calls").read_text()


def test_set_up_happens_once_mends_itself_and_follows_the_lock(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.add_conda()
    (tmp_path / "interrupted").touch()
    assert checkout.run()[0] == 2
    (tmp_path / "interrupted").unlink()
    assert "--require-hashes" in checkout.run()[1]
    assert checkout.run() == (0, "-m quantstudy plan\n")
    (tmp_path / "locks/cpu.txt").write_text("changed")
    assert "locks/cpu.txt" in checkout.run()[1]


def test_a_driver_picks_the_gpu_lock(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.add_conda()
    checkout.add("nvidia-smi", "echo 580.65.06")
    assert "locks/gpu.txt" in checkout.run()[1]


@pytest.mark.parametrize(
    ("tool", "script", "message"),
    [
        ("unused", "", "micromamba, mamba or conda"),
        ("uname", "echo Darwin", "needs Linux"),
        ("nvidia-smi", "echo 535.1", "580"),
    ],
)
def test_set_up_says_what_to_do_where_it_cannot_work(tmp_path, tool, script, message):
    checkout = Checkout(tmp_path)
    checkout.add(tool, script)
    status, said = checkout.run()
    assert (status, message in said) == (2, True)
