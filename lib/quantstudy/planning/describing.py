"""A plan as text for people and as JSON for programs."""

import json

from quantstudy.accuracy.replies import request_set
from quantstudy.accuracy.task_configs import PERPLEXITY_KINDS, read_task
from quantstudy.analysis.budget import items_to_show
from quantstudy.analysis.looks import GrowingTask
from quantstudy.config.tasks import BUILTIN, BUILTIN_TASKS, Budget, Task
from quantstudy.config.workloads import Workload
from quantstudy.data.builtin import TaskSize, known_size
from quantstudy.data.calibration import is_from_log, is_on_hub
from quantstudy.data.documents import read_entries, read_prompts
from quantstudy.data.log import log_of
from quantstudy.data.traces import mean_rate, trace_of
from quantstudy.files import user_path
from quantstudy.planning import memory
from quantstudy.planning.scoping import own_prompts, prompt_tokens
from quantstudy.planning.work import forecast_seconds, study_requirements
from quantstudy.runs.plan import Plan, Variant
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import MOST_TRIALS
from quantstudy.units import format_bytes, format_count

_USUAL_ACCURACY = 0.5


def plan_as_json(plan: Plan) -> str:
    """The plan as JSON. It holds nothing that depends on the moment, such as free memory or what is cached."""
    parts = plan.model_dump(mode="json", include={"variants", "workloads", "notes"})
    for shown, variant in zip(parts["variants"], plan.variants, strict=True):
        env, command = variant.command if variant.server else ({}, [])
        shown |= {"command": command, "env": env}
    parts |= {"tasks": task_outlooks(plan), "files": describe_files(plan), "forecast_seconds": forecast_seconds(plan)}
    parts |= {"not_tested": plan.untested_phrases, "study": plan.study.model_dump(mode="json")}
    return json.dumps(parts, indent=1)


def shell_command(variant: Variant) -> str:
    return variant.command.in_shell()


