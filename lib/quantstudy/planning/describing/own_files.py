"""What the plan has understood of the user's own files."""

from quantstudy.accuracy.own_data import read_task
from quantstudy.config.tasks import BUILTIN
from quantstudy.config.workloads import Workload
from quantstudy.data.calibration import is_on_hub
from quantstudy.data.documents import read_entries
from quantstudy.data.prompts import read_prompts
from quantstudy.data.traces import mean_rate, read_trace
from quantstudy.files import user_path
from quantstudy.runs.plan import Plan


def describe_files(plan: Plan) -> dict[str, str]:
    """For each file in each of its uses: the count, the columns and an example."""
    files = {}
    for workload in plan.workloads:
        if workload.prompts:
            prompts = read_prompts(user_path(workload.prompts))
            has_lengths = any(prompt.answer or prompt.max_tokens for prompt in prompts.items)
            use = "used" if workload.own_output_lengths else "not used, as `output_tokens` is set"
            files[f"{workload.prompts}, as prompts"] = (
                prompts.describe() + f". Its answers' lengths are {use}." * has_lengths
            )
        if workload.trace:
            files[f"{workload.trace}, as `{workload.name}`"] = _describe_trace(workload, workload.trace)
    for task in plan.study.tasks:
        if task.file:
            files[f"{task.file}, as a task"] = read_task(task).describe()
    for scheme in plan.ready_schemes:
        own = scheme.calibration
        if own and own.source.lower() != BUILTIN and not is_on_hub(own):
            files[f"{own.source}, for calibration"] = read_entries(user_path(own.source), own.column, False).describe()
    return files


def _describe_trace(workload: Workload, file: str) -> str:
    trace = read_trace(user_path(file))
    sentences = [f"{trace.describe()}."]
    own_rate = mean_rate(trace.items)
    if not own_rate:
        sentences.append("It has no times.")
    elif not workload.rate:
        sentences.append("Its times are not used, as `concurrency` is set.")
    else:
        sentences.append(f"Its times are used, at {workload.rate / own_rate:.3g} times its {own_rate:.3g} requests/s.")
    cut = [
        request.input_tokens > workload.input_tokens or request.output_tokens > workload.output_tokens
        for request in trace.items
    ]
    if any(cut):
        sentences.append(f"{sum(cut):,} are cut to the workload's lengths or the model's context.")
    return " ".join(sentences)
