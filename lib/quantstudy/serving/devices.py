"""One study at a time on a GPU or a core: two would spoil each other's timings."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from quantstudy.hardware import SHARED_MEMORY, Machine, gpu_uuids, is_in_use

# A process can hold a device more than once, as with a cell that runs twice, or two servers of one notebook.
_held: dict[str, FileLock] = {}
_users: Counter[str] = Counter()


def _folder() -> Path:
    folder = Path(os.environ.get("QUANTSTUDY_LOCKS") or SHARED_MEMORY / "quantstudy-devices")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # other users' studies take the same locks
    return folder


@contextlib.contextmanager
def reserved(machine: Machine, count: int, run: Path, may_share: bool = False) -> Iterator[tuple[int, ...]]:
    """Locks that many of the machine's GPUs, and gives their numbers. With none, it locks all its cores.

    Unless `may_share`, a GPU that another program uses is left alone.
    """
    gpus = dict(zip(gpu_uuids(machine.gpus), machine.gpus, strict=True)) if machine.gpus else {}
    names = list(gpus) or [f"core-{core}" for core in sorted(os.sched_getaffinity(0))]

    def is_usable(name: str) -> bool:
        return not gpus or may_share or name in _held or not is_in_use(gpus[name])

    with _locked(names, count if gpus else len(names), run, is_usable) as taken:
        yield tuple(gpus[name].index for name in taken if gpus)


def free_gpus(machine: Machine) -> int:
    """Counts the GPUs that neither another study nor another program is using."""
    names = gpu_uuids(machine.gpus)
    return sum(not (is_in_use(gpu) or _is_locked(name)) for name, gpu in zip(names, machine.gpus, strict=True))


@contextlib.contextmanager
def on_own_cores(share: float, run: Path, preferred: set[int]) -> Iterator[None]:
    """Locks that share of the cores, the preferred first, and keeps this thread and its child processes on them."""
    allowed = os.sched_getaffinity(0)
    physical = defaultdict(list)
    for core in sorted(allowed, key=lambda core: (core not in preferred, core)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        physical[siblings.read_text() if siblings.exists() else core].append(core)
    cores = {f"core-{threads[0]}": threads for threads in physical.values()}
    with _locked(list(cores), min(len(cores), max(1, int(share * len(cores)))), run) as taken:
        os.sched_setaffinity(0, [core for name in taken for core in cores[name]])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def _locked(
    names: list[str], count: int, run: Path, is_usable: Callable[[str], bool] = lambda name: True
) -> Iterator[list[str]]:
    """Locks that many of the named devices. If it has to wait, it says for whom."""
    if not (taken := _take(list(filter(is_usable, names)), count, run)):
        if busy := next((name for name in names if name not in _held and _is_locked(name)), None):
            print(f"Waiting for {_holder(busy)}, which is using {busy}. A notebook's `stop()` frees it.", flush=True)
        else:
            print("Waiting for a GPU that no other program is using. To share one, name it in `devices`.", flush=True)
    while not taken:
        time.sleep(1)
        taken = _take(list(filter(is_usable, names)), count, run)
    try:
        yield taken
    finally:
        _give_back(taken)


def _take(names: list[str], count: int, run: Path) -> list[str]:
    """Locks that many devices or none, so that two studies never wait for each other. It prefers unused ones."""
    taken = []
    for name in sorted(names, key=_users.__getitem__):
        with contextlib.suppress(Timeout):
            if name not in _held:
                lock = FileLock(_folder() / f"{name}.lock", mode=0o666, thread_local=False)
                lock.acquire(timeout=0)
                _held[name] = lock
                _sign(name, run)
            _users[name] += 1
            taken.append(name)
        if len(taken) == count:
            return taken
    _give_back(taken)
    return []


def _give_back(names: list[str]) -> None:
    _users.subtract(names)
    for name in names:
        if not _users[name]:
            _held.pop(name).release(force=True)


def _sign(name: str, run: Path) -> None:
    note = _folder() / f"{name}.holder"
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        with note.open("x") as file:
            file.write(f"the study {run} (process {os.getpid()})")


def _holder(name: str) -> str:
    with contextlib.suppress(OSError):
        return (_folder() / f"{name}.holder").read_text()[:300]
    return "another study"


def _is_locked(name: str) -> bool:
    with contextlib.suppress(Timeout), FileLock(_folder() / f"{name}.lock", mode=0o666, timeout=0):
        return False
    return True


def devices_in_use() -> str | None:
    """Names a study that holds a device, or returns None if all are free."""
    return next((_holder(path.stem) for path in _folder().glob("*.lock") if _is_locked(path.stem)), None)
