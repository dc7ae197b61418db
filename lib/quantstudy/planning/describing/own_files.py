"""What the plan has understood of the user's own files."""

from quantstudy.accuracy.own_data import read_task
from quantstudy.config.tasks import BUILTIN
from quantstudy.config.workloads import Workload
from quantstudy.data.calibration import is_from_log, is_on_hub
from quantstudy.data.documents import read_entries
from quantstudy.data.log import log_of
from quantstudy.data.prompts import read_prompts
from quantstudy.data.traces import mean_rate, trace_of
from quantstudy.files import user_path
from quantstudy.planning.estimates.tokens import prompt_tokens
from quantstudy.planning.resolving.workloads import own_prompts
from quantstudy.runs.plan import Plan
from quantstudy.units import format_count


def describe_files(plan: Plan) -> dict[str, str]:
    """For each file in each of its uses: the count, the columns and an example."""
    files = {f"{plan.study.log}, as the log": _describe_log(plan)} if plan.study.log else {}
    for workload in plan.workloads:
        if workload.prompts:
            prompts = read_prompts(user_path(workload.prompts))
            has_lengths = any(prompt.logged_tokens or prompt.max_tokens for prompt in prompts.items)
            use = "used" if workload.own_output_lengths else "not used, as `output_tokens` is set"
            sentences = [f"{prompts.describe()}.", f"Its answers' lengths are {use}." * has_lengths]
            if cut := _count_too_long(workload, plan):
                sentences.append(f"{cut:,} are cut to {workload.input_tokens:,} tokens for `{workload.name}`.")
            files[f"{workload.prompts}, as prompts"] = " ".join(filter(None, sentences))
        if workload.trace:
            files[f"{workload.trace}, as `{workload.name}`"] = _describe_trace(workload)
    for task in plan.tasks:
        if task.file:
            files[f"{task.file}, as a task"] = read_task(task).describe()
    for scheme in plan.ready_schemes:
        text = scheme.calibration
        if text and is_from_log(text) and plan.study.log:
            files["The log, for calibration"] = (
                f"{format_count(len(log_of(plan).calibration_share), 'conversation')} that never judge. Each "
                "gives its end, without what others have had, such as a system prompt. Built-in text fills any gap."
            )
        elif text and text.source.lower() != BUILTIN and not is_on_hub(text):
            contents = read_entries(user_path(text.source), text.column, False)
            files[f"{text.source}, for calibration"] = contents.describe()
    return files


def _count_too_long(workload: Workload, plan: Plan) -> int:
    counts = prompt_tokens(own_prompts(workload, plan), plan.model)
    return sum(count > workload.input_tokens for count in counts)


def _describe_log(plan: Plan) -> str:
    """With no example, as a plan is often pasted for others to read."""
    log = log_of(plan)
    prompts = [request.prompt for request in log.requests]
    sample = f", a sample of its {log.rows:,}," if log.share < 1 else ""
    parts = [
        f"{format_count(len(prompts), 'request')}{sample} in {format_count(len(log.conversations()), 'conversation')}"
    ]
    counts = {
        "have tools": sum("tools" in prompt.options for prompt in prompts),
        "ask for structured output": sum(prompt.is_structured for prompt in prompts),
        "tell their answer's length": sum(bool(prompt.logged_tokens) for prompt in prompts),
        "conversations are kept for calibration, and never judge": len(log.calibration_share),
    }
    if timed := next((workload for workload in plan.workloads if workload.from_log), None):
        counts[f"are longer than {timed.input_tokens:,} tokens, and may be refused"] = _count_too_long(timed, plan)
    parts += [f"{count:,} {what}" for what, count in counts.items() if count]
    if log.busy:
        parts.append(f"its busy period has {log.busy.rate:.3g} requests/s, by the times in `{log.time_column}`")
    elif log.time_column:
        parts.append(f"`{log.time_column}` has too few times for a rate")
    else:
        parts.append("no column holds times, so it gives no rate (`time_column` names one)")
    about = "about " if log.share < 1 else ""
    parts += [f"left out: {about}{count:,} that {reason}" for reason, count in log.left_out.items()]
    return "; ".join([*parts, *log.notes]) + "."


def _describe_trace(workload: Workload) -> str:
    trace = trace_of(workload)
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
