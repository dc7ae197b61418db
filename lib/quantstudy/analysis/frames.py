"""This module gives a run, or several, as tidy data frames, with the decision of what to serve."""

import functools
import glob
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.closeness import BEHAVIOURS
from quantstudy.analysis.decision import Decision, decide
from quantstudy.analysis.metrics import figure_rows
from quantstudy.analysis.observations import Observations
from quantstudy.analysis.ratios import samples_frame
from quantstudy.config.workloads import Workload
from quantstudy.runs.folder import Run
from quantstudy.runs.records import Scores, TaskScore, VariantKey

FIGURE_COLUMNS = ["scheme", "mode", "workload", "metric", "value", "low", "high", "unit", "basis"]
VARIANT_COLUMNS = [
    *["scheme", "mode", "status", "reason", "linear_layers", "quantized_layers", "kernel", "compiled", "weight_bytes"],
    *["quantized_share", "bits_per_weight", "cudagraph_mode", "kv_cache_tokens", "peak_bytes", "devices"],
    *["quantize_seconds", "startup_seconds", "compile_seconds", "remedy", "log", "kv_cache_bytes"],
]
ITEM_COLUMNS = ["scheme", "task", "slice", "item", "tokens", "kl", "score", "reference_score"]

_COUNTS = ["linear_layers", "quantized_layers", "weight_bytes", "kv_cache_tokens", "kv_cache_bytes", "peak_bytes"]
_DROPPED = {
    "reason": "Its scheme is outside the accuracy budget, so the race did not time it.",
    "remedy": "To time it too, set `race: false`.",
}


