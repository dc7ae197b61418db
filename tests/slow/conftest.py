"""Tests that take many minutes each, or need the hub or root. They run only on request: `./run test tests/slow`."""

from pathlib import Path

import pytest
from helpers import studies
from quantstudy.analysis.frames import Results

_HERE = Path(__file__).parent.resolve()


def pytest_ignore_collect(config):
    is_asked_for = any(Path(argument.partition("::")[0]).resolve().is_relative_to(_HERE) for argument in config.args)
    return None if is_asked_for else True


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.vllm)


@pytest.fixture
def hub_model(monkeypatch):
    """A real model's name. The commands that the test starts may download it."""
    monkeypatch.delenv("HF_HUB_OFFLINE")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run_study(tmp_path):
    """Runs a study through the command, and gives its results."""

    def run(**parameters):
        finished = studies.quantstudy("study", studies.write_study(tmp_path, **parameters))
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return Results(tmp_path / "run")

    return run
