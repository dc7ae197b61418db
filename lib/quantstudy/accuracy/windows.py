"""Perplexity on long documents, in windows. A sample of windows tells far more than whole documents of equal length."""

from typing import Any

from quantstudy.accuracy.builtin import perplexity_task
from quantstudy.data.documents import cut_into_passages

_LEAST_WINDOWS = 2  # for each document, on average


def windowed_config(leaf: Any) -> dict[str, Any] | None:
    """The same lm-eval task with a window for an item. None if it is of another kind, or its documents are short."""
    if leaf.get_config("output_type") != "loglikelihood_rolling":
        return None
    rows = []
    for document in leaf.eval_docs:
        # A task counts a document's words and bytes in its own way, and each window takes its share of those.
        results = leaf.process_results(document, [0.0])
        if not all(isinstance(result, tuple) for result in results.values()):
            return None
        windows = cut_into_passages(leaf.doc_to_target(document))
        length = sum(map(len, windows))
        for window in windows:
            counts = {metric: count * len(window) / length for metric, (_, count) in results.items()}
            rows.append({"text": window, "counts": counts})
    if len(rows) < _LEAST_WINDOWS * len(leaf.eval_docs):
        return None
    aggregations = leaf.aggregation()
    directions = leaf.higher_is_better()
    metrics = [
        {"metric": name, "aggregation": aggregations[name], "higher_is_better": directions[name]}
        for name in rows[0]["counts"]
    ]
    return perplexity_task(leaf.task_name, rows) | {"metric_list": metrics, "process_results": _results}


def _results(row: dict[str, Any], logprobs: list[float]) -> dict[str, tuple[float, float]]:
    return {metric: (logprobs[0], count) for metric, count in row["counts"].items()}
