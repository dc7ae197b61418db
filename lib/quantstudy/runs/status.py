"""The file through which a stage's notebook tells the study what it is doing."""

import contextlib
import json
from pathlib import Path

from quantstudy.runs.folder import Run


def announce(run: Run, step: str, share_done: float | None, text: str) -> None:
    with contextlib.suppress(OSError):  # on a full disk, the next result to be stored says so
        status_file(run).write_text(json.dumps([step, share_done, text]))


def status_file(run: Run) -> Path:
    return run.folder / "logs" / "progress.json"


def announce_failure(run: Run, text: str) -> None:
    with contextlib.suppress(OSError), failures_file(run).open("a") as file:
        print(text, file=file)


def failures_file(run: Run) -> Path:
    return run.folder / "logs" / "failures.txt"
