"""This module judges a scheme by its KL on the reference's own answers, and by whether it behaves alike.

A slice is a kind of request. `among` is the number of intervals that must hold together.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantstudy.analysis.criteria import Criterion, against
from quantstudy.analysis.intervals import Estimate, Interval, on_a_log_scale, paired_proportions, ratio_of_totals
from quantstudy.config.tasks import Budget
from quantstudy.data.requests import MAJOR_SHARE
from quantstudy.runs.records import OwnAnswers, TaskScore

Closeness = Literal["near-identical", "changed", "outside"]

# These limits are conventions. docs/method.md gives their grounds.
NEAR_IDENTICAL = 0.01
CHANGED_SLICE = 0.03
LENGTH_MARGIN = 1.25
FIRST_LOOK = 32
_MOST_ASKED = 2048
_FEWEST_IN_A_SLICE = 3


class Behaviour(NamedTuple):
    margin: float  # by which its share may be worse than the reference's
    good_side: int  # 1 if a higher share is better, and -1 if a lower one is
    does: str  # the behaviour in words, for the page

    @property
    def bad_value(self) -> float:
        return float(self.good_side < 0)


BEHAVIOURS = {
    "refusal_rate": Behaviour(0.02, -1, "is refused by the server"),
    "tool_call_agreement": Behaviour(0.10, 1, "calls the tools that the reference first did"),
    "valid_call_rate": Behaviour(0.05, 1, "makes only valid calls"),
    "tool_argument_agreement": Behaviour(0.15, 1, "gives the arguments that the reference first did"),
    "valid_json_rate": Behaviour(0.05, 1, "gives JSON that fits the schema"),
    "unfinished_rate": Behaviour(0.10, -1, "reaches the token limit"),
    "loop_rate": Behaviour(0.05, -1, "loops"),
}


class Assessment(NamedTuple):
    closeness: Closeness | None  # None without a KL
    criteria: list[Criterion]
    must_show: list[Criterion]  # those of them that must be within, and not merely not outside
    is_covered: bool  # the scheme has answered enough requests to pass
    may_be_closer: bool  # more requests could change `closeness`

    @property
    def is_outside(self) -> bool:
        return any(criterion.status == "outside" for criterion in self.criteria)

    @property
    def telling(self) -> list[Criterion]:
        """The criteria that a grade rests on. A behaviour or a small slice counts only where it shows a loss."""
        return [criterion for criterion in self.criteria if criterion in self.must_show or criterion.shows_loss]

    @property
    def is_kl_within(self) -> bool:
        return _are_within(self.must_show)

    @property
    def can_pass(self) -> bool:
        return self.is_covered and self.is_kl_within

    @property
    def is_suspect(self) -> bool:
        """Whether some estimate is beyond its limit, but not yet clearly."""
        return any(criterion.is_beyond and criterion.status == "undecided" for criterion in self.criteria)


def looks_at(size: int, covering: int, first: int = FIRST_LOOK) -> list[int]:
    """Lists the numbers of requests at which a scheme is judged. `covering` is the fewest with which it can pass."""
    most = min(size, max(_MOST_ASKED, covering))
    looks = [min(most, first)]
    while looks[-1] < most:
        doubled = min(most, 2 * looks[-1])
        looks.append(covering if looks[-1] < covering < 1.5 * doubled else doubled)
    return looks


def slice_kl(task: TaskScore, name: str | None = None, among: int = 1) -> Interval | None:
    """The mean KL of a slice, or of all requests. An item weighs as much as the conversations that it stands for."""
    assert task.own
    if not task.divergence:
        return None
    weights = item_weights(task.own)
    is_in = np.array([name is None or name in mix for mix in task.own.slices])
    if not is_in.any():
        return None
    kl, tokens = (np.multiply(totals, weights)[is_in] for totals in (task.divergence.kl, task.divergence.tokens))
    return weighted_kl(kl, tokens, among)


def weighted_kl(kl: NDArray, tokens: NDArray, among: int = 1) -> Interval:
    """The mean KL of items that weigh unequally, and so count as fewer."""
    estimate = Estimate.of_mean(ratio_of_totals(kl, tokens))
    effective_items = tokens.sum() ** 2 / (tokens**2).sum()
    degrees = max(min(1, len(kl) - 1), effective_items - 1)
    return on_a_log_scale(Estimate(estimate.value, estimate.variance, degrees), among)


def item_weights(answers: OwnAnswers, count: int | None = None) -> NDArray:
    """How many conversations each of the first `count` items stands for."""
    mixes = list(map(tuple, answers.slices[:count]))
    sampled = Counter(mixes)
    return np.array([alike / sampled[mix] for alike, mix in zip(answers.alike, mixes, strict=False)])


def slice_counts(task: TaskScore) -> Counter[str]:
    assert task.own
    return Counter(name for names in task.own.slices for name in names)


def worst_slice(task: TaskScore) -> tuple[str, Interval] | None:
    counts = slice_counts(task)
    names = [name for name, count in counts.items() if count >= _FEWEST_IN_A_SLICE] or list(counts)
    found = [(name, kl) for name in names if (kl := slice_kl(task, name, task.looks))]
    return max(found, key=lambda pair: pair[1].value, default=None)


def assess(task: TaskScore, budget: Budget) -> Assessment:
    """Holds a scheme against the budget. Without `kl` in it, only the behaviours on the user's own log count."""
    answers = task.own
    assert answers
    criteria = list(_behaviour_criteria(task, answers, budget)) if budget.kl or answers.is_users else []
    is_covered = answers.asked >= answers.covering and bool(task.items and answers.behaviours)
    pooled = slice_kl(task, among=task.looks)
    if not pooled:
        return Assessment(None, criteria, [], is_covered, False)
    counts = slice_counts(task) if answers.is_users else Counter()
    # To pass, every major slice must be within, which needs no allowance for their number. To fail, any one will do.
    slices = {name: _one_of_many(task, name, len(counts)) for name in counts}
    decoding = decode_kl(answers, task.looks)
    must_show = []
    if budget.kl:
        must_show.append(against(task, "kl", pooled, budget.kl))
        for name, interval in slices.items():
            about: dict[str, Any] = {"slice": name, "items": counts[name], "available": answers.sizes[name]}
            criterion = against(task, "kl", interval, budget.kl)._replace(**about)
            is_major = answers.sizes[name] >= max(MAJOR_SHARE * (task.available or 0), _FEWEST_IN_A_SLICE)
            (must_show if is_major else criteria).append(criterion)
        criteria = [*must_show, *criteria, *([against(task, "decode_kl", decoding, budget.kl)] if decoding else [])]
    if _are_within(must_show):  # so that only its answers are still to be seen
        is_covered &= answers.has_generated_all
    kls_and_limits = [(interval, CHANGED_SLICE) for interval in slices.values()]
    if decoding:
        kls_and_limits.append((decoding, NEAR_IDENTICAL))
    is_changed = pooled.low > NEAR_IDENTICAL or any(kl.low > limit for kl, limit in kls_and_limits)
    is_near = pooled.high <= NEAR_IDENTICAL and not is_changed
    is_unsure = not is_near or any(kl.value > limit for kl, limit in kls_and_limits)
    closeness: Closeness = "near-identical" if is_near else "changed"
    if any(criterion.status == "outside" and criterion.measure.endswith("kl") for criterion in criteria):
        closeness = "outside"
    return Assessment(closeness, criteria, must_show, is_covered, is_unsure and not is_changed)


