"""The steps of study.ipynb: it runs the other notebooks, and owns the servers between them."""

import contextlib
import time
from typing import Self

from quantstudy.analysis.results import Results
from quantstudy.errors import ExplainedError, VariantsFailedError
from quantstudy.execute.measuring import cannot_start, start_server
from quantstudy.execute.notebooks import render_report, start_stage
from quantstudy.execute.progress import Progress
from quantstudy.planning import memory
from quantstudy.planning.groups import Group
from quantstudy.planning.plan import Plan, memory_budget
from quantstudy.processes.child import Child, ChildFailedError
from quantstudy.runs.folder import Run, release
from quantstudy.runs.records import GroupResult, Outcome, Quantized
from quantstudy.serving.diagnosis import diagnose
from quantstudy.serving.launcher import ADDRESS_VARIABLE, Launcher
from quantstudy.units import MB

_NOTEBOOK_BYTES = 400 * MB  # papermill and a kernel


class Conductor:
    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan = run, plan
        self._progress = Progress(run, plan)
        self._launcher = Launcher(plan.machine, run.log("launcher"))

    def quantize(self, group: Group) -> None:
        """Runs quantize.ipynb for the group's new schemes.

        On a CPU with memory to spare they run side by side, and servers that need no new checkpoint start meanwhile.
        """
        plan, step = self.plan, (group.number, "quantizing")
        names = dict.fromkeys(key.scheme for key in group.variants if key.scheme not in self.run.quantized())
        schemes = [scheme for scheme in map(plan.scheme, names) if scheme.recipe]
        heavy = [scheme.name for scheme in schemes if scheme.needs_quantizing]
        text = f"quantizing {', '.join(heavy)}" if heavy else f"preparing {', '.join(dict(group.variants))}"
        self._progress.show(step, text)

        hopeless = cannot_start(self.run)
        early = [key for key in group.variants if key not in hopeless and not plan.scheme(key.scheme).needs_quantizing]
        serving = sum(memory.cpu_server_bytes(plan.scheme(key.scheme), key.mode, plan.study) for key in early)
        largest = max([_NOTEBOOK_BYTES, *map(memory.quantizer_bytes, schemes)])
        room = 0 if plan.machine.gpus else (memory_budget(plan.study, plan.machine) - serving) // largest
        for key in early if room > 0 else []:
            start_server(self._launcher, self.run, plan, key, group.number)

        # The slowest go first, so that the others fit in beside them.
        waiting = sorted(schemes, key=lambda scheme: (not scheme.calibration, not scheme.needs_quantizing))
        with contextlib.ExitStack() as stack:
            running: dict[str, Child] = {}
            while waiting or running:
                if waiting and len(running) < max(1, min(room, plan.machine.cores)):
                    name = waiting.pop(0).name
                    parameters = {"study": str(self.run.folder), "scheme": name}
                    running[name] = stack.enter_context(
                        start_stage(self.run, "quantize", f"quantize-{name}", parameters)
                    )
                for name in [name for name, child in running.items() if not child.is_running]:
                    self._collect(name, running.pop(name))
                self._progress.show(step, text)
                time.sleep(0.2)

    def _collect(self, scheme: str, notebook: Child) -> None:
        try:
            notebook.wait()
        except ChildFailedError as error:
            if scheme not in self.run.quantized():
                self.run.save(Quantized(scheme=scheme, failure=diagnose("quantizing", error.log, "", error.status)))

    def measure(self, group: Group) -> None:
        self._progress.forget_announcement()
        try:
            start_stage(
                self.run,
                "measure",
                f"measure-{group.number}",
                {"study": str(self.run.folder), "group": group.number},
                {ADDRESS_VARIABLE: self._launcher.address},
            ).wait(lambda: self._progress.follow(group.number))
        except ChildFailedError as error:
            self._record_crash(group, error)
        outcomes = next(result for result in self.run.groups() if result.number == group.number).outcomes
        staying = [each.key for each in outcomes if not each.failure and each.key in self.plan.staying_up(group)]
        self._launcher.stop([str(key) for key in group.variants if key not in staying])
        for outcome in outcomes:
            if outcome.failure:
                print(f"{outcome.key} failed. {outcome.failure.meaning}", flush=True)

    def report(self, group: Group) -> None:
        self._progress.show((group.number, "reporting"), "writing the report")
        is_last = group == self.plan.groups[-1]
        try:
            render_report(self.run)
        except ExplainedError as error:
            if is_last:
                raise
            print(error, flush=True)  # a mistake in a report's cell is no reason to stop measuring
        else:
            if group.number == 1 and not is_last:
                print(f"A first report is ready: {self.run.report}", flush=True)

    def _record_crash(self, group: Group, error: ChildFailedError) -> None:
        """The notebook itself died. Timings that it had stored are kept."""
        failure = diagnose("measuring", error.log, exit_status=error.status)
        stored = next((result for result in self.run.groups() if result.number == group.number), None)
        outcomes = {key: Outcome(scheme=key.scheme, mode=key.mode) for key in group.variants}
        outcomes |= {outcome.key: outcome for outcome in (stored.outcomes if stored else [])}
        for outcome in outcomes.values():
            outcome.failure = outcome.failure or failure
        blocks = stored.blocks if stored else []
        self.run.save(GroupResult(number=group.number, outcomes=list(outcomes.values()), blocks=blocks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._launcher.close()
        release(self.run.folder)


def require_no_failures(results: Results) -> None:
    if failed := [str(key) for key in results.keys if results.failure(key)]:
        raise VariantsFailedError(f"{len(failed)} of {len(results.keys)} variants failed: {', '.join(failed)}.")
