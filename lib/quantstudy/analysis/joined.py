"""Several runs as one set of tidy frames."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from quantstudy.analysis.frames import Results
from quantstudy.cache import work_folder
from quantstudy.errors import ExplainedError
from quantstudy.files import digest, fingerprint, write_atomically
from quantstudy.runs.folder import Run


class Runs:
    """Each frame is that of one run, with `run` and `model`. Every ratio in it is within one run."""

    def __init__(self, runs: Sequence[Run]) -> None:
        counts = Counter(run.folder.name for run in runs)
        self.runs = {
            run.folder.name if counts[run.folder.name] == 1 else f"{run.folder.name} ({number})": run
            for number, run in enumerate(runs, start=1)
        }

    def __repr__(self) -> str:
        return f"Runs({list(self.runs)!r})"

    @functools.cached_property
    def results(self) -> dict[str, Results]:
        opened = {name: Results(run) for name, run in self.runs.items()}
        for results in opened.values():
            if (known := _remembered(results.run)) is not None:
                results.figures = known.iloc[:, : known.columns.get_loc("group_size")]
        return opened

    @functools.cached_property
    def figures(self) -> pd.DataFrame:
        """It also has each scheme's `group_size`, `bits_per_weight` and `weight_bytes`, and the run's `machine`."""
        frames = {}
        for name, run in self.runs.items():
            known = _remembered(run)
            frames[name] = remember_figures(Results(run)) if known is None else known
        return self._joined(frames)

    @functools.cached_property
    def variants(self) -> pd.DataFrame:
        return self._joined({name: results.variants for name, results in self.results.items()})

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        return self._joined({name: results.samples for name, results in self.results.items()})

    @functools.cached_property
    def items(self) -> pd.DataFrame:
        return self._joined({name: results.items for name, results in self.results.items()})

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(scheme.name for run in self.runs.values() for scheme in run.plan.schemes))

    def pick(self, workload: str, metric: str) -> pd.DataFrame:
        return self.figures[(self.figures["workload"] == workload) & (self.figures["metric"] == metric)]

    def _joined(self, frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
        labelled = {(name, self.runs[name].plan.study.model): frame for name, frame in frames.items()}
        return pd.concat(labelled, names=["run", "model"]).reset_index(["run", "model"]).reset_index(drop=True)


def remember_figures(results: Results) -> pd.DataFrame:
    """A run's part of `Runs.figures`. Its intervals take a while, so a finished run's is kept in the cache."""
    sizes = results.variants.groupby("scheme")[["bits_per_weight", "weight_bytes"]].first()
    group_sizes = {scheme.name: _group_size(results, scheme.name) for scheme in results.plan.schemes}
    schemes = results.figures["scheme"]
    frame = results.figures.assign(
        group_size=schemes.map(group_sizes).astype("Int64"),
        bits_per_weight=schemes.map(sizes["bits_per_weight"]).astype(float),
        weight_bytes=schemes.map(sizes["weight_bytes"]).astype("Int64"),
        machine=results.machine.describe(),
    )
    if results.is_finished:
        with contextlib.suppress(OSError, ExplainedError):
            write_atomically(_place(results.run), frame.to_parquet())
    return frame


def _group_size(results: Results, name: str) -> int | None:
    weights = results.plan.scheme(name).weights
    stated = pd.json_normalize(weights.recipe or {}).filter(regex="group_size$").dropna(axis=1).to_numpy().ravel()
    return weights.stored_group_size or (int(stated[0]) if len(set(stated)) == 1 else None)


def _remembered(run: Run) -> pd.DataFrame | None:
    with contextlib.suppress(OSError, ValueError, ExplainedError):
        return pd.read_parquet(_place(run))
    return None


def _place(run: Run) -> Path:
    """Named by the content of the run, and of the code that analyses it."""
    return work_folder("figures") / f"{digest([run.revision, _code()])}.parquet"


@functools.cache
def _code() -> str:
    return fingerprint(Path(__file__).parents[1])
