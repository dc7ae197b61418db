"""A run as tidy data frames."""

import dataclasses
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis import resources
from quantstudy.analysis.accidents import held_up
from quantstudy.analysis.accuracy import Pair, leading_metric, pair_with, task_figures
from quantstudy.analysis.billing import Capacity, capacity_of
from quantstudy.analysis.budget import Grade, Judgement, judge_scheme, unscored
from quantstudy.analysis.capacity import around
from quantstudy.analysis.closeness import own_figures
from quantstudy.analysis.intervals import Estimate, Interval
from quantstudy.analysis.items import items_frame, with_texts
from quantstudy.analysis.missing import Missing
from quantstudy.analysis.ratios import Comparison
from quantstudy.analysis.scale import Scale
from quantstudy.analysis.speed import samples_frame, speed_metrics, total_over_total
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo, Workload
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Variant
from quantstudy.runs.records import (
    Block,
    Check,
    Failure,
    Metric,
    Outcome,
    Proof,
    Scores,
    TaskScore,
    VariantKey,
)

FIGURE_COLUMNS = ["scheme", "mode", "workload", "metric", "value", "low", "high", "unit", "basis"]
VARIANT_COLUMNS = [
    *["scheme", "mode", "status", "reason", "linear_layers", "quantized_layers", "kernel", "compiled", "weight_bytes"],
    *["quantized_share", "bits_per_weight", "cudagraph_mode", "kv_cache_tokens", "peak_bytes", "devices"],
    *["quantize_seconds", "startup_seconds", "compile_seconds", "remedy", "log", "kv_cache_bytes"],
]
MODE_CHECK = "mode-check"  # its rows' `workload`

_ACCIDENTS = ("starting", "timing", "scoring", "measuring")  # stages whose failure says nothing against the figures
_DROPPED = {
    "status": "dropped",
    "reason": "Its scheme is outside the accuracy budget, so the race neither compiled nor timed it.",
    "remedy": "To time it too, set `race: false`.",
}

_Row = tuple[str, Interval, str, str]  # a metric's name, interval, unit and basis


