"""The inspector is the process in which vLLM and the other libraries answer questions. This module asks them.

It imports none of the libraries, and starts the process only for a question whose answer is not in the cache.
"""

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy import redaction
from quantstudy.cache import work_folder
from quantstudy.errors import BadInputError
from quantstudy.files import digest, fingerprint, read_or_set_aside, write_atomically
from quantstudy.hardware import Gpu, vllm_build
from quantstudy.paths import COMMAND
from quantstudy.processes.child import ChildFailedError, Remote, child_environment
from quantstudy.versions import provenance

# For questions whose answer is the same on any GPU: this one refuses no model.
CAPABLE_GPU = Gpu(index=0, name="assumed GPU", capability=(9, 0), memory_bytes=80 * 10**9)
_PATIENCE_SECONDS = 300
_LONGEST_REFUSAL = 400
_ANSWERING_PACKAGES = ("inspector", "vllm_plugin", "models", "schemes")

# vLLM settles on a platform once, so there is one process that pretends to have GPUs (True) and one for the CPU.
_processes: dict[bool, Remote] = {}
_users: list[object] = []
_filtered_secrets: redaction.Secrets = {}
_lock = threading.Lock()


class Answer(NamedTuple):
    """An answer is one of three: what a library found, why it says no, or the error that kept it from judging."""

    facts: Any = None
    refusal: str | None = None
    error: str | None = None

    @property
    def reason(self) -> str:
        """Says in a sentence why there are no facts."""
        text = re.sub(r"(?<=capability: )(\d+)(\d)", r"\1.\2", self.refusal or self.error or "")
        return f"{text[:_LONGEST_REFUSAL].rstrip('. ')}."


@contextlib.contextmanager
def inspecting() -> Iterator[None]:
    """Stops the inspector when the outermost such block ends. Until then it stays up, as its imports are slow."""
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _stop()


def require_vllm() -> None:
    if not vllm_build():
        raise BadInputError("vLLM is not installed here. Run `quantstudy setup`, or start through a checkout's ./run.")


@inspecting()
def ask(
    question: str,
    arguments: dict[str, Any],
    gpus: list[Gpu],
    env: dict[str, str] | None = None,
    depends_on: object = None,
    aliases: dict[str, str] | None = None,
) -> Answer:
    """Calls the function of that name in `inspector.questions`, as if on these GPUs or else on the CPU.

    `depends_on` changes when the files that the function reads do. `aliases` has what stands for a text in the cache,
    such as a digest of a folder's content for its path, so that all copies of a model share their answers.
    """
    request = {"question": question, "arguments": arguments, "env": env or {}}
    aliases = aliases or {}
    file = _cache_file(
        [_replaced(redaction.fingerprinted(request), aliases), [gpu.model_dump() for gpu in gpus], depends_on]
    )
    if stored := read_or_set_aside(file, json.loads):
        return Answer(**_replaced(stored, {alias: text for text, alias in aliases.items()}))
    answer = send(**redaction.revealed(request), gpus=gpus)
    if not answer.pop("may_pass", False):
        write_atomically(file, json.dumps(_replaced(answer, aliases)))
    return Answer(**answer)


def parse_flags(words: list[str], on_gpu: bool, from_study: bool = False) -> dict[str, Any]:
    """The flags that vLLM's parser finds in the words after `vllm serve`, with the model as `model`.

    `from_study` says that the words were made of a study's keys, which do not tell `-tp` from `--tp`.
    A `${NAME}` stays as it is, and flags that hold a secret are not cached. The inspector stays up for the planning
    that follows.
    """
    arguments = {"words": words, "from_study": from_study}
    config_files = [Path(word) for word in words if word.endswith((".yaml", ".yml"))]
    file = _cache_file([arguments, [fingerprint(path) for path in config_files if path.is_file()]])
    if stored := read_or_set_aside(file, json.loads):
        return stored["facts"]
    answer = send("flags", arguments, {}, [CAPABLE_GPU] if on_gpu else [])
    if "facts" not in answer:
        raise usage_error("these flags", answer.get("refusal") or answer["error"])
    secrets: redaction.Secrets = {}
    redaction.conceal({"engine_args": answer["facts"]}, secrets)
    if not secrets:
        write_atomically(file, json.dumps(answer))
    return answer["facts"]


def usage_error(what: str, reason: str) -> BadInputError:
    advice = f"Check them against `{COMMAND} exec vllm serve --help=all`."
    return BadInputError(f"vLLM refuses {what}: {reason[:_LONGEST_REFUSAL].rstrip('. ')}. {advice}")


def _replaced(value: Any, replacements: dict[str, str]) -> Any:
    text = json.dumps(value)
    for old, new in replacements.items():
        text = text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    return json.loads(text)


def _cache_file(key: object) -> Path:
    require_vllm()
    return work_folder("plans") / f"{digest([key, _vllm_variables(), _software()])}.json"


def _vllm_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("VLLM_") and "KEY" not in name}


@functools.cache
def _software() -> str:
    """A digest of all the code that an answer depends on."""
    sources = [fingerprint(Path(__file__).parents[1] / package) for package in _ANSWERING_PACKAGES]
    return digest([sources, provenance()["packages"]])


def send(question: str, arguments: dict[str, Any], env: dict[str, str], gpus: list[Gpu]) -> dict[str, Any]:
    """Puts a question to the inspector, past the cache, and leaves it running."""
    on_gpu = bool(gpus)
    log = work_folder("logs") / "inspector.log"
    env = _vllm_variables() | env  # which may have been set since the inspector started
    with _lock:
        if redaction.known_secrets() != _filtered_secrets:  # a log's filter knows only those from its start
            _stop()
            _filtered_secrets.clear()
            _filtered_secrets.update(redaction.known_secrets())
        if on_gpu not in _processes:
            quiet = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
            environment = {"VLLM_CACHE_ROOT": str(work_folder("vllm"))} | child_environment() | quiet
            _processes[on_gpu] = Remote("quantstudy.inspector.questions", log, environment)
        try:
            return _processes[on_gpu].call(
                "answer", question, arguments, env, gpus, Path.cwd(), timeout=_PATIENCE_SECONDS
            )
        except (ChildFailedError, TimeoutError):
            _stop()
            raise BadInputError(
                f"The process in which vLLM checks a study died or hung, and its log is {log}. It needs 2 GB of free "
                f"memory. If `{COMMAND} exec vllm --version` fails too, run `{COMMAND} setup`."
            ) from None
        except KeyboardInterrupt:
            _stop()  # or the next question would get this one's answer
            raise


def _stop() -> None:
    while _processes:
        _processes.popitem()[1].stop()