def _are_within(criteria: list[Criterion]) -> bool:
    return all(criterion.status == "within" for criterion in criteria)


def _one_of_many(task: TaskScore, name: str, slices: int) -> Interval:
    """Returns a slice's KL. Only the low end, by which a scheme fails, is widened for the number of slices."""
    alone = slice_kl(task, name, task.looks)
    together = slice_kl(task, name, task.looks * slices)
    assert alone and together
    return alone._replace(low=together.low)


def decode_kl(answers: OwnAnswers, among: int) -> Interval | None:
    values = [value for value in answers.behaviours.get("decode_kl", []) if value is not None]
    return on_a_log_scale(Estimate.of_mean(values), among) if len(values) > 1 else None


def _paired_values(answers: OwnAnswers, metric: str) -> tuple[list[float], list[float]]:
    pairs = zip(answers.behaviours.get(metric, []), answers.reference_behaviours.get(metric, []), strict=False)
    both = [(ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None]
    return [ours for ours, _ in both], [theirs for _, theirs in both]


def change_in_share(answers: OwnAnswers, metric: str, among: int) -> Interval | None:
    changes = np.subtract(*_paired_values(answers, metric))
    return paired_proportions((changes > 0).sum(), (changes < 0).sum(), len(changes), among) if len(changes) else None


def length_ratio(answers: OwnAnswers, among: int) -> Interval | None:
    ours, theirs = _paired_values(answers, "answer_tokens")
    return on_a_log_scale(Estimate.of_mean(ratio_of_totals(ours, theirs)), among) if sum(theirs) else None


def _behaviour_criteria(task: TaskScore, answers: OwnAnswers, budget: Budget) -> Iterator[Criterion]:
    """Holds each behaviour against its margin, or against the loss that the budget allows if that is larger."""
    among = task.looks * (len(BEHAVIOURS) + 1)
    allowed = 1 - (budget.recovery or 100) / 100
    for metric, behaviour in BEHAVIOURS.items():
        if change := change_in_share(answers, metric, among):
            limit = -behaviour.good_side * max(behaviour.margin, allowed)
            ours, _ = _paired_values(answers, metric)
            criterion = against(task, metric, change, limit, behaviour.good_side)
            is_beyond = criterion.is_beyond and abs(change.value) * len(ours) > 1.5  # one answer is chance
            yield criterion._replace(items=len(ours), is_beyond=is_beyond)
    if ratio := length_ratio(answers, among):
        margin = max(LENGTH_MARGIN, 1 + allowed)
        is_longer = ratio.value > 1
        yield against(task, "length_ratio", ratio, margin if is_longer else 1 / margin, -1 if is_longer else 1)