class Results:
    """What a run holds at the moment of opening. Needs neither the model nor torch."""

    def __init__(self, run: Run | str | Path) -> None:
        self.run = run if isinstance(run, Run) else Run(run)
        self.plan = self.run.plan
        self.study = self.plan.study
        self.machine = self.plan.machine
        self.reference = self.plan.reference
        self.evidence = Evidence(self.run)
        self.quantized = self.evidence.quantized
        self.searches = self.evidence.searches
        self.held_up = held_up(self.evidence.blocks)  # which count in no figure
        self.blocks = [block for block in self.evidence.blocks if not any(block is other for other in self.held_up)]
        self.keys = [variant.key for variant in self.plan.variants]
        self.schemes = list(dict.fromkeys(key.scheme for key in self.keys))
        timed = {block.workload for block in self.blocks}
        self.workloads = [workload for workload in self.plan.workloads if workload.name in timed]
        self._outcomes: dict[VariantKey, list[Outcome]] = defaultdict(list)
        for outcome in self.evidence.outcomes:
            self._outcomes[outcome.key].append(outcome)
        self.scores = self._scores_by_scheme()
        self._scales: dict[str, Scale] = {}

    def __repr__(self) -> str:
        return f"Results({str(self.run.folder)!r})"

    @property
    def is_finished(self) -> bool:
        return not Missing(self.evidence).groups

    @property
    def memory_bandwidth(self) -> float | None:
        """Bytes/s of one device, at its best."""
        return max((each.memory_bandwidth for each in self.evidence.outcomes if each.memory_bandwidth), default=None)

    @functools.cached_property
    def measured(self) -> list[VariantKey]:
        return [key for key, status in zip(self.keys, self._served["status"], strict=True) if status == "measured"]

    @property
    def candidates(self) -> list[str]:
        """The measured schemes that one could serve: all but the control."""
        return list(dict.fromkeys(key.scheme for key in self.measured if not self.plan.scheme(key.scheme).is_control))

    @property
    def heaviest(self) -> Workload | None:
        """The workload with the most users. At a fixed rate all that keep up have one throughput, so none counts."""
        closed = [workload for workload in self.workloads if not workload.rate]
        return max(closed, key=lambda workload: workload.weight, default=None)

    def devices(self, key: VariantKey) -> int:
        """How many devices the variant uses. A CPU's server has the one machine, however many workers share it."""
        return self.plan.variant(key).devices if self.machine.gpus else 1

    def server_price(self, key: VariantKey) -> float:
        """Of an hour on all the variant's devices, or 0 if the study gives no price."""
        return (self.study.price_per_hour or 0) * self.devices(key)

    def failure(self, key: VariantKey) -> Failure | None:
        """Why the variant has no figures. A server that died in one group does not undo what it finished in others."""
        failures = [outcome.failure for outcome in self._outcomes[key] if outcome.failure]
        is_excused = failures and all(failure.stage in _ACCIDENTS for failure in failures) and self._is_whole(key)
        return None if is_excused else next(iter(failures), None)

    def deaths(self, key: VariantKey) -> list[Failure]:
        """Those that a variant with figures came through."""
        found = [each for outcome in self._outcomes[key] for each in (*outcome.deaths, outcome.failure) if each]
        return [] if self.failure(key) else found

    def _is_whole(self, key: VariantKey) -> bool:
        return (
            any(outcome.is_finished and not outcome.failure for outcome in self._outcomes[key])
            and all(self.blocks_of(workload.name, key) for workload in self.plan.workloads)
            and not unscored(key.scheme, self.evidence)
        )

    def proof(self, key: VariantKey) -> Proof | None:
        return next((outcome.proof for outcome in self._outcomes[key] if outcome.proof), None)

    def check(self, key: VariantKey) -> Check | None:
        return next((outcome.check for outcome in self._outcomes[key] if outcome.check), None)

    def blocks_of(self, workload: str, key: VariantKey | None = None) -> list[Block]:
        return [block for block in self.blocks if block.workload == workload and key in (None, block.key)]

    def scale(self, workload: Workload) -> Scale:
        if workload.name not in self._scales:
            self._scales[workload.name] = Scale(workload, self.blocks_of(workload.name))
        return self._scales[workload.name]

    def capacities(self, slo: Slo | None = None) -> list[dict[VariantKey, Capacity]]:
        """For each kind of request with an SLO or a bill, the variants that meet it. `slo` replaces their own."""
        with_slo = {workload.shape for workload in self.workloads if workload.slo}
        kinds = {
            (workload.shape, workload.slo): workload
            for workload in sorted(self.workloads, key=lambda workload: workload.weight)
            if workload.slo or (workload.shape not in with_slo and (self.plan.target_rate or (slo and not with_slo)))
        }
        return [
            {key: found for key in self.measured if (found := self._capacity(key, kind, slo or kind.slo))}
            for kind in kinds.values()
        ]

    def _capacity(self, key: VariantKey, kind: Workload, slo: Slo | None) -> Capacity | None:
        loads = {workload.name: workload for workload in self.workloads if workload.shape == kind.shape}
        searched = [
            (loads[search.workload], search)
            for search in self.searches
            if search.key == key and not search.is_skipped and search.workload in loads
            if loads[search.workload].slo == kind.slo
        ]
        found = capacity_of(key, list(loads.values()), searched[0] if searched else None, slo, self.scale)
        if not found:
            return None
        slowness = self.scale(found.workload).slowness(key, found.search.group if found.search else 0)
        return dataclasses.replace(found, slowness=slowness, longer=self._longer(key.scheme))

    def _longer(self, scheme: str) -> float:
        """By how much its own answers are clearly longer than the reference's."""
        ratios = [
            own
            for task in self.own_answers(scheme)
            for _, metric, own, *_ in own_figures(task)
            if metric == "length_ratio"
        ]
        return max([1, *(ratio.value for ratio in ratios if ratio.low > 1)])

    def pair(self, task: TaskScore) -> Pair | None:
        """A scheme's score and the reference's, on the items that both have answered."""
        return pair_with(task, self.scores.get(self.reference or ""))

    def judgements(self, budget: Budget | None) -> dict[str, Judgement]:
        """Holds every scheme that ran, but the reference, against a budget."""
        if not budget or not self.plan.tasks:
            return {}
        ran = set(self._served.query("status in ('measured', 'dropped')")["scheme"])
        unscored_controls = {scheme.name for scheme in self.plan.schemes if scheme.is_control} - set(self.scores)
        names = [name for name in self.schemes if name in ran - unscored_controls and name != self.reference]
        return {name: judge_scheme(name, self.evidence, budget) for name in names}

    def _scores_by_scheme(self) -> dict[str, Scores]:
        """The scores of each scheme. One that only shares another's has them if a server of its own has worked."""
        found = {}
        for scheme, scores in self.evidence.scores.items():
            working = [key for key in self.keys if key.scheme == scheme and self.check(key) and not self.failure(key)]
            if scores.scheme == scheme:
                found[scheme] = scores
            elif working:
                found[scheme] = scores.model_copy(update=working[0]._asdict())
        return found

    @functools.cached_property
    def variants(self) -> pd.DataFrame:
        """A row for each variant. Its status is `pending` until its group is done."""
        judgements = self.judgements(self.study.accuracy_budget)
        schemes = self._served["scheme"]
        return self._served.assign(
            accuracy_budget=schemes.map({name: judgement.status for name, judgement in judgements.items()}),
            accuracy=schemes.map(self.grades(judgements)),
        )

    def grades(self, judgements: dict[str, Judgement]) -> dict[str, Grade]:
        """Of every scheme that ran."""
        grades: dict[str, Grade] = dict.fromkeys((key.scheme for key in self.measured), "unchecked")
        grades |= {name: judgement.grade for name, judgement in judgements.items()}
        if self.reference in grades:
            grades[self.reference] = "shown"
        return grades

    @functools.cached_property
    def _served(self) -> pd.DataFrame:
        """`variants`, before accuracy is judged."""
        rows = [self._variant_row(variant) for variant in self.plan.variants]
        losers = Missing(self.evidence).losers
        timed = {block.key for block in self.blocks}
        for key, row in zip(self.keys, rows, strict=True):
            if key.scheme in losers and key not in timed and row["status"] in ("measured", "pending"):
                row |= _DROPPED
        counts = [
            "linear_layers",
            "quantized_layers",
            "weight_bytes",
            "kv_cache_tokens",
            "kv_cache_bytes",
            "peak_bytes",
        ]
        return pd.DataFrame(rows, columns=VARIANT_COLUMNS).astype(
            dict.fromkeys(counts, "Int64") | {"compiled": "boolean"}
        )

    @functools.cached_property
    def figures(self) -> pd.DataFrame:
        """A row for each measured figure, with its 95% interval."""
        rows = []
        for key, workload, (metric, interval, unit, basis) in self._rows():
            rows.append((*key, workload, metric, *interval, unit, basis))
        return pd.DataFrame(rows, columns=FIGURE_COLUMNS).astype(dict.fromkeys(["value", "low", "high"], float))

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """A row for each timed request, as it was measured."""
        return samples_frame(self.evidence.blocks)

    @functools.cached_property
    def items(self) -> pd.DataFrame:
        """A row for each scheme and item, with the texts where the run holds them."""
        return with_texts(items_frame(self.scores, self.reference), self.evidence)

    def own_answers(self, scheme: str | None) -> list[TaskScore]:
        """The scheme's scores on the log or on the built-in requests."""
        scores = self.scores.get(scheme or "")
        return [task for task in scores.tasks if task.own] if scores else []

    def pick(self, workload: str, metric: str) -> pd.DataFrame:
        return self.figures[(self.figures["workload"] == workload) & (self.figures["metric"] == metric)]

    def value(self, key: VariantKey, workload: Workload, metric: str) -> float:
        """NaN if it was not measured."""
        rows = self.pick(workload.name, metric)
        return float(rows[(rows["scheme"] == key.scheme) & (rows["mode"] == key.mode)]["value"].mean())

    def leading_metrics(self) -> list[tuple[TaskScore, Metric]]:
        """Each task with the metric that stands for it.

        The tasks are the reference's or, if it has none, any scheme's. A task group stands for its members.
        """
        scores = self.scores.get(self.reference or "") or next(iter(self.scores.values()), None)
        tasks = scores.tasks if scores else []
        return [(task, leading_metric(task)) for task in tasks if task.metrics and not task.is_member]

    def uncompiled(self, key: VariantKey) -> VariantKey | None:
        """The mode that differs from this one in compiling alone, by what vLLM resolved."""
        proof = self.proof(key)
        if not proof or not proof.compiled:
            return None
        other_modes = [other for other in self.keys if other.scheme == key.scheme and other != key]
        for other in other_modes:
            other_proof = self.proof(other)
            if other_proof and other_proof.cudagraph_mode == proof.cudagraph_mode:
                return other
        return None

    def _compile_seconds(self, key: VariantKey) -> float | None:
        for outcome in self._outcomes[key]:
            if outcome.proof and outcome.proof.compile_seconds:
                return outcome.proof.compile_seconds
        return None

    def _variant_row(self, planned: Variant) -> dict[str, Any]:
        key = planned.key
        row = planned.model_dump(include={"scheme", "mode", "reason", "remedy", "devices"}) | {"log": ""}
        if planned.status == "skipped":
            return row | {"status": "skipped"}
        is_done = any(outcome.is_finished for outcome in self._outcomes[key])
        row["status"] = "measured" if is_done else "pending"
        if failure := self.failure(key):
            row |= {"status": "failed", "reason": failure.reason, "remedy": failure.remedy, "log": failure.log}
        if proof := self.proof(key):
            quantized = self.quantized.get(key.scheme)
            peaks = [outcome.peak_bytes for outcome in self._outcomes[key] if outcome.peak_bytes]
            row |= {
                "peak_bytes": max(peaks, default=None),
                "quantize_seconds": quantized and quantized.seconds,
                "startup_seconds": self._outcomes[key][0].startup_seconds,
                "compile_seconds": self._compile_seconds(key),
                **proof.model_dump(include={"compiled", "weight_bytes", "cudagraph_mode", "kv_cache_tokens"}),
                "kv_cache_bytes": proof.kv_cache_bytes,
            }
        if proof and proof.layers:
            row |= {
                "linear_layers": len(proof.linears),
                "quantized_layers": sum(layer.quantized for layer in proof.linears),
                "kernel": proof.kernel,
                "quantized_share": proof.quantized_share,
                "bits_per_weight": 8 * proof.weight_bytes / proof.parameters,
            }
        return row

    def _rows(self) -> Iterator[tuple[VariantKey, str, _Row]]:
        for workload in self.workloads:
            for key, row in self._speed_rows(workload):
                yield key, workload.name, row
        skipped = {search.key for search in self.searches if search.is_skipped}  # their timed load is no capacity
        for found in self.capacities():
            for key, capacity in ((key, own) for key, own in found.items() if own.search or key not in skipped):
                yield from ((key, capacity.workload.name, row) for row in self._capacity_rows(key, capacity))
        scored = [self.scores[scheme] for scheme in self.schemes if scheme in self.scores]
        for scores in scored:
            for task in scores.tasks:
                if task.own:
                    yield from ((scores.key, figure[0], figure[1:]) for figure in own_figures(task))
                    continue
                pair = None if scores.scheme == self.reference else self.pair(task)
                for row in task_figures(task, pair):
                    yield scores.key, task.task, row
        for key in self.measured:
            check = self.check(key)
            if check and check.kl:
                value, low, high = Estimate.of_mean(check.kl).interval()
                yield key, MODE_CHECK, ("mode_kl", Interval(value, max(low, 0), high), "nats", "paired")

    def _speed_rows(self, workload: Workload) -> Iterator[tuple[VariantKey, _Row]]:
        scale = self.scale(workload)
        for key in self.keys:
            blocks = scale.blocks_of(key)
            if not blocks:
                continue
            figures = list(speed_metrics(blocks, workload.slo))
            speeds = {name: interval for name, interval, _ in figures}
            figures += self._derived(key, workload, speeds)
            for name, interval, unit in figures:
                yield key, (name, interval, unit, "")
            if self.reference is not None and key.scheme != self.reference:
                for name, comparison in scale.speedups.items():
                    if ratio := comparison.speedup(key, VariantKey(self.reference, key.mode)):
                        yield key, (name, ratio.interval, "x", ratio.basis)
            for row in self._compile_rows(key, workload, scale.work, speeds["output_throughput"]):
                yield key, row

    def _capacity_rows(self, key: VariantKey, capacity: Capacity) -> Iterator[_Row]:
        if capacity.search:
            resampled = capacity.resampled
            unknown = Interval(capacity.estimate, math.nan, math.nan)
            rate = unknown if resampled is None else around(capacity.estimate, resampled)
            yield "max_request_rate", rate, "requests/s", ""
        if confirmed := capacity.confirmation:
            yield "confirmed_rate", Interval(*[confirmed.rate] * 3), "requests/s", "confirmed"
            yield "confirmed_attainment", confirmed.attainment, "share", "confirmed"
        if self.plan.target_rate:
            count = capacity.replicas(self.plan.target_rate)
            replicas = Interval(count, count, count if confirmed else math.inf)
            basis = "confirmed" if confirmed else "at least"
            yield "replicas", replicas, "count", basis
            if price := self.server_price(key):
                yield "cost_per_hour", replicas.map(lambda count: count * price), "price", basis

    def _compile_rows(
        self, key: VariantKey, workload: Workload, comparison: Comparison, throughput: Interval
    ) -> Iterator[_Row]:
        uncompiled = self.uncompiled(key)
        ratio = comparison.speedup(key, uncompiled) if uncompiled else None
        if not ratio:
            return
        yield "compile_speedup", ratio.interval, "x", ratio.basis
        seconds = self._compile_seconds(key)
        if seconds and not workload.rate:
            payback = resources.compile_payback_tokens(seconds, throughput.value, ratio.interval)
            yield "compile_payback_tokens", payback, "tokens", ratio.basis

    def _derived(
        self, key: VariantKey, workload: Workload, speeds: dict[str, Interval]
    ) -> Iterator[tuple[str, Interval, str]]:
        if workload.uses_prefix_cache:
            blocks = self.blocks_of(workload.name, key)
            hits = total_over_total(blocks, lambda block: block.cached_tokens, lambda block: block.prompt_tokens)
            yield "prefix_hit_rate", hits, "share"
        if price := self.server_price(key):
            cost = resources.cost_per_million_tokens(speeds["output_throughput"], price)
            yield "cost_per_million_output_tokens", cost, "price"
        proof = self.proof(key)
        if proof and workload.is_single_user:
            scheme = self.plan.scheme(key.scheme)
            bandwidth = self.memory_bandwidth
            if bandwidth and self.machine.gpus:
                bandwidth *= scheme.settings.tensor_parallel  # in a pipeline, one stage works at a time
            blocks = self.blocks_of(workload.name)
            input_tokens = statistics.median(block.input_tokens for block in blocks)
            cached_tokens = statistics.median(block.cached_tokens for block in blocks if block.key == key)
            typical = blocks[0].model_copy(update={"input_tokens": input_tokens, "cached_tokens": cached_tokens})
            yield from resources.single_user_figures(typical, speeds, proof, scheme, bandwidth)
