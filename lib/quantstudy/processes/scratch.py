"""Temporary folders that go when their owner does, however it dies."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from quantstudy.errors import BadInputError
from quantstudy.processes import watchdog

# A Unix socket's path holds 107 bytes, of which the folder's own name takes 20 and Ray adds up to 68.
_LONGEST_PARENT = 19


class Scratch:
    """A private folder with a watchdog. `for_sockets` keeps its path short, even where TMPDIR is long."""

    def __init__(self, for_sockets: bool = True) -> None:
        parent = tempfile.gettempdir()
        if for_sockets and len(os.fsencode(parent)) > _LONGEST_PARENT:
            parent = "/tmp"
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="quantstudy.", dir=parent))
        except PermissionError:
            raise BadInputError(
                f"Cannot write in {parent}. Set TMPDIR to a folder whose path has at most {_LONGEST_PARENT} characters."
            ) from None
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        os.waitid(os.P_PID, self._watchdog.pid, os.WEXITED | os.WNOWAIT)  # until it has detached

    def watch(self, session: int) -> None:
        """Has the watchdog also kill a Unix session, if this process dies."""
        assert self._watchdog.stdin
        self._watchdog.stdin.write(b"%d " % session)

    @property
    def is_open(self) -> bool:
        return self._watchdog.returncode is None

    def close(self) -> None:
        if self.is_open:
            self._watchdog.communicate(watchdog.DISMISSAL)
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
