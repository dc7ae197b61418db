"""The notebooks that teach still run, on the tiny model and real vLLM."""

import json

import pytest
from helpers import studies

SAID = {"rounding": "w4a16, as served", "speed": "gain in decoding from torch.compile", "research": "Against gptq: "}


@pytest.mark.parametrize(("name", "pictures"), [("rounding", 2), ("speed", 1), ("research", 2)])
def test_it_runs_to_its_last_figure(tiny_model, tmp_path, name, pictures):
    finished = studies.papermill(name, tmp_path, "-y", json.dumps(studies.for_tiny_model(name, tiny_model)))
    assert finished.returncode == 0, finished.stderr[-3000:]
    text, drawn = studies.read_outputs(tmp_path / "out.ipynb")
    assert SAID[name] in text
    assert drawn == pictures
    assert {row["status"] for row in studies.read_variants(next(tmp_path.glob("runs/[!.]*"))).values()} == {"measured"}
