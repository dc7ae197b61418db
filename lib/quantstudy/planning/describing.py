"""A plan as text for people and as JSON for programs."""

import json

from quantstudy.accuracy.task_configs import read_task
from quantstudy.config.tasks import BUILTIN
from quantstudy.config.workloads import Workload
from quantstudy.data.calibration import is_from_log
from quantstudy.data.documents import read_entries, read_prompts
from quantstudy.data.log import log_of
from quantstudy.data.traces import mean_rate, trace_of
from quantstudy.files import user_path
from quantstudy.planning import memory, work
from quantstudy.planning.scoping import own_prompts, prompt_tokens
from quantstudy.runs.plan import Plan, Variant
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import MOST_TRIALS
from quantstudy.units import format_bytes, format_count


def plan_as_json(plan: Plan) -> str:
    """The plan as JSON. It holds nothing that depends on the moment, such as free memory or what is cached."""
    parts = plan.model_dump(mode="json", include={"variants", "workloads", "tasks", "notes"})
    for shown, variant in zip(parts["variants"], plan.variants, strict=True):
        env, command = variant.command if variant.server else ({}, [])
        shown |= {"command": command, "env": env}
    parts |= {"files": describe_files(plan), "forecast_seconds": work.forecast_seconds(plan)}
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
        facts = [f"{variant.summary}{load}"]
        if not plan.scheme(variant.scheme).is_simulated:
            facts.append(f"{format_bytes(variant.weight_bytes)} of weights")
        if variant.devices > 1:
            facts.append(f"on {variant.devices} devices")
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
        lines.append(f"Tasks:    {', '.join(task.name for task in plan.tasks)}")
    calibrations = dict.fromkeys(
        (text.samples, text.length) for scheme in plan.ready_schemes if (text := scheme.calibration)
    )
    return lines + [f"Calibration: {samples:,} samples of {length:,} tokens" for samples, length in calibrations]


def describe_search(scheme: Scheme, plan: Plan) -> str:
    search = scheme.weights.search
    assert search
    main, on_gpu = memory.search_bytes(scheme, plan.machine)
    room = f"{format_bytes(main)} of RAM"
    if on_gpu:
        room += f" and {format_bytes(on_gpu)} on one GPU"
    scoring = f"scores the sensitivity of {len(search.units)} units and quantizes them, in about {room}"
    return scoring if search.bits else f"{scoring}; then times each format, and serves up to {MOST_TRIALS} candidates"


def describe_work_left(plan: Plan, whole: Plan) -> str:
    """Says whether the run is new, complete or carried on. `whole` is the plan with nothing done."""
    if not plan.groups:
        return "This run is complete, so no server will start."
    is_all_left = [group.variants for group in plan.groups] == [group.variants for group in whole.groups]
    if is_all_left and plan.groups[0].number == 1:
        return "A new run."
    starts = format_count(work.server_starts(plan), "server start")
    return f"Carrying on from what the run holds, with {starts} left."


def _describe_needs(plan: Plan) -> list[str]:
    sizes = work.download_bytes(plan)
    downloads = [f"{source} (about {format_bytes(size)})" for source, size in sizes.items()]
    disk = work.checkpoint_bytes(plan) + sum(sizes.values())
    starts = format_count(work.server_starts(plan), "server start")
    groups = format_count(len(plan.groups), "group")
    manner = "taking turns" if any(len(group.variants) > 1 for group in plan.groups) else "one server at a time"
    if plan.machine.places > 1:
        manner = f"side by side on up to {plan.machine.places} {'free GPUs' if plan.machine.gpus else 'nodes'}"
    hours = work.forecast_seconds(plan) / 3600
    duration = f"{max(1, round(60 * hours))} min" if hours < 2 else f"{hours:.0f} hours"
    if price := plan.study.price_per_hour:
        duration += f", costing {hours * price * max(1, len(plan.machine.gpus)):,.2f}"
    caution = "; it is unchecked, as no study has run on a GPU" if plan.machine.gpus else ""
    return [
        f"Download: {'; '.join(downloads) or 'no weights'}",
        f"Needs:    about {format_bytes(disk)} more disk and {format_bytes(work.peak_memory_bytes(plan))} of RAM",
        f"Work:     {starts} in {groups}, {manner}",
        f"Forecast: roughly {duration}{caution}",
    ]


def describe_files(plan: Plan) -> dict[str, str]:
    """Says what was understood of each of the user's files in each use: its count, its columns and an example."""
    files = {f"{plan.study.log}, as the log": _describe_log(plan)} if plan.study.log else {}
    for workload in plan.workloads:
        if workload.prompts:
            described = f"{read_prompts(user_path(workload.prompts)).describe()}."
            if cut := _count_too_long(workload, plan):
                described += f" {cut:,} are cut to {workload.input_tokens:,} tokens for `{workload.name}`."
            files[f"{workload.prompts}, as prompts"] = described
        if workload.trace:
            files[f"{workload.trace}, as `{workload.name}`"] = _describe_trace(workload)
    for task in plan.tasks:
        if task.file:
            files[f"{task.file}, as a task"] = read_task(task).describe()
    for scheme in plan.ready_schemes:
        text = scheme.calibration
        if text and text.source != BUILTIN and not is_from_log(text) and user_path(text.source).is_file():
            contents = read_entries(user_path(text.source), text.column, False)
            files[f"{text.source}, for calibration"] = contents.describe()
    return files


def _count_too_long(workload: Workload, plan: Plan) -> int:
    counts = prompt_tokens(own_prompts(workload, plan), plan.model)
    return sum(count > workload.input_tokens for count in counts)


def _describe_log(plan: Plan) -> str:
    """Counts what the log holds. It quotes nothing, as a plan is often pasted for others to read."""
    log = log_of(plan)
    sample = f", a sample of its {log.rows:,}," if log.share < 1 else ""
    conversations = format_count(len(log.conversations()), "conversation")
    parts = [f"{format_count(len(log.requests), 'request')}{sample} in {conversations}"]
    if log.calibration_share:
        parts.append(f"for calibration, {format_count(len(log.calibration_share), 'conversation')} that never judge")
    timed = next((workload for workload in plan.workloads if workload.from_log), None)
    if timed and (too_long := _count_too_long(timed, plan)):
        parts.append(f"{too_long:,} are longer than {timed.input_tokens:,} tokens, and may be refused")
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
