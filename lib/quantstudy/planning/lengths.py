"""How long a context the study needs. A model's default is often more than its KV cache could hold."""

from quantstudy.accuracy import mode_check
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.models.shape import Shape
from quantstudy.schemes.scheme import Scheme

_SCORING_EXTRA = 1  # the server must be left room to generate a token
BUILTIN_CONTEXT = 512  # its longest paragraph is 120 words
_TASK_CONTEXT = 4096
_CPU_CONCURRENCY = 8
_GPU_SCORING_CONCURRENCY = 128


def scoring_context(study: Study, shape: Shape) -> int:
    """How many tokens a model sees at once in accuracy tasks."""
    if not study.tasks:
        return 0
    usual = BUILTIN_CONTEXT if all(task.is_builtin for task in study.tasks) else _TASK_CONTEXT
    wanted = study.context_length or usual
    return min(wanted, shape.max_context - _SCORING_EXTRA) if shape.max_context else wanted


def needed_length(study: Study, shape: Shape) -> int:
    """The longest request of any task, workload or check, before any thinking."""
    scoring = scoring_context(study, shape) + _SCORING_EXTRA
    checking = min(mode_check.CONTEXT, shape.max_context) if shape.max_context else mode_check.CONTEXT
    timing = [workload.total_tokens for workload in study.swept]
    return max(scoring, checking, *timing)


def server_length(scheme: Scheme, study: Study) -> int:
    """The `max_model_len` of the scheme's servers."""
    shape = scheme.source.shape
    thinking = scoring_context(study, shape) + scheme.thinking_tokens
    length = max(needed_length(study, shape), min(thinking, shape.max_context or thinking))
    return int(scheme.server.engine_args.get("max_model_len") or length)


def default_max_num_seqs(machine: Machine) -> int:
    """How many requests vLLM runs at once if it is not told. tests/real holds this against vLLM."""
    if not machine.gpus:
        return 128
    gpu = machine.gpus[0]
    is_large = gpu.memory_bytes >= 70 * 2**30 and "a100" not in gpu.name.lower()
    return 1024 if is_large else 256


def caches_prefixes(study: Study) -> bool:
    return any(workload.uses_prefix_cache for workload in study.swept)


def busiest_load(study: Study) -> int:
    """The most requests that any workload has in flight."""
    return max((workload.concurrency for workload in study.swept), default=1)


def search_concurrency(study: Study, machine: Machine | None) -> int:
    """The most requests in flight in a search for the highest rate. On a GPU it is all that vLLM would run."""
    return max(default_max_num_seqs(machine) if machine and machine.gpus else _CPU_CONCURRENCY, busiest_load(study))


def scoring_concurrency(study: Study, machine: Machine) -> int:
    """How many answers are generated at once."""
    return _GPU_SCORING_CONCURRENCY if machine.gpus else max(_CPU_CONCURRENCY, busiest_load(study))


def check_lengths(study: Study, shape: Shape) -> None:
    """Refuses workloads and tasks that do not fit in the model's context."""
    limit = shape.max_context
    for workload in study.swept:
        if limit and workload.total_tokens > limit:
            index = [entry.name for entry in study.workloads].index(workload.entry)
            raise BadInputError(
                f"{study.place('workloads', index)}the workload `{workload.name}` needs {workload.total_tokens:,} "
                f"tokens, and the model's context holds {limit:,}. Shorten it."
            )
    if limit and (study.context_length or 0) > limit:
        raise BadInputError(
            f"{study.place('context_length')}the model's context holds only {limit:,} tokens. Lower it."
        )
    for task in study.tasks:
        if (task.max_gen_tokens or 0) >= scoring_context(study, shape):
            raise BadInputError(f"The answers of `{task.name}` would fill the whole context. Raise `context_length`.")


def check_own_length(scheme: Scheme, study: Study) -> None:
    """Refuses a `max_model_len` of the user's own that some request would not fit in."""
    given = scheme.server.engine_args.get("max_model_len")
    needed = needed_length(study, scheme.source.shape)
    if given and 0 < given < needed:
        too_long = [f"the workload `{load.name}`" for load in study.swept if load.total_tokens == needed]
        what = too_long[0] if too_long else "scoring (see `context_length`)"
        raise BadInputError(
            f"{study.place('engine_args')}`max_model_len` is {given:,} for `{scheme.name}`, and {what} needs "
            f"{needed:,} tokens. Raise it, or remove it."
        )
