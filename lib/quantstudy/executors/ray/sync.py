"""What a task is told of the run, and how its results join it."""

import json
from pathlib import Path

from quantstudy.cache import cache_folder
from quantstudy.executors.ray.jobs import JobUpdate
from quantstudy.files import write_atomically
from quantstudy.planning.planner import Plan
from quantstudy.planning.scheduler import Done, Group
from quantstudy.runs.folder import Run
from quantstudy.runs.records import GroupResult, Scores
from quantstudy.speed.traffic import tokens_path


def known_to(run: Run, plan: Plan, groups: list[Group]) -> dict[str, bytes]:
    """Enough that it repeats no check, search or score."""
    if not groups:
        return {}
    schemes = {plan.reference or "", *(key.scheme for group in groups for key in group.variants)}
    paths = [run.path(kind, name) for kind in ("accuracy", "quantized") for name in schemes]
    known = {
        str(path.relative_to(run.folder)): path.read_bytes()
        for path in [*paths, *run.sketches.glob("*.safetensors")]
        if path.exists()
    }
    for result in run.groups():
        if result.number not in [group.number for group in groups]:
            path = run.path_of(result).relative_to(run.folder)
            known[str(path)] = result.model_copy(update={"blocks": []}).model_dump_json().encode()
    for path in {tokens_path(each.prompts, plan.study, plan.model) for each in plan.workloads if each.prompts}:
        known[str(path.relative_to(cache_folder()))] = path.read_bytes()
    return known


def apply_update(run: Run, update: JobUpdate) -> None:
    """Bundles that start together each do the reference's work, and the first to arrive counts."""
    there, here = (json.dumps(folder, ensure_ascii=False)[1:-1].encode() for folder in (update.folder, str(run.folder)))
    for name in sorted(update.files, key=lambda name: name.startswith("groups/")):  # a group is last to be stored
        kind, content = Path(name).parts[0], update.files[name]
        if kind in ("groups", "quantized"):
            content = content.replace(there, here)  # the path of a failure's log
        if kind == "groups":
            _file_group(run, GroupResult.model_validate_json(content))
        elif kind == "accuracy":
            scores = Scores.model_validate_json(content)
            if not (stored := run.scores_of(scores.scheme)) or set(scores.seconds) > set(stored.seconds):
                run.save(scores)
        elif kind != run.sketches.name or not (run.folder / name).exists():
            write_atomically(run.folder / name, content)


def _file_group(run: Run, result: GroupResult) -> None:
    done = Done.by_other_groups(run, result.number)
    result.searches = [each for each in result.searches if (each.key, each.workload) not in done.searched]
    result.profiles = [each for each in result.profiles if (each.key, each.workload) not in done.profiled]
    run.save(result)
