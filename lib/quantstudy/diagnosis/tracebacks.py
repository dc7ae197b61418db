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
_SURVIVED_LEVELS = {"DEBUG", "INFO", "WARNING", "I", "W"}  # an exception logged at these did not end the process
# What the process that waits says about the one that died.
_ECHOES = re.compile(
    r"Engine core initialization failed|EngineDeadError|WorkerProc initialization failed|BrokenPipeError"
    r"|EOFError|CancelledError|KeyboardInterrupt|Worker failed with error|SystemExit|RuntimeError: cancelled"
)


@dataclass
class _Stream:
    """Where the parser stands in the lines of one process."""

    in_frames: bool = False
    is_cause: bool = False
    message: list[str] = field(default_factory=list)
    chain: list[list[str]] = field(default_factory=list)


def strip_prefix(line: str) -> str:
    """A log line without its colours, process name, level and time."""
    return _PREFIX.sub("", _COLOUR.sub("", line), count=1)


def real_exceptions(log: str) -> list[str]:
    """The messages of a log's exceptions in the order raised, without those that only echo another process's.

    Of a chain the root cause comes first, but not an exception that was merely being handled, or that has no message.
    """
    streams: dict[str | None, _Stream] = {}
    chains: list[list[list[str]]] = []
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix
        stream = streams.setdefault(prefix["process"], _Stream())
        text = line[prefix.end() :]
        level = prefix["level"] or prefix["torch_level"]
        if level in _SURVIVED_LEVELS:
            stream.message = []
        elif text.startswith("Traceback (most recent call last)"):
            stream.in_frames = True
            stream.message = []
            if not stream.is_cause:
                stream.chain = []
                chains.append(stream.chain)
            stream.is_cause = False
        elif text.startswith(("The above exception was the direct cause", "During handling of the above")):
            stream.is_cause = True
            stream.message = []
            if text.startswith("During") and stream.chain:
                stream.chain.insert(0, [])  # keeps the chain's place in line for the exception that follows
        elif stream.in_frames and _EXCEPTION.fullmatch(text):
            stream.in_frames = False
            stream.message = [text]
            _add_to_chain(stream.chain, stream.message)
        elif _continues_message(stream.message, text):
            stream.message.append(text.strip())
        else:
            stream.message = []
    messages = [" ".join(message)[:800] for chain in chains for message in chain if message]
    messages.sort(key=lambda message: ":" not in message)
    return [message for message in messages if not _ECHOES.search(message[:120])]


def _continues_message(message: list[str], text: str) -> bool:
    has_room = 0 < len(message) < _MESSAGE_LINES
    return has_room and bool(text.strip()) and not text.startswith("Process ")


def _add_to_chain(chain: list[list[str]], message: list[str]) -> None:
    if chain and not chain[0]:
        chain[0] = message
    else:
        chain.append(message)