class Results(Observations):
    """A run's figures and its decision. Each is computed once, when it is first asked for."""

    def __repr__(self) -> str:
        return f"Results({str(self.run.folder)!r})"

    @functools.cached_property
    def decision(self) -> Decision:
        """What to serve, under the study's accuracy budget and SLO."""
        return decide(self, self.study.accuracy_budget)

    @functools.cached_property
    def variants(self) -> pd.DataFrame:
        """A row for each variant."""
        frame = pd.DataFrame(map(self._variant_row, self.keys), columns=VARIANT_COLUMNS)
        statuses = {name: judgement.status for name, judgement in self.decision.judgements.items()}
        frame["accuracy_budget"] = frame["scheme"].map(statuses)
        frame["accuracy"] = frame["scheme"].map(self.decision.grades)
        return frame.astype(dict.fromkeys(_COUNTS, "Int64") | {"compiled": "boolean"})

    @functools.cached_property
    def figures(self) -> pd.DataFrame:
        """A row for each measured figure, with its 95% interval."""
        rows = [
            (*key, workload, metric, *interval, unit, basis)
            for key, workload, (metric, interval, unit, basis) in figure_rows(self)
        ]
        return pd.DataFrame(rows, columns=FIGURE_COLUMNS).astype(dict.fromkeys(["value", "low", "high"], float))

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """A row for each timed request, as it was measured."""
        return samples_frame(self.evidence.blocks)

    @functools.cached_property
    def items(self) -> pd.DataFrame:
        """A row for each scheme and item, with the request and the answers where the run holds them."""
        items = items_frame(self.scores, self.reference)
        texts = {key: self._texts(*key) for key in set(zip(items["scheme"], items["task"], strict=True))}
        rows = []
        for scheme, task, item in zip(items["scheme"], items["task"], items["item"], strict=True):
            of_reference = texts.get((self.reference, task), {}).get(item, {})
            rows.append({"reference_answer": of_reference.get("answer")} | texts[scheme, task].get(item, {}))
        return items.join(pd.DataFrame(rows, columns=["request", "answer", "reference_answer"], index=items.index))

    def pick(self, workload: str, metric: str) -> pd.DataFrame:
        return self.figures[(self.figures["workload"] == workload) & (self.figures["metric"] == metric)]

    def value(self, key: VariantKey, workload: Workload, metric: str) -> float:
        """Returns one figure's estimate, or NaN if it was not measured."""
        rows = self.pick(workload.name, metric)
        return float(rows[(rows["scheme"] == key.scheme) & (rows["mode"] == key.mode)]["value"].mean())

    def speedups(self, workload: Workload, of_requests: bool = False) -> tuple[VariantKey | None, pd.DataFrame]:
        """Returns the reference's fastest mode, and the rows of `figures` with each variant's speedup over it.

        The speedup is in throughput or, with `of_requests`, in the time of a request.
        """
        comparison = self.scale(workload).request if of_requests else self.scale(workload).work
        metric = "overall_latency_speedup" if of_requests else "overall_speedup"
        return self.fastest_reference(comparison), self.pick(workload.name, metric)

    @property
    def sizes(self) -> pd.Series:
        """The bytes of weights of each scheme that ran, but for the control."""
        ran = self.variants.query("status in ('measured', 'dropped')").dropna(subset="weight_bytes")
        controls = [scheme.name for scheme in self.plan.schemes if scheme.is_control]
        return ran[~ran["scheme"].isin(controls)].groupby("scheme", sort=False)["weight_bytes"].first().astype(float)

    def _variant_row(self, key: VariantKey) -> dict[str, Any]:
        row = self.plan.variant(key).model_dump(include={"scheme", "mode", "reason", "remedy", "devices"})
        row |= {"status": self.statuses[key], "log": ""}
        if row["status"] == "skipped":
            return row
        if row["status"] == "dropped":
            row |= _DROPPED
        if failure := self.failure(key):
            row |= {"reason": failure.reason, "remedy": failure.remedy, "log": failure.log}
        quantized = self.quantized.get(key.scheme)
        if self.plan.scheme(key.scheme).is_simulated:  # whose server's figures are those of floats
            return row | {"quantize_seconds": quantized and quantized.seconds}
        if proof := self.proof(key):
            row |= proof.model_dump(include=set(VARIANT_COLUMNS)) | {
                "peak_bytes": self.peak_bytes(key),
                "quantize_seconds": quantized and quantized.seconds,
                "startup_seconds": self.outcomes[key][0].startup_seconds,
                "compile_seconds": self.compile_seconds(key),
            }
        if proof and proof.layers:
            shape = self.plan.model.shape
            is_untied = shape.is_tied and proof.parameters >= shape.parameters + shape.embedding_parameters
            parameters = shape.parameters if is_untied else proof.parameters  # a copy of a table adds no weights
            row |= {
                "linear_layers": len(proof.linears),
                "quantized_layers": sum(layer.quantized for layer in proof.linears),
                "kernel": proof.kernel,
                "quantized_share": proof.quantized_share,
                "bits_per_weight": 8 * proof.weight_bytes / parameters,
            }
        return row

    def _texts(self, scheme: str, task: str) -> dict[str, dict[str, str | None]]:
        """Reads the request and the answer of each item."""
        if any(entry.is_requests and entry.name == task for entry in self.plan.tasks):
            stored = self.evidence.texts(scheme, task)
            return stored.items if stored else {}
        texts = {}
        for path in self.run.lm_eval(scheme).glob(f"samples_{glob.escape(task)}_????-??-??T*.jsonl"):
            for sample in map(json.loads, path.read_bytes().splitlines()):
                request = sample["arguments"]["gen_args_0"]["arg_0"]
                texts[str(sample["doc_id"])] = {"request": request, "answer": _answer_in(sample)}
        return texts


def _answer_in(sample: dict[str, Any]) -> str | None:
    """What the model wrote, or the ending that it found likeliest. A text that is only read has neither."""
    endings = [asked.get("arg_1") for asked in sample["arguments"].values()]
    responses = [response[0] for response in sample["resps"]]
    if not isinstance(endings[0], str):
        return responses[0] if endings[0] else None
    likelihoods = [float(log_probability) for log_probability, _ in responses]
    best = int(np.argmax(likelihoods))
    return f"{endings[best].strip()} (with a probability of {math.exp(likelihoods[best]):.2g})"


