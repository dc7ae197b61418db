"""When a log's or a trace's requests came: their busy period, and its bursts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

_BUSY_SECONDS = 300
_FEWEST_ARRIVALS = 30  # a shorter run of them says nothing of a rate
_MOST_GAPS = 20_000


class BusyPeriod(BaseModel):
    began: float
    ended: float
    rate: float
    gaps: list[float]  # between its arrivals, as shares of their mean

    def holds(self, seconds: float | None) -> bool:
        return seconds is not None and self.began <= seconds <= self.ended


def spread(times: ArrayLike) -> NDArray:
    """The times in order. Equal ones come from a coarse clock, so they are spread over the step that follows."""
    times = np.sort(np.asarray(times, dtype=float))
    gaps = np.diff(times)
    if gaps.all() or not gaps.any():
        return times
    is_tied = np.append(gaps == 0, False) | np.append(False, gaps == 0)
    return np.sort(times + is_tied * gaps[gaps > 0].min() * np.random.default_rng(0).random(len(times)))


def busy_period(times: NDArray) -> BusyPeriod | None:
    """The five minutes with the most requests, or a sparse file's densest thirty. `times` are in order."""
    if len(times) < _FEWEST_ARRIVALS or times[-1] == times[0]:
        return None
    most = int((times.searchsorted(times + _BUSY_SECONDS, side="right") - np.arange(len(times))).max())
    count = max(most, _FEWEST_ARRIVALS)
    first = int((times[count - 1 :] - times[: len(times) - count + 1]).argmin())
    busiest = times[first : first + count]
    seconds = busiest[-1] - busiest[0]
    if times[-1] - times[0] > _BUSY_SECONDS:  # or one burst in a quiet file would set the rate
        seconds = max(seconds, _BUSY_SECONDS)
    gaps = np.diff(busiest)[:_MOST_GAPS]
    shares = gaps / gaps.mean() if gaps.any() else np.ones(len(gaps))
    return BusyPeriod(began=busiest[0], ended=busiest[-1], rate=(count - 1) / seconds, gaps=shares.round(4).tolist())
