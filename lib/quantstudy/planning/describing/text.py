"""A plan as text for people and as JSON for programs."""

import json

from quantstudy.planning.describing.duration import forecast_seconds, job_seconds
from quantstudy.planning.describing.outlook import task_outlooks
from quantstudy.planning.describing.own_files import describe_files
from quantstudy.planning.describing.requirements import starts_in, study_requirements
from quantstudy.planning.estimates import memory
from quantstudy.planning.jobs import deal_out, jobs_for
from quantstudy.runs.plan import Plan, Variant
from quantstudy.schemes.mixed.search import MOST_TRIALS
from quantstudy.schemes.scheme import Scheme
from quantstudy.units import format_bytes, format_count


def plan_as_json(plan: Plan) -> str:
    """The plan as JSON. It holds nothing that depends on the moment, such as free memory or what is cached."""
    parts = plan.model_dump(mode="json", include={"variants", "workloads", "notes"})
    for shown, variant in zip(parts["variants"], plan.variants, strict=True):
        env, command = variant.command if variant.server else ({}, [])
        shown |= {"command": command, "env": env}
    parts |= {"tasks": task_outlooks(plan), "files": describe_files(plan), "forecast_seconds": forecast_seconds(plan)}
    parts |= {"not_tested": plan.untested_phrases, "study": plan.study.model_dump(mode="json", exclude={"found"})}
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
    skipped = [f"Skipped: {scheme} ({', '.join(own)}): {reason}" for (scheme, reason), own in modes.items()]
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
    """A line for each scheme. Its modes have the same weights, so the first stands for all."""
    firsts = {variant.scheme: variant for variant in reversed(plan.variants) if variant.least_tpot_ms}
    if not firsts:
        return []
    lines = ["Limits:   by this card's bandwidth and arithmetic. No server does better, and real ones stay well short."]
    for name, variant in reversed(firsts.items()):
        limits = [
            f"{workload}: TPOT at least {tpot:.3g} ms, at most {variant.most_tokens_per_second[workload]:,.0f} tokens/s"
            for workload, tpot in variant.least_tpot_ms.items()
        ]
        lines.append(f"  {name:<{max(map(len, firsts))}}  {'; '.join(limits)}")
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
        manner = _describe_places(plan)
    return [
        f"Download: {'; '.join(downloads) or 'nothing'}",
        f"Needs:    about {format_bytes(disk)} more disk and {format_bytes(needs.memory_bytes)} of RAM",
        f"Work:     {starts} in {groups}, {manner}",
        f"Forecast: {_describe_forecast(plan)}",
    ]


def _describe_places(plan: Plan) -> str:
    dealt = [jobs for _, jobs in deal_out(job_seconds(plan, jobs_for(plan)), plan.machine.places) if jobs]
    in_a_row = max((sum(starts_in(plan, job.groups) for job in jobs) for jobs in dealt), default=0)
    kind = "free GPUs" if plan.machine.gpus else "nodes"
    return f"side by side on {len(dealt)} of {plan.machine.places} {kind}, with at most {in_a_row} in a row on one"


def _describe_forecast(plan: Plan) -> str:
    seconds = forecast_seconds(plan)
    minutes = max(1, round(seconds / 60))
    text = f"about {minutes} min" if minutes < 120 else f"about {minutes / 60:.1f} hours"
    if price := plan.study.price_per_hour:
        text += f", costing {seconds / 3600 * price * max(1, len(plan.machine.gpus)):,.2f}"
    check = "; it is unchecked, as no study has run on a GPU" if plan.machine.gpus else ""
    return f"{text}, apart from downloads{check}"
