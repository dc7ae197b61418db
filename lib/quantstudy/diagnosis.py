"""From a process's log to the one real exception in it, what that means and what to do.

docs/troubleshooting.md lists the same causes.
"""

import re
import signal
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from quantstudy.paths import COMMAND
from quantstudy.redaction import scrub
from quantstudy.runs.records import Failure, VariantKey

_LOG_TAIL_BYTES = 4_000_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(
    r"(?:\((?P<process>[^()]*pid=\d+)\) ?)*"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^\]]+\] ?"
    r"|(?:\[rank\d+\]:)?(?P<torch_level>[IWE])\d{4} [\d:.]+ \d+ \S+\] (?:\[[\d/_]+\] )?"
    r"|\[rank\d+\]: ?)?"
)
_TRACEBACK = "Traceback (most recent call last)"
_HANDLED = "During handling of the above exception"
# The first line after a traceback's frames that names an exception, and up to three more of its message.
_EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(?::(?: .*)?)?$(?:\n(?!Process ).*\S.*){0,3}", re.MULTILINE)
_SURVIVED_LEVELS = {"DEBUG", "INFO", "WARNING", "I", "W"}  # an exception logged at these did not end the process
# What the process that waits says about the one that died.
_ECHOES = re.compile(
    r"Engine core initialization failed|EngineDeadError|WorkerProc initialization failed|BrokenPipeError"
    r"|EOFError|CancelledError|KeyboardInterrupt|Worker failed with error|SystemExit|RuntimeError: cancelled"
)


class Cause(NamedTuple):
    """A known kind of failure: a regular expression for its error, and what to tell the user."""

    pattern: str
    meaning: str
    remedy: str


_DISK_FULL = r"No space left on device|Disk quota exceeded"
KILLED = Cause(
    r"SIGKILL|SIGTERM|died unexpectedly|EngineDeadError|Engine core initialization failed",
    "The process was killed, most often by the system for lack of memory.",
    "Check `dmesg` for the out-of-memory killer; if it was that, set `memory_gb` lower or free some memory.",
)
NOT_A_NUMBER = Cause(
    r"Out of range float values are not JSON compliant",
    "The model computes NaN.",
    "Look for NaN or infinite weights, as after a training run that diverged. In float16, try `dtype: bfloat16`.",
)

