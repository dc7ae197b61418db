"""quantstudy from Python: run a study, open runs and draw them, or serve variants and compare them.

docs/api.md has examples.
"""

import contextlib
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis import frames
from quantstudy.analysis.paired_kl import paired_kl
from quantstudy.config.loader import check_study, find_study_file, read_study
from quantstudy.data.builtin import calibration_paragraphs
from quantstudy.errors import BadInputError, VariantsFailedError, suggest
from quantstudy.files import user_path
from quantstudy.hardware import detect_machine
from quantstudy.live import Server, alone, compare, serve
from quantstudy.report import curves, joint, mixed_precision, plots, sections, tables
from quantstudy.report.controls import verdict_controls
from quantstudy.report.mixed_precision import layer_map
from quantstudy.report.paper import Table
from quantstudy.report.sections import section, worst_requests
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.published import find_run_folder, folder_filled_by, published_folders
from quantstudy.stages.layer_errors import layer_errors

__all__ = [
    "Results",
    "Runs",
    "Server",
    "accuracy_tables",
    "calibration_paragraphs",
    "compare",
    "curves",
    "findings",
    "joint",
    "layer_errors",
    "layer_map",
    "mixed_precision",
    "open_run",
    "open_runs",
    "plots",
    "published_runs",
    "run_study",
    "section",
    "sections",
    "serve",
    "tables",
    "verdict_controls",
    "worst_requests",
]


accuracy_tables = findings = tables  # one module holds them all


class Results(frames.Results):
    """A run as tidy data frames, which shows its verdict as the value of a notebook's cell."""

    def table(self, kind: str = "overview") -> Table:
        """A row for each variant, with intervals. `bench` gives the figures that `vllm bench` prints."""
        return tables.table_of({self.run.folder.name: self}, kind)

    def kl_against(self, rival: str) -> pd.DataFrame:
        """Each scheme's KL, and its ratio to the rival's, on the same items and with 95% intervals."""
        paired = paired_kl(self)
        names = [name for name in paired.totals if name != self.reference] if paired else []
        if not paired or rival not in names:
            raise BadInputError(f"This run has no KL of `{rival}`. {suggest(rival, names) if names else ''}".strip())
        rows = [(name, *paired.mean(name), *(paired.times_closer(rival, name) or [math.nan] * 3)) for name in names]
        columns = ["scheme", "kl", "kl_low", "kl_high", "ratio", "ratio_low", "ratio_high"]
        return pd.DataFrame(rows, columns=columns).set_index("scheme")

    def _repr_html_(self) -> str:
        return sections.overview(self).data + sections.first_screen(self).data + sections.verdict(self).data


class Runs(frames.Runs):
    """Several runs as one set of data frames, with a table for a paper."""

    def table(self, kind: str = "overview") -> Table:
        return tables.table_of(self.results, kind)


def open_run(run: str | Path) -> Results:
    """Opens a run, given its folder or the name of a published one."""
    return Results(find_run_folder(run))


def open_runs(runs: str | Path | Iterable[str | Path | frames.Results]) -> Runs:
    """Opens several runs, or all those in a folder."""
    if isinstance(runs, str | Path):
        runs = [path.parent for path in sorted(user_path(runs).glob(f"[!.]*/{MANIFEST}"))] or [runs]
    opened = [run.run if isinstance(run, frames.Results) else Run(find_run_folder(run)) for run in runs]
    if not opened:
        raise BadInputError("`open_runs` needs at least one run.")
    return Runs(opened)


def published_runs() -> pd.DataFrame:
    """The runs that `open_run` knows by name."""
    runs = {name: Run(folder) for name, folder in published_folders().items()}
    rows = [
        (name, run.plan.study.model, run.plan.machine.describe(), len(run.plan.schemes), run.manifest.created[:10])
        for name, run in runs.items()
    ]
    return pd.DataFrame(rows, columns=["name", "model", "machine", "schemes", "date"]).set_index("name")


def run_study(file: str | Path | None = None, /, **parameters: Any) -> Results:
    """Executes study.ipynb with these keys, over those of a study file if one is given.

    After an interrupt, the same call carries on. A variant that failed is named in the results, and not raised.
    """
    from quantstudy.notebooks.study_command import run_study_apart

    study = read_study(find_study_file(str(file)), **parameters) if file else check_study(parameters)
    gpus = detect_machine().gpus
    if gpus and len({gpu for server in Server.running for gpu in server.gpus}) == len(gpus):
        raise BadInputError(f"This notebook's servers hold every GPU. Call `stop()` on {Server.running} first.")
    with alone(), tempfile.TemporaryDirectory() as locks, contextlib.suppress(VariantsFailedError):
        # On a CPU the paused servers hold the cores, and lend them to the study.
        run_study_apart(study, {"QUANTSTUDY_LOCKS": locks} if Server.running and not gpus else {})
    return Results(folder_filled_by(study))
