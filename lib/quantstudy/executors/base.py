"""What study.ipynb asks of an executor."""

import time
from abc import ABC, abstractmethod
from typing import Self

from quantstudy.errors import ExplainedError
from quantstudy.executors.progress import Progress
from quantstudy.report.render import render_report
from quantstudy.runs.folder import Run, release
from quantstudy.runs.plan import Group, Plan
from quantstudy.schemes.scheme import Scheme

_FRESH_SECONDS = 30


class Executor(ABC):
    """Runs the stages' notebooks, a group at a time. It is a context manager, and no server outlives its block."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run = run
        self.plan = plan
        self._progress = Progress(run, plan)
        self._reported_at = 0.0

    @property
    def seconds_left(self) -> float:
        return self._progress.seconds_left

    @abstractmethod
    def quantize(self, group: Group) -> None:
        """Returns when quantize.ipynb has run for each of the group's schemes."""

    @abstractmethod
    def measure(self, group: Group) -> None:
        """Returns when measure.ipynb has run for the group, and its records are in the run."""

    @abstractmethod
    def close(self) -> None:
        """Ends every process that it started."""

    def report(self, group: Group) -> None:
        """Rewrites the report, unless this is the last group, nothing is new, or the last report is very fresh."""
        is_first = group == self.plan.groups[0]
        is_fresh = time.monotonic() - self._reported_at <= _FRESH_SECONDS
        result = self.run.group(group.number)
        has_news = bool(result and result.outcomes)  # after a race, a group may have had nothing left to do
        if group == self.plan.groups[-1] or not has_news or (is_fresh and not is_first):
            return
        self._show_reporting(group)
        try:
            render_report(self.run)
        except ExplainedError as error:
            print(error, flush=True)  # a mistake in a report's cell is no reason to stop measuring
        else:
            if is_first:
                print(f"A first report is ready: {self.run.report}", flush=True)
        self._reported_at = time.monotonic()

    def _show_reporting(self, group: Group) -> None:
        self._progress.show((group.number, "reporting"), "writing the report")

    def _announce_failures(self, group: Group) -> None:
        result = self.run.group(group.number)
        outcomes = result.outcomes if result else []
        failures = {outcome.key: outcome.failure for outcome in outcomes if outcome.failure}
        self._progress.show_failures([f"{key} failed. {failure.meaning}" for key, failure in failures.items()])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        release(self.run.folder)


def unprepared_schemes(run: Run, plan: Plan, group: Group) -> list[Scheme]:
    """The group's schemes that quantize.ipynb has not seen, or whose checkpoint has left the cache since."""
    records = run.quantized()

    def is_unprepared(scheme: Scheme) -> bool:
        record = records.get(scheme.name)
        return record is None or (scheme.needs_quantizing and not record.failure)

    schemes = [plan.scheme(name) for name in group.schemes]
    return [scheme for scheme in schemes if scheme.recipe and is_unprepared(scheme)]