def items_frame(scores: dict[str, Scores], reference: str | None) -> pd.DataFrame:
    """Lists every item of every task. `slice` names all its slices, and `kl` is its mean over `tokens`."""
    theirs = {task.task: _item_scores(task) for task in scores[reference].tasks} if reference in scores else {}
    frames = []
    for scheme, record in scores.items():
        for task in (task for task in record.tasks if task.own or not _has_members(task, record)):
            columns = {"score": _item_scores(task), "reference_score": theirs.get(task.task, math.nan)}
            frame = pd.DataFrame(columns, task.items)
            frame["slice"] = ["; ".join(names) for names in task.own.slices] if task.own else ""
            if (found := task.divergence) and len(compared := found.items or task.items) == len(found.kl):
                frame["tokens"] = pd.Series(found.tokens, compared)
                frame["kl"] = pd.Series(found.kl, compared) / frame["tokens"]
            frames.append(frame.rename_axis("item").reset_index().assign(scheme=scheme, task=task.task))
    joined = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return joined.reindex(columns=ITEM_COLUMNS).astype({"tokens": "Int64"})


def _has_members(task: TaskScore, scores: Scores) -> bool:
    """Whether the task is a group, whose items are listed under its members."""
    return bool(task.items) and scores.task(task.items[0].rpartition("/")[0]) is not None


def _item_scores(task: TaskScore) -> pd.Series:
    """Scores each item by the task's leading metric. A request scores 1 if its answer showed no fault."""
    values = np.full(len(task.items), math.nan)
    if task.own and task.own.behaviours:
        found = pd.DataFrame({name: task.own.behaviours[name] for name in BEHAVIOURS}, dtype=float)
        faults = found == [behaviour.bad_value for behaviour in BEHAVIOURS.values()]
        values = (1.0 - faults.any(axis=1)).where(found["refusal_rate"].notna()).to_numpy()
    elif task.metrics and (metric := leading_metric(task)).aggregation != "other":
        ratios = np.divide(metric.numerators, np.maximum(metric.denominators, 1e-9))
        with np.errstate(over="ignore"):
            values = {"mean": ratios, "perplexity": np.exp(-ratios), "bits": -ratios / math.log(2)}[metric.aggregation]
    return pd.Series(values, task.items)


class Runs:
    """Several runs, whose figures are joined under the columns `run` and `model`. Every ratio is within one run."""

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
        return {name: Results(run) for name, run in self.runs.items()}

    @functools.cached_property
    def figures(self) -> pd.DataFrame:
        """The figures also have their scheme's `group_size`, `bits_per_weight` and `weight_bytes`, and `machine`."""
        frames = {(name, results.study.model): _figures_with_sizes(results) for name, results in self.results.items()}
        return pd.concat(frames, names=["run", "model"]).reset_index(["run", "model"]).reset_index(drop=True)

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(scheme.name for run in self.runs.values() for scheme in run.plan.schemes))

    def pick(self, workload: str, metric: str) -> pd.DataFrame:
        return self.figures[(self.figures["workload"] == workload) & (self.figures["metric"] == metric)]


def _figures_with_sizes(results: Results) -> pd.DataFrame:
    sizes = results.variants.groupby("scheme")[["bits_per_weight", "weight_bytes"]].first()
    group_sizes = {scheme.name: scheme.weights.stored_group_size for scheme in results.plan.schemes}
    schemes = results.figures["scheme"]
    return results.figures.assign(
        group_size=schemes.map(group_sizes).astype("Int64"),
        bits_per_weight=schemes.map(sizes["bits_per_weight"]).astype(float),
        weight_bytes=schemes.map(sizes["weight_bytes"]).astype("Int64"),
        machine=results.machine.describe(),
    )
