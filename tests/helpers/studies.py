"""Running real studies, and reading what they leave as a user's program would."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil

ROOT = Path(__file__).parents[2]
SMALL = {
    "workloads": [{"name": "latency", "input_tokens": 16, "output_tokens": 8, "concurrency": 1}],
    "rounds": 2,
    "precision": None,
    "limit": 24,
    "memory_gb": 11,  # two tests run at once
    "calibration": {"samples": 8, "length": 64},
}


def write_study(folder, **parameters):
    path = folder / "study.yaml"
    path.write_text(json.dumps({"name": "run", "output_dir": str(folder)} | parameters, default=str))
    return path


def command(*arguments):
    return [sys.executable, "-m", "quantstudy", *map(str, arguments)]


def quantstudy(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def papermill(notebook, folder, *arguments):
    paths = [ROOT / "notebooks" / f"{notebook}.ipynb", folder / "out.ipynb"]
    return subprocess.run(
        [sys.executable, "-m", "papermill", *paths, *arguments], capture_output=True, text=True, cwd=folder
    )


def read_variants(run):
    with (run / "variants.csv").open() as file:
        return {(row["scheme"], row["mode"]): row for row in csv.DictReader(file)}


def read_results(run):
    with (run / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {
        (row["scheme"], row["mode"], row["workload"], row["metric"]): [
            float(row[part] or "nan") for part in ("value", "low", "high")
        ]
        for row in rows
    }


def read_outputs(notebook):
    """All the text that an executed notebook shows, and how many pictures."""
    outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
    text = "\n".join(
        each.get("text") or each.get("data", {}).get("text/html") or each.get("evalue", "") for each in outputs
    )
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def processes_writing_in(folder):
    """Every process of a study has a log in the run as its output."""
    found = []
    for process in psutil.process_iter():
        try:
            if any(Path(file.path).is_relative_to(folder) for file in process.open_files()):
                found.append(process)
        except psutil.Error:
            continue
    return found
