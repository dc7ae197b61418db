"""The report's tables of accuracy. One that has no data is empty."""

import pandas as pd

from quantstudy.analysis.closeness import BEHAVIOURS
from quantstudy.analysis.frames import Results
from quantstudy.report.cells import MISSING, Cell, estimated, exact, side_by_side
from quantstudy.report.evidence import (
    describe_blind_spots,
    describe_criterion,
    describe_worst_slice,
    name_grade,
    what_would_settle,
)
from quantstudy.report.next_steps import what_to_try
from quantstudy.report.wording import number
from quantstudy.runs.records import Continuation, TaskScore

_MOST_PARTINGS = 12
_SHOWN_TOKENS = 8


def budget_table(results: Results) -> pd.DataFrame:
    rows = []
    judgements = results.judgements(results.study.accuracy_budget)
    for scheme, judgement in judgements.items():
        deciding = judgement.deciding
        left = {"open": what_would_settle(judgement, results), "no-loss-found": f"{describe_blind_spots(judgement)}."}
        if judgement.grade == "outside":
            left["outside"] = what_to_try(scheme, results, judgements)
        rows.append(
            {
                "scheme": scheme,
                "accuracy": name_grade(judgement.grade),
                "budget": judgement.status,
                "closeness": judgement.closeness or MISSING,
                "because of": describe_criterion(deciding).replace("`", "") if deciding else MISSING,
                "worst slice": describe_worst_slice(scheme, results).replace("`", "") or MISSING,
                "on items": Cell(f"{deciding.items:,}", deciding.items) if deciding else MISSING,
                "what next": left.get(judgement.grade, MISSING).replace("`", ""),
            }
        )
    table = pd.DataFrame(rows)
    return table.drop(
        columns=[name for name in ("closeness", "worst slice") if rows and (table[name] == MISSING).all()]
    )


def behaviour_tables(results: Results) -> dict[str, pd.DataFrame]:
    """What each scheme's generated answers do. The reference's own row is its agreement with itself."""
    labels = {metric: behaviour.does for metric, behaviour in BEHAVIOURS.items()}
    labels |= {"length_ratio": "length against the reference", "decode_kl": "KL of generating against reading"}
    return {
        f"{task.task}: how often an answer…": side_by_side(
            {label: estimated(results.pick(task.task, metric), by_mode=False) for metric, label in labels.items()},
            pd.Index(results.schemes, name="scheme"),
        )
        for task in results.own_answers(results.reference)
    }


def score_tables(results: Results) -> dict[str, pd.DataFrame]:
    scores = results.scores.get(results.reference or "") or next(iter(results.scores.values()), None)
    return {_caption(task): _score_table(results, task) for task in (scores.tasks if scores else []) if not task.own}


def _caption(task: TaskScore) -> str:
    settings = [f"{len(task.items)} {'windows of its documents' if task.in_windows else 'items'}"]
    if task.num_fewshot is not None:
        settings.append(f"{task.num_fewshot}-shot")
    if task.version:
        settings.append(f"version {task.version}")
    if task.chat_template:
        settings.append("chat template")
    return f"{task.task}: {', '.join(settings)}"


def _score_table(results: Results, task: TaskScore) -> pd.DataFrame:
    def cells(metric: str, signed: bool = False) -> pd.Series:
        return estimated(results.pick(task.task, metric), by_mode=False, signed=signed)

    scored = {scheme: own for scheme, scores in results.scores.items() if (own := scores.task(task.task))}
    counts = pd.Series({scheme: len(own.items) for scheme, own in scored.items()}, dtype=float)
    columns = {"items": exact(counts, "{:,.0f}".format)} if counts.nunique() > 1 else {}
    for name in (metric.name for metric in task.metrics):
        columns |= {
            name: cells(name),
            f"{name}: change": cells(f"delta_{name}", True),
            f"{name}: recovery": cells(f"recovery_{name}"),
        }
    labels = {
        "flips_to_wrong": "turned wrong",
        "flips_to_right": "turned right",
        "kl": "mean KL",
        "median_kl": "median KL",
        "p99_kl": "p99 KL",
        "top1_agreement": "same top token",
        "thinking_tokens": "thinking (tokens)",
        "thinking_ratio": "thinking against the reference",
    }
    columns |= {label: cells(metric) for metric, label in labels.items()}
    lengths = {scheme: own.answer_tokens for scheme, own in scored.items()}
    columns["mean answer (tokens)"] = exact(pd.Series(lengths, dtype=float), number)
    return side_by_side(columns, pd.Index(results.schemes, name="scheme"))


def partings_table(results: Results) -> pd.DataFrame:
    """For each scheme, the prompt at which its greedy answer first leaves the reference's."""
    answers: dict[str, list[Continuation]] = {}
    for key in results.measured:
        check = results.check(key)
        if check and key.scheme in results.candidates:
            answers.setdefault(key.scheme, check.continuations)
    theirs = answers.pop(results.reference or "", [])
    if not theirs:
        return pd.DataFrame()
    rows = []
    for scheme, ours in list(answers.items())[:_MOST_PARTINGS]:
        shared = [_common_prefix_length(one.tokens, other.tokens) for one, other in zip(ours, theirs, strict=True)]
        differing = [index for index, count in enumerate(shared) if count < len(theirs[index].tokens)]
        row = {"scheme": scheme, "answers that differ": f"{len(differing)} of {len(theirs)}"}
        if differing:
            index = min(differing, key=shared.__getitem__)
            count = shared[index]
            row |= {
                "both say": theirs[index].prompt + "".join(theirs[index].tokens[:count]),
                f"then {results.reference}": "".join(theirs[index].tokens[count:][:_SHOWN_TOKENS]),
                "then the scheme": "".join(ours[index].tokens[count:][:_SHOWN_TOKENS]),
            }
        rows.append({name: text.replace("\n", "↵") for name, text in row.items()})
    return pd.DataFrame(rows).fillna(MISSING)


def _common_prefix_length(ours: list[str], theirs: list[str]) -> int:
    for index, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            return index
    return min(len(ours), len(theirs))
