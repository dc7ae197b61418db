"""How long a study has left: a guess for each step, corrected by how long its kind of step really takes."""

from collections import defaultdict
from typing import NamedTuple

from quantstudy.planning.describing.duration import Step

_TRUST_IN_GUESS = 30  # a guess counts as much as this many seconds of the real pace
_BY_THE_CLOCK = ("timing", "searching")  # the others take longer on a slower machine, all alike
_TELLING_SHARE = 0.05  # of a step, after which its own pace is believed


class _Sighting(NamedTuple):
    """The seconds that a step had taken when it told its share, and that share."""

    spent: float
    share_done: float


class Forecast:
    """Follows a study through its steps, and estimates the time that it has left."""

    def __init__(self, guesses: dict[Step, float]) -> None:
        self.guesses = guesses
        self._spent: dict[Step, float] = defaultdict(float)
        self._latest: tuple[Step, float] | None = None
        self._first_sight: dict[Step, _Sighting] = {}

    def note(self, step: Step, now: float, share_done: float | None) -> None:
        """Records where the study is. It is cheap enough to call beside a timing, which `seconds_left` is not."""
        if self._latest:
            latest_step, noted_at = self._latest
            self._spent[latest_step] += now - noted_at
        self._latest = (step, now)
        if share_done is None:
            return
        first = self._first_sight.get(step)
        if first is None or share_done < first.share_done:  # a share that falls was an old log's
            self._first_sight[step] = _Sighting(self._spent[step], share_done)

    def seconds_left(self, step: Step, now: float, share_done: float | None) -> float:
        """Records where the study is, and estimates the rest of this step and all the later ones."""
        self.note(step, now, share_done)
        steps = list(self.guesses)
        position = steps.index(step)
        ended = {earlier: self._spent[earlier] for earlier in steps[:position] if earlier in self._spent}
        left_of_step = self._left_of(step, share_done, self._expected(step, ended))
        known = ended | {step: self._spent[step] + left_of_step}
        left_after = sum(self._expected(later, known) for later in steps[position + 1 :])
        return max(1, left_of_step + left_after)

    def _left_of(self, step: Step, share_done: float | None, expected: float) -> float:
        spent = self._spent[step]
        if share_done is not None:
            first = self._first_sight[step]
            progress = share_done - first.share_done
            if progress >= _TELLING_SHARE:
                return (spent - first.spent) / progress * (1 - share_done)
        return max(expected - spent, spent / 4)  # a step that is overdue is not about to end

    def _expected(self, step: Step, known: dict[Step, float]) -> float:
        """The step's guess, scaled by how the known steps of its kind, or else all, compare with their own guesses."""
        _, kind = step
        usual = (
            1 if kind in _BY_THE_CLOCK else self._pace([own for own in known if own[1] not in _BY_THE_CLOCK], known, 1)
        )
        return self.guesses[step] * self._pace([own for own in known if own[1] == kind], known, usual)

    def _pace(self, steps: list[Step], known: dict[Step, float], usual: float) -> float:
        real = sum(known[step] for step in steps)
        guessed = sum(self.guesses[step] for step in steps)
        return (real + usual * _TRUST_IN_GUESS) / (guessed + _TRUST_IN_GUESS)
