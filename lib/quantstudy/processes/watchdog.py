"""Kills sessions and removes a folder once its standard input ends, which it does however the other end dies.

A kernel that is killed runs no `finally`, so this has to be a process of its own. It imports next to nothing.
"""

import contextlib
import os
import signal
import sys
import time

DISMISSAL = b"done"


def _living_members(leader: int) -> list[int]:
    members = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat") as stat:  # noqa: PTH123
            state, _, group, session = stat.read().rpartition(")")[2].split()[:4]
            if leader in (int(group), int(session)) and state != "Z":
                members.append(int(name))
    return members


def kill_led_by(leader: int) -> None:
    """Kills every process of the Unix session or process group that has this leader, and waits until they are gone."""
    deadline = time.monotonic() + 30  # a process that is freeing a GPU can take a while to go
    while time.monotonic() < deadline:
        members = _living_members(leader)
        if not members:
            return
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


if __name__ == "__main__":
    # It leaves its parent, since Ray kills a dying worker's children, and would take this with them.
    if os.fork() == 0:
        words = sys.stdin.buffer.read().split()
        if DISMISSAL not in words:
            for word in words:
                kill_led_by(int(word))
            os.execvp("rm", ["rm", "-rf", "--", sys.argv[1]])
