"""The process through which another's output reaches its log, with the secrets taken out."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from quantstudy.redaction import VAULT, Secrets, kept, known_secrets, scrubber

_DRAIN_SECONDS = 1


class FilteredLog:
    """A new log file. Hand its `input` to a process and close it here: the filter ends with the last that writes."""

    def __init__(self, path: Path, secrets: Secrets | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        with path.open("ab") as file:
            self._filter = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.DEVNULL,
                env=os.environ | {VAULT: json.dumps(known_secrets() | (secrets or {}))},
                start_new_session=True,  # so that it outlives a kill, and writes the last words
            )
        assert self._filter.stdin
        self.input = self._filter.stdin

    def drain(self) -> None:
        """Waits for the output of a process that has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._filter.wait(_DRAIN_SECONDS)


if __name__ == "__main__":
    _scrub = scrubber(kept())
    for _line in io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8", errors="replace"):
        with contextlib.suppress(OSError):  # on a full disk it must go on reading, or the writer would hang
            os.write(1, _scrub(_line).encode())
