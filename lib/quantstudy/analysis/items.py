"""Every item of every task, as one frame."""

import glob
import json
import math

import numpy as np
import pandas as pd

from quantstudy.analysis.accuracy import leading_metric
from quantstudy.analysis.closeness import BEHAVIOURS
from quantstudy.runs.evidence import Evidence
from quantstudy.runs.records import Scores, TaskScore

ITEM_COLUMNS = ["scheme", "task", "slice", "item", "tokens", "kl", "score", "reference_score"]
TEXT_COLUMNS = ["request", "answer", "reference_answer"]


def items_frame(scores: dict[str, Scores], reference: str | None) -> pd.DataFrame:
    """An item of several slices names them all, with `; ` between. `kl` is its mean over `tokens`."""
    theirs = {task.task: _scores(task) for task in scores[reference].tasks} if reference in scores else {}
    frames = []
    for scheme, own in scores.items():
        for task in (task for task in own.tasks if task.own or not _has_members(task, own)):
            frame = pd.DataFrame(
                {"score": _scores(task), "reference_score": theirs.get(task.task, math.nan)}, task.items
            )
            frame["slice"] = ["; ".join(names) for names in task.own.slices] if task.own else ""
            if (found := task.divergence) and len(compared := found.items or task.items) == len(found.kl):
                frame["tokens"] = pd.Series(found.tokens, compared)
                frame["kl"] = pd.Series(found.kl, compared) / frame["tokens"]
            frames.append(frame.rename_axis("item").reset_index().assign(scheme=scheme, task=task.task))
    joined = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return joined.reindex(columns=ITEM_COLUMNS).astype({"tokens": "Int64"})


def with_texts(items: pd.DataFrame, evidence: Evidence) -> pd.DataFrame:
    """The requests and answers that the run holds. An item of lm-eval's has an answer only if it was generated."""
    texts = {key: _texts(evidence, *key) for key in items[["scheme", "task"]].drop_duplicates().itertuples(index=False)}
    rows = []
    for scheme, task, item in zip(items["scheme"], items["task"], items["item"], strict=True):
        theirs = texts.get((evidence.plan.reference, task), {}).get(item, {})
        rows.append({"reference_answer": theirs.get("answer")} | texts[scheme, task].get(item, {}))
    return items.join(pd.DataFrame(rows, columns=TEXT_COLUMNS, index=items.index))


def _texts(evidence: Evidence, scheme: str, task: str) -> dict[str, dict[str, str | None]]:
    if any(entry.is_requests and entry.name == task for entry in evidence.plan.tasks):
        stored = evidence.texts(scheme, task)
        return stored.items if stored else {}
    assert evidence.run
    texts = {}
    for path in evidence.run.lm_eval(scheme).glob(f"samples_{glob.escape(task)}_????-??-??T*.jsonl"):
        for sample in map(json.loads, path.read_bytes().splitlines()):
            asked = sample["arguments"]["gen_args_0"]
            answer = sample["resps"][0][0] if isinstance(asked.get("arg_1"), dict) else None
            texts[str(sample["doc_id"])] = {"request": asked["arg_0"], "answer": answer}
    return texts


def _has_members(task: TaskScore, scores: Scores) -> bool:
    """A group's items are its members', which are listed."""
    return bool(task.items) and scores.task(task.items[0].rpartition("/")[0]) is not None


def _scores(task: TaskScore) -> pd.Series:
    """Of the task's leading metric. For a request it is 1 if the answer showed none of the faults that are checked."""
    values = np.full(len(task.items), math.nan)
    if task.own and task.own.behaviours:
        found = pd.DataFrame({name: task.own.behaviours[name] for name in BEHAVIOURS}, dtype=float)
        faults = found == [float(behaviour.good_side < 0) for behaviour in BEHAVIOURS.values()]
        values = 1.0 - faults.any(axis=1).to_numpy()
    elif task.metrics and (metric := leading_metric(task)).aggregation != "other":
        ratios = np.divide(metric.numerators, np.maximum(metric.denominators, 1e-9))
        with np.errstate(over="ignore"):
            values = {"mean": ratios, "perplexity": np.exp(-ratios), "bits": -ratios / math.log(2)}[metric.aggregation]
    return pd.Series(values, task.items)
