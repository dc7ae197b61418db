"""What to serve for each goal: the best variant that meets the SLO and whose accuracy can be vouched for."""

import math
from dataclasses import dataclass, field
from typing import Literal

from quantstudy.analysis.budget import Grade, Judgement
from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import Contest, contests
from quantstudy.analysis.intervals import Interval
from quantstudy.config.study import MODES
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.runs.records import VariantKey

_SAME_PEAK = 1.25  # compiling alone can add a tenth


@dataclass(frozen=True)
class Pick:
    contest: Contest
    best: VariantKey | None  # None if nothing qualifies
    ties: list[VariantKey] = field(default_factory=list)  # those that it does not clearly beat
    against: VariantKey | None = None  # the reference, in its best mode
    fair_baseline: VariantKey | None = None  # in its best mode, if that beats the reference
    hopeful: VariantKey | None = None  # is clearly better still, and its accuracy is open
    rivals: int = 1  # how many others qualify
    safest: VariantKey | None = None  # the best that is near-identical, where the best of all is changed

    @property
    def outcome(self) -> Literal["switch", "narrow", "keep", "tie", "no reference", "none"]:
        if not self.best:
            return "none"
        if not self.against:
            return "no reference"
        if self.best.scheme == self.against.scheme:
            return "keep"
        if self.against in self.ties:
            return "tie"
        is_sure = self.against in self.contest.missing_slo or _clearly_beats(
            self.contest, self.best, self.against, among=math.comb(self.rivals + 1, 2) or 1
        )
        return "switch" if is_sure else "narrow"

    def gain(self, key: VariantKey | None, over: VariantKey | None) -> Interval | None:
        return self.contest.gain(key, over, 1) if key and over and key != over else None


@dataclass(frozen=True)
class Verdict:
    budget: Budget | None  # None if accuracy is not judged
    judgements: dict[str, Judgement]
    grades: dict[str, Grade]  # of every scheme that ran
    picks: list[Pick]


def decide(results: Results, budget: Budget | None, slo: Slo | None = None) -> Verdict:
    """`slo` replaces the study's own."""
    judgements = results.judgements(budget)
    grades = results.grades(judgements)
    # Accuracy that could not be checked rules nothing out.
    can_check = bool(judgements) and results.reference in results.scores
    servable = ("shown", "no-loss-found") if can_check else ("shown", "unchecked")
    allowed = {name for name, grade in grades.items() if grade in servable}
    all_contests = contests(results, slo)
    picks = [_pick(results, contest, all_contests, allowed, judgements) for contest in all_contests]
    return Verdict(budget if results.plan.tasks else None, judgements, grades, picks)


def _pick(
    results: Results, contest: Contest, all_contests: list[Contest], allowed: set[str], judgements: dict[str, Judgement]
) -> Pick:
    def best_of(keys: list[VariantKey]) -> VariantKey | None:
        return _best(keys, contest, all_contests)

    still_open = {name: judgement for name, judgement in judgements.items() if judgement.grade == "open"}
    changed = {name for name, judgement in judgements.items() if judgement.closeness == "changed"}
    meeting_slo = [key for key in contest.merits if key not in contest.missing_slo]
    qualified = [key for key in meeting_slo if key.scheme in allowed]
    best = best_of(qualified)
    if best and best.scheme in judgements and judgements[best.scheme].grade == "no-loss-found":
        shown = [key for key in qualified if key.scheme in judgements and judgements[key.scheme].grade == "shown"]
        as_good = [
            key for key in shown if key.scheme != results.reference and not _clearly_beats(contest, best, key, 1)
        ]
        best = best_of(as_good) or best
    references = [key for key in contest.merits if key.scheme == results.reference]
    against = best_of([key for key in references if key in qualified] or references)
    fair = best_of([key for key in qualified if results.plan.scheme(key.scheme).is_fair_baseline])
    if fair and against and contest.merits[fair] <= contest.merits[against]:
        fair = None
    rivals = [key for key in meeting_slo if key.scheme in still_open and still_open[key.scheme].criteria]
    rivals = [key for key in rivals if not best or _clearly_beats(contest, key, best, among=1)]
    hopeful = best_of([key for key in rivals if still_open[key.scheme].is_promising] or rivals)
    ties = [key for key in qualified if best and key != best and not _clearly_beats(contest, best, key, among=1)]
    safest = best_of([key for key in qualified if key.scheme not in changed])
    is_another = best and best.scheme in changed and safest and safest.scheme != results.reference
    return Pick(contest, best, ties, against, fair, hopeful, len(qualified) - 1, safest if is_another else None)


def _best(keys: list[VariantKey], contest: Contest, all_contests: list[Contest]) -> VariantKey | None:
    """The variant with the most merit. Ties go by peak memory, by speed at the other goals, and by size."""
    if not keys:
        return None
    most = max(contest.merits[key] for key in keys)
    equals = [key for key in keys if contest.merits[key] * contest.tolerance >= most]
    lowest = min(contest.peaks.get(key, math.inf) for key in equals)
    equals = [key for key in equals if contest.peaks.get(key, lowest) <= _SAME_PEAK * lowest]

    def standing(key: VariantKey) -> tuple[float, float, int, str]:
        merits = {other.goal: other.merits.get(key, 0) for other in all_contests if other is not contest}
        memory = merits.pop("memory", 0)
        speed = float(f"{math.prod(merits.values()):.9g}")  # the last digits of a fit depend on the variants' order
        return speed, memory, MODES.index(key.mode), key.scheme

    return max(equals, key=standing)


def _clearly_beats(contest: Contest, key: VariantKey, other: VariantKey, among: int) -> bool:
    """Whether its gain is clear, by an interval that holds for that many pairs at once."""
    gain = contest.gain(key, other, among)
    return gain.low > 1 if gain else contest.merits[key] > contest.merits[other]
