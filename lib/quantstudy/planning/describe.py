"""A plan as text for people and as JSON for programs."""

import json

from quantstudy.planning.outlook import task_outlooks
from quantstudy.planning.requirements import study_requirements
from quantstudy.runs.plan import Plan, Variant, shell_line
from quantstudy.units import format_bytes, format_count


def plan_as_json(plan: Plan) -> str:
    """The plan as JSON. It holds nothing that depends on the moment, such as free memory or what is cached."""
    parts = plan.model_dump(mode="json", include={"variants", "workloads", "notes"})
    return json.dumps(parts | {"tasks": task_outlooks(plan), "study": plan.study.model_dump(mode="json")}, indent=1)


def shell_command(variant: Variant) -> str:
    return shell_line(variant.env, variant.command)


def describe_plan(plan: Plan, commands: bool = False) -> str:
    lines = [f"Model:    {plan.study.model}", f"Machine:  {plan.machine.describe()}", ""]
    width = max(len(variant.scheme) for variant in plan.variants)
    for variant in plan.variants:
        head = f"  {variant.scheme:<{width}}  {variant.mode:<8}  {variant.status:<7}"
        if variant.status == "skipped":
            lines.append(f"{head}  {variant.reason}")
            continue
        load = "" if variant.load == "as-is" else f" ({variant.load})"
        lines.append(f"{head}  {variant.summary}{load}; peak while loading {format_bytes(variant.load_peak_bytes)}")
        if commands:
            lines.append(f"      {shell_command(variant)}")
    notes = list(plan.notes)
    for variant in plan.variants:
        notes += [f"{variant.scheme}: {note}." for note in variant.notes]
    lines.append("")
    lines += [f"Note: {note}" for note in dict.fromkeys(notes)]
    if plan.workloads:
        lines.append("")
        lines += [f"Workload: {workload.name}: {workload.describe()}" for workload in plan.workloads]
    lines += [f"Task:     {name}: {outlook}" for name, outlook in task_outlooks(plan).items()]
    if plan.groups:
        lines.append("")
        lines += _describe_needs(plan)
    return "\n".join(lines)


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
    return [
        f"Download: {'; '.join(downloads) or 'nothing'}",
        f"Needs:    about {format_bytes(disk)} more disk and {format_bytes(needs.memory_bytes)} of RAM",
        f"Work:     {starts} in {groups}, {manner}",
    ]
