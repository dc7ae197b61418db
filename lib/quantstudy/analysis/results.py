"""A run as tidy data frames."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from quantstudy.analysis import accuracy
from quantstudy.analysis.intervals import proportion
from quantstudy.analysis.ratios import Comparison
from quantstudy.analysis.speed import speed_metrics, tpot_ms
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Block, Failure, Metric, Outcome, Proof, TaskScore, VariantKey

FIGURE_COLUMNS = ["scheme", "mode", "workload", "metric", "value", "low", "high", "unit", "basis"]
VARIANT_COLUMNS = [
    *["scheme", "mode", "status", "reason", "linear_layers", "quantized_layers", "kernel", "compiled", "weight_bytes"],
    *["quantized_share", "cudagraph_mode", "kv_cache_tokens", "peak_bytes", "startup_seconds", "remedy", "log"],
]


class Results:
    """What a run holds at the moment of opening. Needs neither the model nor torch."""

    def __init__(self, run: Run | str | Path) -> None:
        self.run = run if isinstance(run, Run) else Run(run)
        self.plan, self.study = self.run.plan, self.run.plan["study"]
        self.reference: str | None = self.plan["reference"]
        self.groups, self.scores, self.quantized = self.run.groups(), self.run.scores(), self.run.quantized()
        self.blocks = [block for group in self.groups for block in group.blocks]
        self.keys = [VariantKey(variant["scheme"], variant["mode"]) for variant in self.plan["variants"]]
        self.schemes = list(dict.fromkeys(key.scheme for key in self.keys))
        self._outcomes: dict[VariantKey, list[Outcome]] = defaultdict(list)
        for outcome in (outcome for group in self.groups for outcome in group.outcomes):
            self._outcomes[outcome.key].append(outcome)

    def __repr__(self) -> str:
        return f"Results({str(self.run.folder)!r})"

    def failure(self, key: VariantKey) -> Failure | None:
        return next((outcome.failure for outcome in self._outcomes[key] if outcome.failure), None)

    def proof(self, key: VariantKey) -> Proof | None:
        return next((outcome.proof for outcome in self._outcomes[key] if outcome.proof), None)

    @functools.cached_property
    def variants(self) -> pd.DataFrame:
        """A row for each variant. Its status is `pending` until its group is done."""
        rows = [self._variant_row(key, planned) for key, planned in zip(self.keys, self.plan["variants"], strict=True)]
        counts = dict.fromkeys(
            ["linear_layers", "quantized_layers", "weight_bytes", "kv_cache_tokens", "peak_bytes"], "Int64"
        )
        return pd.DataFrame(rows, columns=VARIANT_COLUMNS).astype(counts | {"compiled": "boolean"})

    @functools.cached_property
    def figures(self) -> pd.DataFrame:
        """A row for each measured figure, with its 95% interval."""
        frame = pd.DataFrame([*self._speed_rows(), *self._accuracy_rows()], columns=FIGURE_COLUMNS)
        return frame.astype(dict.fromkeys(["value", "low", "high"], float))

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """A row for each timed request."""
        return samples_frame(self.blocks)

    def pick(self, workload: str, metric: str) -> pd.DataFrame:
        return self.figures[(self.figures["workload"] == workload) & (self.figures["metric"] == metric)]

    def task_metrics(self) -> list[tuple[TaskScore, Metric]]:
        """Those of the reference or, if it has none, of any scheme."""
        scores = self.scores.get(self.reference or "") or next(iter(self.scores.values()), None)
        return [(task, metric) for task in (scores.tasks if scores else []) for metric in task.metrics]

    def _variant_row(self, key: VariantKey, planned: dict[str, Any]) -> dict[str, Any]:
        row = key._asdict() | {"reason": planned["reason"], "remedy": planned["remedy"], "log": ""}
        if planned["status"] == "skipped":
            return row | {"status": "skipped"}
        row["status"] = "measured" if self._outcomes[key] else "pending"
        if failure := self.failure(key):
            row |= {"status": "failed", "reason": failure.reason, "remedy": failure.remedy, "log": failure.log}
        if proof := self.proof(key):
            row |= {
                "linear_layers": len(proof.linears),
                "quantized_layers": sum(layer.quantized for layer in proof.linears),
                "kernel": proof.kernel,
                "quantized_share": proof.quantized_share,
                "peak_bytes": max((each.peak_bytes for each in self._outcomes[key] if each.peak_bytes), default=None),
                "startup_seconds": self._outcomes[key][0].startup_seconds,
                **proof.model_dump(include={"compiled", "weight_bytes", "cudagraph_mode", "kv_cache_tokens"}),
            }
        return row

    def _speed_rows(self) -> Iterator[tuple[Any, ...]]:
        for workload in (each["name"] for each in self.study["workloads"]):
            blocks = [block for block in self.blocks if block.workload == workload]
            comparison = Comparison(blocks)
            for key in self.keys:
                if own := [block for block in blocks if block.key == key]:
                    for metric, interval, unit in speed_metrics(own):
                        yield *key, workload, metric, *interval, unit, ""
                for metric, other in [("speedup", self._reference_of(key)), ("compile_speedup", self._uncompiled(key))]:
                    if other and (ratio := comparison.speedup(key, other)):
                        yield *key, workload, metric, *ratio.interval, "x", ratio.basis

    def _reference_of(self, key: VariantKey) -> VariantKey | None:
        return VariantKey(self.reference, key.mode) if self.reference not in (None, key.scheme) else None

    def _uncompiled(self, key: VariantKey) -> VariantKey | None:
        """The mode that differs from this one in compiling alone, by what vLLM resolved."""
        if not (proof := self.proof(key)) or not proof.compiled:
            return None
        proofs = {other: self.proof(other) for other in self.keys if other.scheme == key.scheme and other != key}
        return next(
            (other for other, its in proofs.items() if its and its.cudagraph_mode == proof.cudagraph_mode), None
        )

    def _accuracy_rows(self) -> Iterator[tuple[Any, ...]]:
        reference = self.scores.get(self.reference or "")
        theirs = {task.task: task for task in reference.tasks} if reference else {}
        for scores in (self.scores[scheme] for scheme in self.schemes if scheme in self.scores):
            for task in scores.tasks:
                other = theirs.get(task.task) if scores is not reference else None
                for row in _task_rows(task, other if other and other.items == task.items else None):
                    yield *scores.key, task.task, *row


def _task_rows(task: TaskScore, reference: TaskScore | None) -> Iterator[tuple[Any, ...]]:
    theirs = {metric.name: metric for metric in reference.metrics} if reference else {}
    has_flips = False
    for metric in task.metrics:
        unit = "share" if accuracy.is_right_or_wrong(metric) else {"bits": "bits/byte"}.get(metric.aggregation, "")
        yield metric.name, *accuracy.score(metric), unit, ""
        if other := theirs.get(metric.name):
            interval, basis = accuracy.difference(metric, other)
            yield f"delta_{metric.name}", *interval, unit, basis
            if not has_flips and accuracy.is_right_or_wrong(metric) and accuracy.is_right_or_wrong(other):
                has_flips = True
                yield "flip_rate", *proportion(sum(accuracy.flips(metric, other)), len(task.items)), "share", "paired"


def samples_frame(blocks: list[Block]) -> pd.DataFrame:
    rows = [
        (*block.key, block.workload, block.group, block.round, *times)
        for block in blocks
        for times in zip(block.ttft_ms, tpot_ms(block), block.e2el_ms, strict=True)
    ]
    return pd.DataFrame(rows, columns=["scheme", "mode", "workload", "group", "round", "ttft_ms", "tpot_ms", "e2el_ms"])
