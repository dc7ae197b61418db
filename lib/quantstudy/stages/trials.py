"""The small studies that a search runs: one that times each format, and one that scores its candidates."""

import contextlib
import json
import math
import statistics
from pathlib import Path
from typing import Any

from quantstudy.analysis.accuracy import leading_metric, mean_kl, recovery
from quantstudy.analysis.frames import Results
from quantstudy.cache import remove_checkpoint
from quantstudy.config.study import BASELINE, Calibration, SchemeEntry
from quantstudy.config.tasks import Budget, Task
from quantstudy.config.workloads import WorkloadEntry
from quantstudy.data.builtin import held_out_text
from quantstudy.diagnosis import describe_failure
from quantstudy.errors import ExplainedError
from quantstudy.files import write_atomically
from quantstudy.planning.planner import make_plan, with_searches_found
from quantstudy.planning.scheduler import with_groups
from quantstudy.planning.schemes import target_of
from quantstudy.runs.folder import MANIFEST, Run
from quantstudy.runs.plan import Plan
from quantstudy.runs.records import Failure
from quantstudy.schemes import recipes
from quantstudy.schemes.recipes import UNQUANTIZED, Format
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import TRIAL_TOKENS, Choice, Search, Trial
from quantstudy.serving.launcher import Launcher
from quantstudy.stages.measure import Measurement
from quantstudy.stages.whole_group import measure

_TOKENS_OF_WORD = 1.3
_LEAST_LOSS = 1e-4  # for a budget of 100%
_IN_EVERY_TRIAL = {
    **dict.fromkeys(["slo", "target_rate", "precision", "limit", "context_length", "log", "slice_by", "max_size"]),
    **dict.fromkeys(["control", "fair_baseline", "profile", "race", "chat_template"], False),
    **{"rounds": 3, "restarts": 0, "executor": "local", "divergence_tokens": 2 * TRIAL_TOKENS},
}


class SearchFailedError(ExplainedError):
    def __init__(self, scheme: str, failure: Failure) -> None:
        super().__init__(describe_failure(scheme, failure))
        self.failure = failure


