"""Which of a study's tasks can resolve its accuracy budget, said before anything runs."""

from quantstudy.accuracy.own_data import PERPLEXITY_KINDS, read_task
from quantstudy.accuracy.replies import request_set
from quantstudy.analysis.budget import items_to_show
from quantstudy.analysis.looks import GrowingTask
from quantstudy.config.tasks import BUILTIN_TASKS, Budget, Task
from quantstudy.data.task_sizes import TaskSize, known_size
from quantstudy.runs.plan import Plan
from quantstudy.units import format_count

_USUAL_ACCURACY = 0.5


def task_outlooks(plan: Plan) -> dict[str, str]:
    """A sentence for each task. There are none without a budget."""
    budget = plan.study.accuracy_budget
    if not budget:
        return {}
    outlooks = {}
    for task in plan.tasks:
        limit = plan.limit_of(task)
        if task.is_requests:
            outlooks[task.name] = _request_outlook(task, plan)
            continue
        for name, size in _sizes(task).items():
            outlooks[name] = _outlook(name, size, limit, budget)
    return outlooks


def _request_outlook(task: Task, plan: Plan) -> str:
    requests = request_set(task, plan)
    slices = ", ".join(f"{name} ({size:,})" for name, size in requests.sizes.items()) or "none"
    fewest = f", and nothing passes on fewer than {requests.covering:,}" if requests.covering else ""
    return (
        f"up to {format_count(len(requests.items), 'request')}{fewest}; the reference answers each with up to "
        f"{task.max_gen_tokens:,} tokens, on which every scheme's KL is measured. Slices: {slices}"
    )


def _sizes(task: Task) -> dict[str, TaskSize | None]:
    if task.file:
        contents = read_task(task)
        return {task.name: TaskSize(len(contents.items), contents.kind in PERPLEXITY_KINDS)}
    names = BUILTIN_TASKS.get(task.name, [task.name])
    return {name: known_size(name) for name in names}


def _outlook(name: str, size: TaskSize | None, limit: int | str | None, budget: Budget) -> str:
    if not budget.recovery:
        return "can resolve the budget for KL, unless its answers are generated"
    if not size:
        needed = items_to_show(budget.recovery, _USUAL_ACCURACY)
        return (
            "its size is not known until it is loaded; perplexity can resolve the budget, and right-or-wrong "
            f"questions need {needed:,.0f} or more if half are answered rightly"
        )
    items = min(size.items, limit) if isinstance(limit, int) else size.items
    count = f"up to {items:,} items" if limit == "auto" else f"{items:,} items"
    if size.is_perplexity:
        return f"{count} of perplexity, which can resolve the budget"
    looks = len(GrowingTask(name, [items]).limits) if limit == "auto" else 1
    least_accuracy = items_to_show(budget.recovery, 1, looks) / items
    if least_accuracy > 1:
        return f"{count}, too few ever to show {budget.recovery:g}%; it can only rule a scheme out"
    return (
        f"{count}; it can show {budget.recovery:g}% only if the reference gets {least_accuracy:.0%} or more right "
        "and hardly an answer changes"
    )
