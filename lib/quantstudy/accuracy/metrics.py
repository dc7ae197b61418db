"""Running lm-eval, and keeping each item's result so that schemes can be compared item by item."""

import math
import random
from typing import Any

import numpy as np
from lm_eval import evaluator

from quantstudy.accuracy.answers import Likelihood
from quantstudy.accuracy.passages import divergence_of
from quantstudy.accuracy.served_model import ServedModel
from quantstudy.accuracy.task_checks import headline_of
from quantstudy.accuracy.task_loader import LoadedTask
from quantstudy.runs.records import Metric, TaskScore

_AGGREGATIONS = {
    "mean": "mean",
    "perplexity": "perplexity",
    "weighted_perplexity": "perplexity",
    "bits_per_byte": "bits",
}


def score_task(model: ServedModel, task: LoadedTask) -> tuple[list[TaskScore], dict[str, Any]]:
    """Scores the model's whole sample, so that every figure is lm-eval's own. Also returns what lm-eval returned."""
    random.seed(model.settings.seed)
    np.random.seed(model.settings.seed)
    results = evaluator.evaluate(
        model,
        task.tree,
        samples=model.sample.items,
        bootstrap_iters=200,
        apply_chat_template=task.chat_template,
        fewshot_as_multiturn=task.chat_template,
    )
    scores = {}
    for name, leaf in task.tree["tasks"].items():
        tally = model.tallies[name]
        scores[name] = TaskScore(
            task=name,
            entry=task.entry,
            items=[str(item) for item in model.sample.items[name]],
            digests=_digests(results["samples"][name]),
            headline=headline_of(leaf, task.metric) if task.metric else None,
            available=model.sample.available[name],
            newly_scored=len(tally.asked),
            in_windows=task.in_windows,
            tokens=tally.tokens,
            metrics=_metrics(results, name, leaf.aggregation()),
            version=str(results["versions"].get(name)),
            num_fewshot=leaf.get_config("num_fewshot"),
            chat_template=task.chat_template,
            truncated_prompts=tally.truncated_prompts,
            cut_off_answers=tally.cut_off_answers,
            answer_tokens=float(np.mean(tally.answer_tokens)) if tally.answer_tokens else None,
            thinking_tokens=[count for _, count in sorted(tally.thinking_tokens.items())]
            if any(tally.thinking_tokens.values())
            else [],
            divergence=divergence_of(_compared(model, name)),
        )
    groups = []
    for name, group in task.tree["groups"].items():
        members = [scores[leaf.task_name] for leaf in group.get_all_tasks()]
        whole = _score_group(results, name, members)
        if whole.metrics:
            parts = [_compared(model, member.task, f"{member.task}/") for member in members]
            whole.divergence = divergence_of({item: passages for part in parts for item, passages in part.items()})
            groups.append(whole)
            for member in members:
                member.is_member = True
    for whole in groups:
        whole.is_member = any(set(whole.items) < set(other.items) for other in groups)
    return [*groups, *scores.values()], results


def _digests(samples: list[dict[str, Any]]) -> list[str]:
    """Of each item as lm-eval hashed it. It logs an item once for each filter."""
    return list({sample["doc_id"]: sample["doc_hash"][:8] for sample in samples}.values())


def _compared(model: ServedModel, task: str, prefix: str = "") -> dict[str, list[Likelihood]]:
    items = model.sample.items[task]
    return {f"{prefix}{items[place]}": passages for place, passages in model.tallies[task].compared.items()}


def _metrics(results: dict[str, Any], task: str, aggregations: dict[str, Any]) -> list[Metric]:
    metrics = []
    reported = results["results"].get(task, {})
    for key, value in reported.items():
        name, comma, filter_name = key.partition(",")
        if not comma or name.endswith("_stderr") or not isinstance(value, int | float):
            continue
        samples = [sample for sample in results["samples"].get(task, []) if sample["filter"] == filter_name]
        per_item = [sample.get(name) for sample in samples]
        kind = _AGGREGATIONS.get(getattr(aggregations.get(name), "__name__", ""), "other")
        pairs = [item if isinstance(item, tuple) else (item, 1) for item in per_item]
        if not all(isinstance(number, int | float | np.number | np.bool_) for pair in pairs for number in pair):
            kind = "other"
        pairs = [] if kind == "other" else pairs
        stderr = reported.get(f"{name}_stderr,{filter_name}")
        metric = {
            "name": name if filter_name == "none" else key,
            "value": value,
            "stderr": stderr if isinstance(stderr, float) else None,
            "higher_is_better": results["higher_is_better"].get(task, {}).get(name),
            "aggregation": kind,
            "numerators": [float(numerator) for numerator, _ in pairs],
            "denominators": [float(denominator) for _, denominator in pairs],
        }
        metrics.append(Metric.model_validate(metric))
    return metrics


def _score_group(results: dict[str, Any], name: str, members: list[TaskScore]) -> TaskScore:
    """A group's metric keeps its members' items where pooling them gives lm-eval's own figure."""
    metrics = _metrics(results, name, {})
    for metric in metrics:
        parts = [part for member in members for part in member.metrics if part.name == metric.name]
        pooled = [number for part in parts if part.aggregation == "mean" for number in part.numerators]
        if len(pooled) == sum(len(member.items) for member in members) and math.isclose(np.mean(pooled), metric.value):
            metric.aggregation, metric.numerators, metric.denominators = "mean", pooled, [1.0] * len(pooled)
    return TaskScore(
        task=name,
        entry=members[0].entry,
        items=[f"{member.task}/{item}" for member in members for item in member.items],
        digests=[item for member in members for item in member.digests],
        headline=members[0].headline,
        available=sum(member.available or 0 for member in members),
        newly_scored=sum(member.newly_scored or 0 for member in members),
        tokens=sum(member.tokens or 0 for member in members),
        metrics=metrics,
        num_fewshot=None,
        chat_template=members[0].chat_template,
    )