# The first that matches wins, so a specific cause stands before a general one.
CAUSES = [
    Cause(
        _DISK_FULL,
        "The disk is full, or your quota on it is.",
        "Free some space, or point QUANTSTUDY_CACHE or TMPDIR at a larger disk.",
    ),
    Cause(
        r"The server stalled",
        "The server stopped making progress, so it was ended.",
        "Its log ends with each process's stack. Check for a stopped process, a hung GPU (`dmesg`) or a dead disk.",
    ),
    Cause(
        r"Python\.h: No such file|Failed to find C compiler|libcuda\.so cannot found|cuda_utils\.c",
        "Python's headers are missing, or gcc or libcuda is, so Triton or torch.compile cannot build a module.",
        "Install gcc and python3-dev, or use the pinned environment. Put libcuda.so.1's folder on LD_LIBRARY_PATH.",
    ),
    Cause(
        r"RPC call to \w+ timed out",
        "A worker hung, or one step took longer than VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, which is 300 unless set.",
        "The log does not show why. Check `dmesg` and nvidia-smi; if steps are just slow, raise that in `env`.",
    ),
    Cause(
        r"NVRTCCompiler|libnvrtc",
        "Humming, one of vLLM's libraries of kernels, cannot build one with NVRTC.",
        "Put the folder of libnvrtc-builtins.so on LD_LIBRARY_PATH, or `VLLM_DISABLED_KERNELS: HummingLinearKernel` in "
        "`env`.",
    ),
    Cause(
        r"files of .* lack \d+ weights|no module or parameter named|not initialized from checkpoint|tensor_data_names"
        r"|has no attribute 'qdata'|metadata mismatch",
        "The weights in the files are not those that the config describes.",
        "Download or copy the checkpoint again, and plan the study, which says how they differ.",
    ),
    Cause(
        r"InvalidCxxCompiler|No working C\+\+ compiler|CppCompileError",
        "torch.compile found no C++ compiler that builds its code.",
        "Install g++, or unset CXX to use the pinned environment's. The eager mode needs none.",
    ),
    Cause(
        r"CUDA out of memory|OutOfMemoryError|Free memory on device",
        "The GPU ran out of memory.",
        "End any other process on it. While calibrating, lower `calibration`'s `length`. While serving, lower "
        "`gpu_memory_utilization` or the concurrency, raise `tensor_parallel`, or use `load: checkpoint`.",
    ),
    Cause(
        r"larger than the available KV cache|No available memory for the cache|KV cache is needed|Mamba cache blocks",
        "The KV cache is too small for one request of the full context, or for the recurrent state of every sequence.",
        "Shorten the workloads or `context_length`, or lower `max_num_seqs`. Or raise `kv_cache_memory_bytes` in "
        "`engine_args` on a CPU, `gpu_memory_utilization` or `tensor_parallel` on a GPU.",
    ),
    Cause(
        r"Available memory on node|can't allocate memory|Cannot allocate memory|MemoryError|bad_alloc",
        "The machine ran out of memory.",
        "Close other programs, or set `memory_gb` lower so that fewer servers run at once.",
    ),
    Cause(
        r"SafetensorError|deserializing header|PytorchStreamReader failed|UnpicklingError",
        "A weights file is truncated or damaged.",
        "Delete it and download or copy it again.",
    ),
    NOT_A_NUMBER,
    Cause(
        r"aot_compile is not supported by the current configuration",
        "Dynamo is switched off, as by TORCHDYNAMO_DISABLE, so vLLM cannot compile.",
        "Unset the variable, or give this entry `modes: [eager]`.",
    ),
    Cause(
        r"nvcc: not found|Could not find nvcc|NVCC (version|compiler)|gcc versions later|cannot find -lcuda",
        "A kernel has to be built, and no CUDA toolkit here can do it.",
        f"Install CUDA 12.9 or newer with its stubs, or run `{COMMAND} exec vllm download-kernels`.",
    ),
    Cause(
        r"torch\._dynamo\.exc|torch\._inductor\.exc|BackendCompilerFailed|ConstraintViolationError",
        "torch.compile (Dynamo or Inductor) cannot compile this model.",
        "Serve it without compiling, or choose a scheme whose layers compile.",
    ),
    Cause(
        r"fp8_e5m2 kv-cache is not supported",
        "An FP8 checkpoint cannot have its KV cache in fp8_e5m2.",
        "Set `kv_cache_dtype: fp8_e4m3`.",
    ),
    Cause(
        r"Failed to find a kernel|No .{0,40}MoE backend|not supported for the current GPU|no kernel image"
        r"|currently not supported in|Could not run '.*' with arguments from the|needs to be greater than 16"
        r"|'_OpNamespace' '_\w+' object has no attribute|quantization method .* is deprecated|Unknown quantization"
        r"|Minimum capability|desc_act=True|[Aa]ctivation ordering|actorder",
        "vLLM has no kernel for this scheme or format on this device.",
        "Choose another scheme, checkpoint or group size; docs/schemes.md says what runs where.",
    ),
    Cause(
        r"not aligned with the quantized weight shape|not divisible by|must be divisible by",
        "A layer's width does not divide by the group size or the number of devices.",
        "Use a smaller group size, or `pipeline_parallel` in place of `tensor_parallel`.",
    ),
    Cause(
        r"greater than the derived max_model_len",
        "The study needs a longer context than the model has.",
        "Shorten the workloads or `context_length`.",
    ),
    Cause(
        r"trust_remote_code",
        "The model needs to run code from its repository.",
        "Read that code, then set `trust_remote_code: true`.",
    ),
    Cause(
        r"architectures? .* (are|is) not supported|does not recognize this architecture|Unrecognized configuration",
        "This version of vLLM or transformers does not know the model's architecture.",
        "Choose another model or a quantized `checkpoint`, or use a newer vLLM (docs/setup.md).",
    ),
    Cause(
        r"ModuleNotFoundError|ImportError|PackageNotFoundError",
        "A library is missing or does not suit the others.",
        "Install the one named, or use the pinned environment (docs/setup.md).",
    ),
    Cause(
        r"vllm( serve)?: error:|main\.py( serve)?: error:|does not match the quantization method",
        "vLLM refused its command line.",
        f"Check `engine_args` against `{COMMAND} exec vllm serve --help=all`.",
    ),
    Cause(
        r"driver on your system is too old|CUDA driver version is insufficient|PTX was compiled with an unsupported",
        "The NVIDIA driver is older than this build of vLLM needs.",
        "Update the driver, or use a vLLM built for it (docs/setup.md).",
    ),
    Cause(
        r"NCCL error|DistBackendError|Insufficient space in /dev/shm",
        "A server's workers cannot talk to each other.",
        "Start a container with `--ipc=host` or `--shm-size=8g`. For details, put NCCL_DEBUG: INFO in `env`.",
    ),
    Cause(
        r"SIGILL|Illegal instruction",
        "This build of vLLM uses an instruction that the processor lacks.",
        "Use a build for this processor (docs/setup.md). With AMX, keep quantstudy's plugin on.",
    ),
    Cause(
        r"SIGSEGV|SIGABRT|SIGBUS|Segfault encountered|Fatal Python error",
        "Native code crashed.",
        "Read the end of the log; another dtype, group size or mode may avoid that kernel.",
    ),
    KILLED,
]
_UNKNOWN = Cause("", "The cause is not one that quantstudy knows.", "Read the log around this error.")
_LAST_WORDS = re.compile(r"^.*(?:: error: |Fatal Python error|Segfault encountered|died unexpectedly).*$", re.MULTILINE)
_ECHO = re.compile(r"\S*(?:EngineDeadError|RuntimeError: Engine core initialization failed).*")
_COMPILERS_WORDS = re.compile(r"fatal error: Python\.h.*")
_STALL = re.compile(r"^The server stalled: .*$", re.MULTILINE)
_TOP_FRAME = re.compile(r'Stack \(most recent call first\):\s+File "(.*)", line (\d+) in (\S+)')


