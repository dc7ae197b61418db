"""A clock that stands still while this process does, as in a suspended job, a paused container or a sleeping laptop."""

import threading
import time

_TICK_SECONDS = 0.1
_LEAST_PAUSE = 0.7  # seconds; a busy machine delays a thread by less


class _Heartbeat:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last = 0.0
        self._lost = 0.0

    def lost(self) -> float:
        with self._lock:
            now = _now()
            if not self._thread:
                self._thread = threading.Thread(target=self._beat, daemon=True)
                self._thread.start()
            elif now - self._last > _LEAST_PAUSE:
                self._lost += now - self._last
            self._last = now
            return self._lost

    def _beat(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.lost()


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # which counts a machine's sleep too


seconds_lost = _Heartbeat().lost


def awake_seconds() -> float:
    """Like `time.monotonic`, without the pauses."""
    return _now() - seconds_lost()
