"""Running a study's stages on this machine, one group after another."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from quantstudy.analysis.missing import missing
from quantstudy.cache import cache_folder, require_room
from quantstudy.diagnosis import diagnose
from quantstudy.errors import ExplainedError
from quantstudy.notebooks.progress import Progress
from quantstudy.notebooks.study_command import start_stage
from quantstudy.planning import memory
from quantstudy.planning.work import forecast_seconds, step_seconds
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.report.render import render_report
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run, claim, release
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Outcome, Quantized, VariantKey
from quantstudy.schemes.scheme import Scheme
from quantstudy.serving.launcher import Launcher
from quantstudy.stages.measure import cannot_start, server_log
from quantstudy.stages.quantize import store_quantized
from quantstudy.units import MB

_NOTEBOOK_BYTES = 400 * MB  # of a process that runs one
_FRESH_SECONDS = 30


class Executor:
    """Runs the stages' notebooks for what a group lacks. No server outlives its `with` block."""

    def __init__(self, run: Run, plan: Plan, meanwhile: Callable[[], None] = lambda: None) -> None:
        """`meanwhile` is called every second while measure.ipynb runs."""
        self.run = run
        self.plan = plan
        self.progress = Progress(run, step_seconds(plan), forecast_seconds(plan))
        self._meanwhile = meanwhile
        self._launcher_if_started: Launcher | None = None
        self._reported = run.revision
        self._reported_at = 0.0

    def __enter__(self) -> Self:
        claim(self.run.folder)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        release(self.run.folder)

    @property
    def _launcher(self) -> Launcher:
        if not self._launcher_if_started or self._launcher_if_started.has_died:
            self.close()
            self._launcher_if_started = Launcher(self.run, self.plan)
        return self._launcher_if_started

    def quantize(self, group: Group) -> None:
        """Runs quantize.ipynb for the group's new schemes.

        On a CPU with memory to spare they run side by side, and servers that need no new checkpoint start meanwhile.
        """
        require_room(self.run.folder, cache_folder())
        plan = self.plan
        left = missing(plan, self.run)
        group = left.part_of(group)
        if not group.variants:
            return
        launcher = self._launcher  # started now, so that it imports vLLM meanwhile
        hopeless = cannot_start(left.evidence, group)
        hopeful = map(plan.scheme, dict.fromkeys(key.scheme for key in group.variants if key not in hopeless))
        schemes = [scheme for scheme in hopeful if _is_unprepared(scheme, left.evidence)]
        heavy = [scheme.name for scheme in schemes if scheme.needs_quantizing]
        text = f"quantizing {', '.join(heavy)}" if heavy else f"preparing {', '.join(group.schemes)}"
        self.progress.show(group.number, text)

        early = [key for key in group.variants if key not in hopeless and not plan.scheme(key.scheme).needs_quantizing]
        room = self._room_for_notebooks(schemes, early)
        unstarted = early if room > 0 else []
        most_at_once = max(1, min(room, plan.machine.cores))

        # The slowest go first, so that the others fit in beside them.
        waiting = sorted(schemes, key=lambda scheme: (not scheme.calibration, not scheme.needs_quantizing))
        with contextlib.ExitStack() as stack:
            running: dict[str, Child] = {}
            while waiting or running:
                while waiting and len(running) < most_at_once:
                    name = waiting.pop(0).name
                    running[name] = stack.enter_context(start_quantizing(self.run, name, launcher.invitation))
                while unstarted:  # after the first notebooks have begun, as the launcher may still be importing
                    key = unstarted.pop(0)
                    launcher.start(plan.variant(key), server_log(self.run, key, group.number))
                ended = [name for name, child in running.items() if not child.is_running]
                for name in ended:
                    collect_quantized(self.run, name, running.pop(name))
                    if room > 0 and not (waiting or running or plan.scheme(name).needs_quantizing):
                        for key in (key for key in group.variants if key.scheme == name and key not in hopeless):
                            launcher.start(plan.variant(key), server_log(self.run, key, group.number))
                self.progress.show(group.number, text)
                time.sleep(0.2)

    def _room_for_notebooks(self, schemes: list[Scheme], servers: list[VariantKey]) -> int:
        """How many of these schemes' notebooks fit in memory beside the servers. On a GPU, none run beside them."""
        plan = self.plan
        if plan.machine.gpus:
            return 0
        serving = sum(memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan) for key in servers)
        spare = memory.usable_bytes(plan) - serving
        largest = max([_NOTEBOOK_BYTES, *map(memory.quantizer_bytes, schemes)])
        return spare // largest

    def measure(self, group: Group) -> None:
        """Runs measure.ipynb for the group, and a second time if that dies."""
        if not missing(self.plan, self.run).part_of(group).variants:
            if self._launcher_if_started:
                self._launcher.stop([key for key in group.variants if key not in self.plan.staying_up(group)])
            self.progress.end_group(group.number)
            return
        self.progress.forget_announcement()
        for label in (f"measure-{group.number}", f"measure-{group.number}-again"):  # which carries on
            error = self._run_measuring(group, label)
            if not error or Evidence(self.run).has_finished(group):
                break
            require_room(self.run.folder, cache_folder())
        if error:
            self._record_crash(group, error)
            self._launcher.stop(self.plan.ready_variants)  # with any that the group started besides its own
        self.progress.end_group(group.number)
        self._show_failures(group)

    def _run_measuring(self, group: Group, label: str) -> ChildFailedError | None:
        def follow() -> None:
            self._show_failures(group)
            self.progress.follow(group.number)
            self._meanwhile()

        parameters = {"study": str(self.run.folder), "group": group.number}
        try:
            start_stage(self.run, "measure", label, parameters, self._launcher.invitation).wait(follow)
        except ChildFailedError as error:
            return error
        return None

    def close(self) -> None:
        if self._launcher_if_started:
            self._launcher_if_started.close()

    def _record_crash(self, group: Group, error: ChildFailedError) -> None:
        """Fails the group's variants after measure.ipynb itself has died. What it had stored is kept."""
        failure = diagnose("measuring", error.log, exit_status=error.status).as_told_of(self.plan.study)
        left = missing(self.plan, self.run)
        stored = {outcome.key: outcome for outcome in left.evidence.outcomes_in(group)}
        unfinished = [key for key, outcome in stored.items() if not outcome.is_finished]
        for key in dict.fromkeys([*left.part_of(group).variants, *unfinished]):
            outcome = stored.get(key) or Outcome(
                scheme=key.scheme, mode=key.mode, group=group.number, repeat=group.repeat
            )
            self.run.add(outcome.model_copy(update={"failure": outcome.failure or failure, "is_finished": True}))

    def report(self, group: Group) -> None:
        """Rewrites the report, unless this is the last group, nothing is new, or the last report is very fresh."""
        is_first = group == self.plan.groups[0]
        is_fresh = time.monotonic() - self._reported_at <= _FRESH_SECONDS
        has_news = self.run.revision != self._reported
        if group == self.plan.groups[-1] or not has_news or (is_fresh and not is_first):
            return
        self.progress.show(group.number, "writing the report")
        try:
            render_report(self.run)
        except ExplainedError as error:
            print(error, flush=True)  # a mistake in a report's cell is no reason to stop measuring
        else:
            if is_first:
                print(f"A first report is ready: {self.run.report}", flush=True)
        self._reported = self.run.revision
        self._reported_at = time.monotonic()

    def _show_failures(self, group: Group) -> None:
        self.progress.show_failures(Evidence(self.run).outcomes_in(group))


def start_quantizing(run: Run, scheme: str, invitation: dict[str, str] | None = None) -> Child:
    return start_stage(run, "quantize", f"quantize-{scheme}", {"study": str(run.folder), "scheme": scheme}, invitation)


def collect_quantized(run: Run, scheme: str, notebook: Child) -> None:
    """Waits for quantize.ipynb. If it died without recording why, the failure is recorded here."""
    try:
        notebook.wait()
    except ChildFailedError as error:
        require_room(run.folder, cache_folder())
        stored = Evidence(run).quantized.get(scheme)
        if not (stored and stored.failure):
            store_quantized(run, Quantized(scheme=scheme, failure=diagnose("quantizing", error.log, "", error.status)))


def _is_unprepared(scheme: Scheme, evidence: Evidence) -> bool:
    """Whether quantize.ipynb has not seen the scheme, or its checkpoint has left the cache since."""
    record = evidence.quantized.get(scheme.name)
    return bool(scheme.recipe) and (record is None or (scheme.needs_quantizing and not record.failure))
