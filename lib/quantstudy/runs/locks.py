"""One study at a time on a GPU or a core: two would spoil each other's timings."""

import contextlib
import os
from pathlib import Path

from filelock import FileLock, Timeout

from quantstudy.hardware import SHARED_MEMORY, Machine, gpu_uuids

# Kept here so that running a notebook's cells again does not lock out their own kernel.
_held: dict[str, FileLock] = {}
_wanted: dict[Path, set[str]] = {}  # by run: one process can have several, as with nested `serve` blocks


def _folder() -> Path:
    folder = Path(os.environ.get("QUANTSTUDY_LOCKS") or SHARED_MEMORY / "quantstudy-devices")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # other users' studies take the same locks
    return folder


def reserve_devices(machine: Machine, run: Path) -> None:
    """Locks the machine's GPUs or, with none, its cores. It waits for any study that has them, and says which."""
    names = gpu_uuids(machine.gpus) if machine.gpus else [f"core-{core}" for core in os.sched_getaffinity(0)]
    _wanted[run] = set(names)
    for name in sorted(set(names) - set(_held)):  # in one order, so that two studies cannot wait for each other
        lock = FileLock(_folder() / f"{name}.lock", mode=0o666, thread_local=False)
        note = _folder() / f"{name}.holder"
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for {_holder(note)}, which is using {name}.", flush=True)
            lock.acquire(poll_interval=1)
        _held[name] = lock
        with contextlib.suppress(OSError):
            note.unlink(missing_ok=True)
            with note.open("x") as file:
                file.write(f"the study {run} (process {os.getpid()})")


def release_devices(run: Path) -> None:
    """Unlocks the run's devices, but for those that another run of this process still has."""
    _wanted.pop(run, None)
    for name in set(_held).difference(*_wanted.values()):
        _held.pop(name).release(force=True)


def _holder(note: Path) -> str:
    with contextlib.suppress(OSError):
        return note.read_text()[:300]
    return "another study"


def devices_in_use() -> str | None:
    """Names a study that holds a device, or returns None if all are free."""
    for path in _folder().glob("*.lock"):
        try:
            with FileLock(path, mode=0o666, timeout=0):
                continue
        except Timeout:
            return _holder(path.with_suffix(".holder"))
    return None
