"""Finding the exceptions in a log that several processes wrote at once."""

import re
from dataclasses import dataclass, field

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(
    r"(?:\((?P<process>[^()]*pid=\d+)\) ?)*"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^\]]+\] ?"
    r"|(?:\[rank\d+\]:)?(?P<torch_level>[IWE])\d{4} [\d:.]+ \d+ \S+\] (?:\[[\d/_]+\] )?"
    r"|\[rank\d+\]: ?)?"
)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(:( .*)?)?")
_MESSAGE_LINES = 4
# What the process that waits says about the one that died.
_ECHOES = re.compile(
    r"Engine core initialization failed|EngineDeadError|WorkerProc initialization failed|BrokenPipeError"
    r"|EOFError|CancelledError|KeyboardInterrupt|Worker failed with error|SystemExit|RuntimeError: cancelled"
)


@dataclass
class _Stream:
    in_frames: bool = False
    is_cause: bool = False
    message: list[str] = field(default_factory=list)
    chain: list[list[str]] = field(default_factory=list)


def strip_prefix(line: str) -> str:
    return _PREFIX.sub("", _COLOUR.sub("", line), count=1)


def real_exceptions(log: str) -> list[str]:
    """In the order raised. Of a chain it gives the root cause, but not an exception that was merely being handled."""
    streams: dict[str | None, _Stream] = {}
    chains: list[list[list[str]]] = []
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix
        stream, text = streams.setdefault(prefix["process"], _Stream()), line[prefix.end() :]
        if (prefix["level"] or prefix["torch_level"] or "E")[0] in "DIW":  # logged, and survived
            stream.message = []
        elif text.startswith("Traceback (most recent call last)"):
            stream.in_frames, stream.message = True, []
            if not stream.is_cause:
                stream.chain = []
                chains.append(stream.chain)
            stream.is_cause = False
        elif text.startswith(("The above exception was the direct cause", "During handling of the above")):
            stream.is_cause, stream.message = True, []
            if text.startswith("During") and stream.chain:
                stream.chain.insert(0, [])  # keeps the chain's place in line for the exception that follows
        elif stream.in_frames and _EXCEPTION.fullmatch(text):
            stream.in_frames, stream.message = False, [text]
            _add(stream.chain, stream.message)
        elif (
            stream.message and text.strip() and len(stream.message) < _MESSAGE_LINES and not text.startswith("Process ")
        ):
            stream.message.append(text.strip())
        else:
            stream.message = []
    messages = [" ".join(message)[:800] for chain in chains for message in chain if message]
    return [message for message in messages if not _ECHOES.search(message[:120])]


def _add(chain: list[list[str]], message: list[str]) -> None:
    if chain and not chain[0]:
        chain[0] = message
    else:
        chain.append(message)