class Trials:
    """Serves for one scheme's search. Its runs lie in `folder`, so a search that was cut off carries on."""

    def __init__(self, scheme: Scheme, search: Search, plan: Plan, folder: Path) -> None:
        assert plan.study.accuracy_budget
        self.budget = plan.study.accuracy_budget
        self.quantizing_seconds = 0.0
        self._scheme = scheme
        self._entry = _with_its_calibration(scheme)
        self._search = search
        self._plan = plan
        self._folder = folder
        self._candidates: dict[str, Search] = {}
        self._made: dict[Path, Choice] = {}  # the checkpoints that were new, and the choice in each

    def time_formats(self) -> dict[str, float]:
        """How slow each format is against the fastest, at the study's lightest and heaviest load."""
        workloads = loads_to_time(self._plan)
        if not workloads:
            return {}
        print(f"{self._scheme.name}: timing each format", flush=True)
        for_every_layer = set.intersection(*(set(unit.bits) for unit in self._search.layer_units))
        entries = [self._uniform(stored_as) for stored_as in self._search.formats if stored_as.name in for_every_layer]
        results = self._run("speeds", entries, reference=entries[0].name, workloads=workloads, tasks=[])
        self.remove_checkpoints(but=None)
        comparisons = [results.scale(workload).work for workload in results.workloads]
        costs = {
            key.scheme: statistics.mean(comparison.log_costs[key] for comparison in comparisons)
            for key in results.measured
        }
        names = {BASELINE: UNQUANTIZED.name}
        return {names.get(name, name): math.exp(cost - min(costs.values())) for name, cost in costs.items()}

    def serve(self, choice: Choice) -> Trial:
        """Quantizes and serves a candidate, and scores it against the study's reference on held-out text."""
        point = self._search.point(choice)
        print(f"{self._scheme.name}: trying a candidate of {point.bits:.2f} bits", flush=True)
        name = f"candidate-{len(self._candidates) + 1}"
        self._candidates[name] = self._search.model_copy(update={"choice": choice})
        reference = self._plan.scheme(str(self._plan.reference))
        text = self._folder / "held_out.txt"
        write_atomically(text, held_out_text())
        entries = [self._entry.model_copy(update={"name": name}) for name in self._candidates]
        entries.insert(0, _with_its_calibration(reference))
        tasks = [Task(name="held_out", file=str(text))]
        results = self._run("candidates", entries, reference=reference.name, workloads=[], tasks=tasks)
        for key in results.keys:
            if failure := results.failure(key):
                raise SearchFailedError(self._scheme.name, failure)
        self.quantizing_seconds = sum(
            results.quantized[name].seconds or 0 for name in self._candidates if name in results.quantized
        )
        if name not in results.scores:  # it was skipped, as too large for this machine
            return Trial(**point.model_dump())
        (task,) = results.scores[name].tasks
        (theirs,) = results.scores[reference.name].tasks
        recovered = recovery(leading_metric(task), leading_metric(theirs))
        assert recovered  # a perplexity is positive
        kl = mean_kl(task.divergence).value if task.divergence else None
        used = _used(self.budget, kl, recovered.value)
        return Trial(**point.model_dump(), kl=kl, recovery=recovered.value, budget_used=used)

    def remove_checkpoints(self, but: Choice | None) -> None:
        """Deletes the checkpoints that only the search needed."""
        wanted = {scheme.folder for scheme in self._plan.ready_schemes}
        for folder, choice in self._made.items():
            if choice != but and folder not in wanted:
                remove_checkpoint(folder)
        self._made.clear()

    def _uniform(self, stored_as: Format) -> SchemeEntry:
        """The whole model in one format. Its group size and zero points decide which kernel vLLM takes."""
        changes: dict[str, Any] = {"group_size": None, "calibration": None, "rotate": None, "load": None, "ignore": []}
        if stored_as == UNQUANTIZED:
            changes |= {"name": BASELINE, "scheme": BASELINE, "kv_cache_dtype": None}
        else:
            recipe = self._folder / f"{stored_as.name}.yaml"
            target = target_of(self._scheme.weights, self._plan.machine)
            write_atomically(recipe, json.dumps(recipes.rounded(stored_as.to_nearest(), target)))
            changes |= {"name": stored_as.name, "scheme": None, "recipe": str(recipe)}
        return self._entry.model_copy(update=changes)

    def _run(self, name: str, entries: list[SchemeEntry], **changes: Any) -> Results:
        machine = self._plan.machine
        # Compiling would take longer than all the rest, and a GPU without graphs would time its host.
        modes = ["graphs" if machine.gpus and changes["workloads"] else "eager"]
        of_trial = {
            "name": name,
            "output_dir": str(self._folder),
            "schemes": [entry.model_copy(update={"modes": modes}) for entry in entries],
            "modes": modes,
            "tensor_parallel": self._scheme.settings.tensor_parallel,
            "calibration": self._scheme.calibration or Calibration(),
            "repeats": {},
        }
        study = self._plan.study.model_copy(update=_IN_EVERY_TRIAL | of_trial | changes)
        plan = with_searches_found(make_plan(study, machine), self._candidates)
        for scheme in plan.ready_schemes:
            if scheme.needs_quantizing:
                self._made[scheme.folder] = scheme.weights.search.choice if scheme.weights.search else []
        earlier = Run(plan.folder) if (plan.folder / MANIFEST).exists() else None
        if earlier:
            earlier.set_aside_damaged()
        run = Run.create(plan.folder, with_groups(plan, earlier))
        with contextlib.redirect_stdout(None), Launcher(run, run.plan) as launcher:
            for group in run.plan.groups:
                measure(Measurement(run, run.plan, group.number, launcher))
        return Results(run)


def _with_its_calibration(scheme: Scheme) -> SchemeEntry:
    """A trial has no log, since what judges the result must not choose it. So the text is named by its file."""
    assert scheme.entry
    calibration = scheme.calibration and Calibration(**scheme.calibration.model_dump())
    return scheme.entry.model_copy(update={"calibration": calibration})


def loads_to_time(plan: Plan) -> list[WorkloadEntry]:
    """The study's fewest and most users and its highest rate, each with requests of its workload's mean lengths."""
    closed = sorted((load for load in plan.workloads if not load.rate), key=lambda load: load.concurrency)
    offered = sorted((load for load in plan.workloads if load.rate), key=lambda load: load.rate or 0)
    extremes = {load.name: load for load in [*closed[:1], *closed[-1:], *offered[-1:]]}
    return [
        WorkloadEntry(
            name=load.name,
            input_tokens=[round(load.mean_input_tokens - load.prefix_tokens)],
            output_tokens=[round(load.mean_output_tokens)],
            concurrency=[load.concurrency],
            rate=[load.rate] if load.rate else None,
            requests=load.requests if load.rate else load.concurrency,
        )
        for load in extremes.values()
    ]


def allowed_kl(budget: Budget) -> float:
    """About the most KL that the budget leaves room for. A word's log-perplexity grows by that of its tokens."""
    limits = [budget.kl, budget.recovery and _allowed_loss(budget.recovery) / _TOKENS_OF_WORD]
    return min(limit for limit in limits if limit)


def _allowed_loss(least_recovery: float) -> float:
    return max(_LEAST_LOSS, math.log(100 / least_recovery))


def _used(budget: Budget, kl: float | None, recovered: float) -> float:
    """The share of the budget that a candidate uses. KL counts too, as so little text gives a noisy recovery."""
    shares = [0.0 if kl is None else kl / allowed_kl(budget)]
    if budget.recovery:
        shares.append(math.log(100 / recovered) / _allowed_loss(budget.recovery) if recovered else math.inf)
    return max(shares)
