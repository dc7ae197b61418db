"""How long a study has left: a guess for each step, corrected by how long its kind of step really takes."""

from collections import defaultdict

from quantstudy.config.workloads import searched_workloads
from quantstudy.runs.plan import Plan

Step = tuple[int, str]  # a group's number and what is being done

_TRUST_IN_GUESS = 30  # a guess counts as much as this many seconds of the real pace
_TELLING_SHARE = 0.05  # of a step, after which its own pace is believed


def _slowness(plan: Plan) -> float:
    """The costs below are those of 135M parameters on two cores with AVX-512. None was measured on a GPU."""
    if plan.machine.gpus:
        return 1
    return plan.model.shape.parameters / 135e6 * 2 / plan.machine.cores * (4 if plan.machine.has_only_avx2 else 1)


def guess_seconds(plan: Plan) -> dict[Step, float]:
    """Rough costs, in order."""
    study, slowness = plan.study, _slowness(plan)
    seconds: dict[Step, float] = {}
    up: list[object] = []
    seen: set[str] = set()
    for group in plan.groups:
        new = [plan.scheme(name) for name in dict.fromkeys(key.scheme for key in group.variants) if name not in seen]
        turns = sum(map(len, group.timed.values()))
        each_turn = max(study.rounds * slowness, 0.7 * study.timing_seconds if study.precision else 0)
        searches = len(searched_workloads(plan.workloads)) * 100 + 10 * study.profile
        starts = [45 if key.mode == "compiled" else 5 for key in group.variants if key not in up] or [1]
        seconds |= {
            (group.number, "quantizing"): sum(
                3 + each.needs_quantizing * (60 * slowness if each.calibration else 10) for each in new
            ),
            (group.number, "starting"): max(*starts, sum(starts) / plan.machine.cores),
            (group.number, "warming"): (len(group.variants) + turns) * slowness,
            (group.number, "timing"): turns * each_turn,
            (group.number, "searching"): searches * len(starts),
            (group.number, "scoring"): len(new) * len(study.tasks) * (3 + (study.limit or 1000) / 8) * slowness,
            (group.number, "reporting"): 10,
        }
        up, seen = list(plan.staying_up(group)), seen | {scheme.name for scheme in new}
    return seconds


class Forecast:
    def __init__(self, guesses: dict[Step, float]) -> None:
        self._guesses = guesses
        self._spent: dict[Step, float] = defaultdict(float)
        self._latest: tuple[Step, float] | None = None
        self._first_sight: dict[Step, tuple[float, float]] = {}  # seconds spent, and the share done by then

    def note(self, step: Step, now: float, share_done: float | None) -> None:
        """Where the study is. Cheap enough to call beside a timing, which `seconds_left` is not."""
        if self._latest:
            self._spent[self._latest[0]] += now - self._latest[1]
        self._latest = step, now
        # A share that falls was an old log's.
        if share_done is not None and (step not in self._first_sight or share_done < self._first_sight[step][1]):
            self._first_sight[step] = self._spent[step], share_done

    def seconds_left(self, step: Step, now: float, share_done: float | None) -> float:
        self.note(step, now, share_done)
        steps = list(self._guesses)
        ended = {each: self._spent[each] for each in steps[: steps.index(step)] if each in self._spent}
        own = self._left_of(step, share_done, self._expected(step, ended))
        known = ended | {step: self._spent[step] + own}
        return max(1, own + sum(self._expected(each, known) for each in steps[steps.index(step) + 1 :]))

    def _left_of(self, step: Step, share_done: float | None, expected: float) -> float:
        spent = self._spent[step]
        if share_done is not None:
            spent_then, share_then = self._first_sight[step]
            if share_done - share_then >= _TELLING_SHARE:
                return (spent - spent_then) / (share_done - share_then) * (1 - share_done)
        return max(expected - spent, spent / 4)  # a step that is overdue is not about to end

    def _expected(self, step: Step, known: dict[Step, float]) -> float:
        alike = [each for each in known if each[1] == step[1]]
        real, guessed = sum(known[each] for each in alike), sum(self._guesses[each] for each in alike)
        return self._guesses[step] * (real + _TRUST_IN_GUESS) / (guessed + _TRUST_IN_GUESS)
