"""How long a context the study needs. A model's default is often more than its KV cache could hold."""

from quantstudy.accuracy import mode_check
from quantstudy.config.scope import Scope
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.schemes.scheme import Scheme

_SCORING_EXTRA = 1  # the server must be left room to generate a token
BUILTIN_CONTEXT = 512  # its longest paragraph is 120 words
_TASK_CONTEXT = 4096
_CPU_CONCURRENCY = 32


def scoring_context(scope: Scope, context: int | None) -> int:
    """How many tokens a model sees at once in accuracy tasks, if its servers take at most `context`."""
    if not scope.tasks:
        return 0
    usual = BUILTIN_CONTEXT if all(task.is_builtin or task.is_requests for task in scope.tasks) else _TASK_CONTEXT
    wanted = scope.study.context_length or usual
    return min(wanted, context - _SCORING_EXTRA) if context else wanted


def server_length(scheme: Scheme, scope: Scope) -> int:
    """The `max_model_len` of the scheme's servers: the longest request of any task, workload or check."""
    requests = [(task.input_tokens or 0) + 2 * (task.max_gen_tokens or 0) for task in scope.tasks if task.is_requests]
    scoring = max([scoring_context(scope, scheme.context), *requests]) + max(_SCORING_EXTRA, scheme.thinking_tokens)
    untimed = min(max(scoring, mode_check.CONTEXT), scheme.context or scoring + mode_check.CONTEXT)
    return scheme.settings.max_model_len or max([untimed, *(workload.total_tokens for workload in scope.workloads)])


def default_max_num_seqs(machine: Machine) -> int:
    """How many requests vLLM runs at once if it is not told. tests/real holds this against vLLM."""
    if not machine.gpus:
        return 128
    gpu = machine.gpus[0]
    is_large = gpu.memory_bytes >= 70 * 2**30 and "a100" not in gpu.name.lower()
    return 1024 if is_large else 256


def caches_prefixes(scope: Scope) -> bool:
    return any(workload.uses_prefix_cache for workload in scope.workloads)


def busiest_load(scope: Scope) -> int:
    """The most requests that any workload has in flight."""
    return max((workload.concurrency for workload in scope.workloads), default=1)


def search_concurrency(scope: Scope, machine: Machine | None) -> int:
    """The most requests with which a search fills a server. On a GPU it is all that vLLM would run."""
    return max(default_max_num_seqs(machine) if machine and machine.gpus else _CPU_CONCURRENCY, busiest_load(scope))


def check_lengths(scope: Scope, shortest: Scheme, context: int | None) -> None:
    """Refuses workloads and tasks that do not fit in the context of the scheme that has the least."""
    limit = f"the model's context holds {context or 0:,}. Shorten it."
    if shortest.settings.max_model_len:
        limit = f"`max_model_len` is {context:,} for `{shortest.name}`. Raise that, or remove it."
    places = {entry.name: scope.study.place("workloads", index) for index, entry in enumerate(scope.study.workloads)}
    needs = {f"{places.get(load.entry, '')}the workload `{load.name}`": load.total_tokens for load in scope.workloads}
    needs[f"{scope.study.place('context_length')}`context_length`"] = scope.study.context_length or 0
    needs["The check of each mode"] = mode_check.CONTEXT if shortest.settings.max_model_len else 0
    for what, tokens in needs.items():
        if context and tokens > context:
            raise BadInputError(f"{what} needs {tokens:,} tokens, and {limit}")
    for task in scope.tasks:
        if not task.is_requests and (task.max_gen_tokens or 0) >= scoring_context(scope, context):
            raise BadInputError(f"The answers of `{task.name}` would fill the whole context. Raise `context_length`.")