def describe_plan(plan: Plan, commands: bool = False) -> str:
    """The plan in paragraphs: what cannot run and what to know come first, and then what will be done."""
    paragraphs = [
        [f"Model:    {plan.study.model}", f"Machine:  {plan.machine.describe()}"],
        _describe_problems(plan),
        [f"Note: {note}" for note in _notes(plan)],
        _describe_variants(plan, commands),
        _describe_limits(plan),
        _describe_aims(plan),
        [f"File:     {use}: {contents}" for use, contents in describe_files(plan).items()],
        [f"Search:   {scheme.name}: {describe_search(scheme, plan)}" for scheme in plan.awaiting_search],
        _describe_needs(plan) if plan.groups else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _describe_problems(plan: Plan) -> list[str]:
    modes: dict[tuple[str, str], list[str]] = {}
    for variant in plan.variants:
        if variant.status == "skipped":
            modes.setdefault((variant.scheme, variant.reason), []).append(variant.mode)
    skipped = [f"Skipped: {scheme} ({', '.join(names)}): {reason}" for (scheme, reason), names in modes.items()]
    return [f"Not tested: {phrase}." for phrase in plan.untested_phrases] + skipped


def _notes(plan: Plan) -> list[str]:
    """The study's notes, and then the variants', each once with the schemes that it is true of."""
    schemes: dict[str, list[str]] = {}
    for variant in plan.variants:
        for note in variant.notes:
            schemes.setdefault(note, []).append(variant.scheme)
    return plan.notes + [f"{', '.join(dict.fromkeys(names))}: {note}." for note, names in schemes.items()]


def _describe_variants(plan: Plan, commands: bool) -> list[str]:
    width = max(len(variant.scheme) for variant in plan.variants)
    lines = []
    for variant in plan.variants:
        load = "" if variant.load == "as-is" else f" ({variant.load})"
        facts = [f"{variant.summary}{load}", f"{format_bytes(variant.weight_bytes)} of weights"]
        if variant.load_peak_bytes > variant.weight_bytes:
            facts.append(f"{format_bytes(variant.load_peak_bytes)} while loading")
        if variant.kv_cache_tokens and plan.machine.gpus:
            facts.append(f"KV cache of about {round(variant.kv_cache_tokens, -2):,} tokens")
        lines.append(f"  {variant.scheme:<{width}}  {variant.mode:<8}  {variant.status:<7}  {'; '.join(facts)}")
        if commands and variant.server:
            lines.append(f"      {shell_command(variant)}")
    return lines


def _describe_limits(plan: Plan) -> list[str]:
    """The best that a named card could do for each scheme. A scheme's modes have the same weights and limits."""
    by_scheme = {variant.scheme: variant for variant in plan.variants if variant.least_tpot_ms}
    if not by_scheme:
        return []
    lines = ["Limits:   by this card's bandwidth and arithmetic. No server does better, and real ones stay well short."]
    for name, variant in by_scheme.items():
        limits = [
            f"{workload}: TPOT at least {tpot:.3g} ms, at most {variant.most_tokens_per_second[workload]:,.0f} tokens/s"
            for workload, tpot in variant.least_tpot_ms.items()
        ]
        lines.append(f"  {name:<{max(map(len, by_scheme))}}  {'; '.join(limits)}")
    return lines


def _describe_aims(plan: Plan) -> list[str]:
    study = plan.study
    lines = [f"Workload: {workload.name}: {workload.describe()}" for workload in plan.workloads]
    slos = dict.fromkeys(workload.slo.describe() for workload in plan.workloads if workload.slo)
    lines += [f"SLO:      {slo}" for slo in slos]
    if plan.target_rate:
        lines.append(f"Target:   {plan.target_rate:g} requests/s")
    if plan.tasks:
        until_decided = f"items are added until the budget is decided, for up to {study.accuracy_seconds:g} s a scheme"
        fixed = f"{study.limit} items of each task" if study.limit else "every item"
        limit = until_decided if study.limit == "auto" else fixed
        lines.append(f"Budget:   {study.accuracy_budget.describe() if study.accuracy_budget else 'none'}")
        lines.append(f"Limit:    {limit}")
    return lines + [f"Task:     {name}: {outlook}" for name, outlook in task_outlooks(plan).items()]


def describe_search(scheme: Scheme, plan: Plan) -> str:
    search = scheme.weights.search
    assert search
    needs = memory.sensitivity_bytes(scheme)
    if plan.machine.gpus:
        room = f"{format_bytes(needs.working)} on one GPU and {format_bytes(needs.model)} of RAM"
    else:
        room = f"{format_bytes(needs.model + needs.working)} of RAM"
    scoring = f"scores the sensitivity of {len(search.units)} units, in about {room}"
    return scoring if search.bits else f"{scoring}; then times each format, and serves up to {MOST_TRIALS} candidates"


def describe_work_left(plan: Plan, whole: Plan) -> str:
    """Says whether the run is new, complete or carried on. `whole` is the plan with nothing done."""
    if not plan.groups:
        return "This run is complete, so no server will start."
    is_all_left = [group.variants for group in plan.groups] == [group.variants for group in whole.groups]
    if is_all_left and plan.groups[0].number == 1:
        return "A new run."
    starts = format_count(study_requirements(plan).server_starts, "server start")
    return f"Carrying on from what the run holds, with {starts} left."


def _describe_needs(plan: Plan) -> list[str]:
    needs = study_requirements(plan)
    downloads = [f"{source} (about {format_bytes(size)})" for source, size in needs.download_bytes.items()]
    downloads += [f"data for {name}, unless cached" for name in needs.data_sets]
    disk = needs.checkpoint_bytes + sum(needs.download_bytes.values())
    starts = format_count(needs.server_starts, "server start")
    groups = format_count(len(plan.groups), "group")
    manner = "taking turns" if any(len(group.variants) > 1 for group in plan.groups) else "one server at a time"
    if plan.machine.places > 1:
        manner = f"side by side on up to {plan.machine.places} {'free GPUs' if plan.machine.gpus else 'nodes'}"
    return [
        f"Download: {'; '.join(downloads) or 'nothing'}",
        f"Needs:    about {format_bytes(disk)} more disk and {format_bytes(needs.memory_bytes)} of RAM",
        f"Work:     {starts} in {groups}, {manner}",
        f"Forecast: {_describe_forecast(plan)}",
    ]


def _describe_forecast(plan: Plan) -> str:
    hours = forecast_seconds(plan) / 3600
    text = f"roughly {max(1, round(60 * hours))} min" if hours < 2 else f"roughly {hours:.0f} hours"
    if price := plan.study.price_per_hour:
        text += f", costing {hours * price * max(1, len(plan.machine.gpus)):,.2f}"
    check = "; it is unchecked, as no study has run on a GPU" if plan.machine.gpus else ""
    return f"{text}, by the starts and the time limits{check}"


def task_outlooks(plan: Plan) -> dict[str, str]:
    """Says for each task whether it has enough items to resolve the accuracy budget, if there is one."""
    budget = plan.study.accuracy_budget
    if not budget:
        return {}
    outlooks = {}
    for task in plan.tasks:
        limit = plan.limit_of(task)
        if task.is_requests:
            outlooks[task.name] = _request_outlook(task, plan)
        elif task.file:
            contents = read_task(task)
            size = TaskSize(len(contents.items), contents.kind in PERPLEXITY_KINDS)
            outlooks[task.name] = _outlook(task.name, size, limit, budget)
        else:
            for name in BUILTIN_TASKS.get(task.name, [task.name]):
                outlooks[name] = _outlook(name, known_size(name), limit, budget)
    return outlooks


def _request_outlook(task: Task, plan: Plan) -> str:
    requests = request_set(task, plan)
    slices = ", ".join(f"{name} ({size:,})" for name, size in requests.sizes.items()) or "none"
    fewest = f", and nothing passes on fewer than {requests.covering:,}" if requests.covering else ""
    return (
        f"up to {format_count(len(requests.items), 'request')}{fewest}; the reference answers each with up to "
        f"{task.max_gen_tokens:,} tokens, on which every scheme's KL is measured. Slices: {slices}"
    )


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


def describe_files(plan: Plan) -> dict[str, str]:
    """Says what was understood of each of the user's files in each use: its count, its columns and an example."""
    files = {f"{plan.study.log}, as the log": _describe_log(plan)} if plan.study.log else {}
    for workload in plan.workloads:
        if workload.prompts:
            files[f"{workload.prompts}, as prompts"] = _describe_prompts(workload, plan)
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


def _describe_prompts(workload: Workload, plan: Plan) -> str:
    prompts = read_prompts(user_path(str(workload.prompts)))
    sentences = [f"{prompts.describe()}."]
    if any(prompt.logged_tokens or prompt.max_tokens for prompt in prompts.items):
        use = "used" if workload.own_output_lengths else "not used, as `output_tokens` is set"
        sentences.append(f"Its answers' lengths are {use}.")
    if cut := _count_too_long(workload, plan):
        sentences.append(f"{cut:,} are cut to {workload.input_tokens:,} tokens for `{workload.name}`.")
    return " ".join(sentences)


def _count_too_long(workload: Workload, plan: Plan) -> int:
    counts = prompt_tokens(own_prompts(workload, plan), plan.model)
    return sum(count > workload.input_tokens for count in counts)


def _describe_log(plan: Plan) -> str:
    """Counts what the log holds. It quotes nothing, as a plan is often pasted for others to read."""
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
    trace_rate = mean_rate(trace.items)
    if not trace_rate:
        sentences.append("It has no times.")
    elif not workload.rate:
        sentences.append("Its times are not used, as `concurrency` is set.")
    else:
        sentences.append(
            f"Its times are used, at {workload.rate / trace_rate:.3g} times its {trace_rate:.3g} requests/s."
        )
    cut = [
        request.input_tokens > workload.input_tokens or request.output_tokens > workload.output_tokens
        for request in trace.items
    ]
    if any(cut):
        sentences.append(f"{sum(cut):,} are cut to the workload's lengths or the model's context.")
    return " ".join(sentences)
