"""What a task is told of the run, and how its results join it."""

from pathlib import Path

from quantstudy.accuracy.answers import answer_folder
from quantstudy.executors.jobs import JobUpdate
from quantstudy.files import write_atomically
from quantstudy.runs.done import Done
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Group, Plan
from quantstudy.runs.records import Failure, GroupResult, Quantized, Scores
from quantstudy.speed.own_prompts import tokens_path


def known_to(run: Run, plan: Plan, groups: list[Group]) -> dict[str, bytes]:
    """The files that a job needs in order to repeat no round, check, search or item, by their names in the run."""
    if not groups:
        return {}
    schemes = {name for group in groups for name in group.schemes} | {plan.reference or groups[0].schemes[0]}
    schemes = {alike for name in schemes for alike in plan.predicting_like(name)}
    paths = [run.path(kind, name) for kind in ("accuracy", "quantized") for name in schemes]
    paths += run.sketches.glob("*/*.safetensors")
    for name in schemes:
        for task in plan.study.tasks:
            paths += answer_folder(run, plan, name, task.name).glob("*.json")
    known = {str(path.relative_to(run.folder)): path.read_bytes() for path in set(paths) if path.exists()}
    own_numbers = {group.number for group in groups}  # which an attempt that was lost may have begun
    goes_on = any(first for group in groups for first in group.first_rounds.values())
    for result in run.groups():
        if result.number not in own_numbers:
            result.blocks = [block for block in result.blocks if goes_on and block.scheme in schemes]
        known[str(run.path_of(result).relative_to(run.folder))] = result.model_dump_json().encode()
    return known


def tokenized_prompts(plan: Plan) -> dict[str, bytes]:
    paths = [tokens_path(workload, plan.study, plan.model) for workload in plan.workloads if workload.prompts]
    return {path.name: path.read_bytes() for path in paths}


def apply_update(run: Run, update: JobUpdate) -> None:
    """Adds a job's files to the run. Bundles that start together each do the reference's work, and the first counts."""
    for name in sorted(update.files, key=lambda name: name.startswith("groups/")):  # a group is last to be stored
        kind = Path(name).parts[0]
        content = update.files[name]
        if kind == "groups":
            result = GroupResult.model_validate_json(content)
            for outcome in result.outcomes:
                _move_log(outcome.failure, update.folder, run)
            _file_group(run, result)
        elif kind == "quantized":
            quantized = Quantized.model_validate_json(content)
            _move_log(quantized.failure, update.folder, run)
            run.save(quantized)
        elif kind == "accuracy":
            scores = Scores.model_validate_json(content)
            stored = run.scores().get(scores.scheme)
            run.save(_merged(stored, scores) if stored else scores)
        elif kind not in (run.sketches.name, run.answers.name) or not (run.folder / name).exists():
            write_atomically(run.folder / name, content)


def _merged(stored: Scores, arrived: Scores) -> Scores:
    """Of each task, the score on more items. Bundles take the reference as far as their own schemes need."""
    tasks = {task.task: task for task in stored.tasks}
    for task in arrived.tasks:
        if task.task not in tasks or len(task.items) > len(tasks[task.task].items):
            tasks[task.task] = task
    further = {entry: limit for entry, limit in arrived.limits.items() if not stored.reaches(entry, limit)}
    merged = {
        "tasks": list(tasks.values()),
        "seconds": stored.seconds | arrived.seconds,
        "limits": stored.limits | further,
        "goal": arrived.goal or stored.goal,
    }
    return stored.model_copy(update=merged)


def _move_log(failure: Failure | None, scratch_folder: str, run: Run) -> None:
    if failure:
        failure.log = failure.log.replace(scratch_folder, str(run.folder))


def _file_group(run: Run, result: GroupResult) -> None:
    done = Done(run.groups(but=result.number))
    result.searches = [each for each in result.searches if (each.key, each.workload) not in done.searched]
    result.profiles = [each for each in result.profiles if (each.key, each.workload) not in done.profiled]
    run.save(result)