def read_log(log: Path) -> str:
    """The end of a log, or nothing if it cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def find_cause(error: str) -> Cause | None:
    return next((cause for cause in CAUSES if re.search(cause.pattern, error)), None)


def diagnose(stage: Any, log: Path, symptom: str = "", exit_status: int | None = None) -> Failure:
    """Finds the error behind a failure in its log, and explains it.

    `symptom` is what the caller saw. It is the last resort, as the cause usually lies in another process.
    """
    text = read_log(log)
    failures_to_write = [line for line in text.splitlines() if re.search(_DISK_FULL, line) and "WARNING" not in line]
    best_first = [
        *(f"{stall}{_where_it_stood(text)}" for stall in _STALL.findall(text)),
        *(strip_prefix(line)[-300:] for line in failures_to_write),  # whatever error that then became
        *_COMPILERS_WORDS.findall(text),  # which the exception that follows leaves out
        *real_exceptions(text),
        *map(strip_prefix, _LAST_WORDS.findall(text)),
        *_ECHO.findall(text),
        *_describe_exit(exit_status),
        symptom,
    ]
    error = best_first[0]
    cause = find_cause(error) or _UNKNOWN
    return Failure(stage=stage, error=scrub(error), meaning=cause.meaning, remedy=cause.remedy, log=str(log))


def diagnose_hang(log: Path, log_before_stacks: str, seconds: float) -> Failure:
    """Explains a start that timed out, by its last line and the stacks that its processes then logged."""
    lines = [strip_prefix(line).strip() for line in log_before_stacks.splitlines()]
    last_line = next((line for line in reversed(lines) if line), "")
    where = f'Its last words were "{last_line[:200]}"{_where_it_stood(read_log(log))}'
    return Failure(
        stage="starting",
        error=f"no answer after {seconds:.0f} s. {where}.",
        meaning="The start timed out.",
        remedy="If it was still loading or compiling, raise `start_timeout`. The log ends with each process's stack.",
        log=str(log),
    )


def _where_it_stood(log: str) -> str:
    places = [f"{name} ({Path(file).name}:{line})" for file, line, name in _TOP_FRAME.findall(log)]
    return f"; it stood in {', '.join(places)}" if places else ""


def _describe_exit(status: int | None) -> list[str]:
    if not status:
        return []
    if status < 0:
        return [f"the process was ended by {signal.Signals(-status).name}"]
    return [f"exit status {status}"]


def describe_failure(key: VariantKey | str, failure: Failure) -> str:
    return (
        f"{key} failed while {failure.stage}. {failure.meaning}\n"
        f"    Error:  {failure.error}\n    Remedy: {failure.remedy}\n    Log:    {failure.log}"
    )


def strip_prefix(line: str) -> str:
    """A log line without its colours, process name, level and time."""
    return _PREFIX.sub("", _COLOUR.sub("", line), count=1)


def real_exceptions(log: str) -> list[str]:
    """The messages of a log's exceptions in the order raised, without those that only echo another process's.

    Of a chain the root cause comes first. An exception that was merely being handled, or has no message, comes last.
    """
    tracebacks: list[list[str]] = []  # each with the lines that its process wrote after it
    latest: dict[str | None, list[str]] = defaultdict(list)  # by process, as their lines are interleaved
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix
        has_survived = (prefix["level"] or prefix["torch_level"]) in _SURVIVED_LEVELS
        text = "" if has_survived else line[prefix.end() :]
        if text.startswith(_TRACEBACK):
            tracebacks.append([])
            latest[prefix["process"]] = tracebacks[-1]
        latest[prefix["process"]].append(text)
    raised: list[str] = []
    handled: list[str] = []
    for text in map("\n".join, tracebacks):
        if found := _EXCEPTION.search(text):
            message = " ".join(found[0].split())[:800]
            (handled if _HANDLED in text or ":" not in message else raised).append(message)
    return [message for message in raised + handled if not _ECHOES.search(message[:120])]
