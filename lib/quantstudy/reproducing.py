"""This module makes the study that measures a run again, on the same items, and says whether the two runs agree."""

import itertools
import math
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantstudy.analysis.accuracy import difference, leading_metric, on_common_items
from quantstudy.analysis.frames import Results
from quantstudy.config.loader import STUDY_FILE, check_study
from quantstudy.config.named_files import READY_FILES, named_files
from quantstudy.config.study import Study
from quantstudy.errors import BadInputError
from quantstudy.paths import COMMAND, ROOT
from quantstudy.planning.study_file import stored_study, values_of
from quantstudy.redaction import with_texts
from quantstudy.report.wording import number, with_interval
from quantstudy.runs.records import TaskScore
from quantstudy.schemes.llm_compressor import references_of

# By these shares two sound runs can differ, beyond their intervals.
_ROUNDING = 0.01  # another kernel or processor rounds otherwise
_CALIBRATING = 0.03  # and then chooses other weights
_KL = 0.1
_NOISE_FLOOR = 0.001  # nats
_STARTS = 0.15  # an interval of speed is for one start of each server
_BANDWIDTH = 0.05  # of a machine's memory, from one measurement to the next


def study_that_repeats(earlier: Results, files: Iterable[str] = (), runs_code: bool = False, **overrides: Any) -> Study:
    """Returns the study that fills a new run, and takes each scheme as far as it went before.

    Each of `files` is `NAME=PATH`, and says where a file is that the run names and does not hold.
    """
    run = earlier.run
    if run.manifest.measured_in == 1 and earlier.scores:
        raise BadInputError(
            f"The items of {run.folder.name} cannot be had again: the release that made it drew them in another way. "
            f"Run its study afresh from the page's study.yaml, and compare the two with `{COMMAND} report`."
        )
    paths = {name: str(ROOT / name) for name in READY_FILES}
    for name, _, path in (file.partition("=") for file in files):
        paths[name] = path
    values = with_texts(values_of(stored_study(run)), lambda text: paths.get(text, text))
    # Requests are as long as the machine suits, and here they must be as long as they were.
    given = {task["name"]: task for task in values.get("tasks", [])}
    if any(task.is_requests for task in earlier.plan.tasks):
        planned = [task.model_dump(mode="json", exclude_defaults=True) for task in earlier.plan.tasks]
        values["tasks"] = [task | given.get(task["name"], {}) for task in planned]
    names = (f"{run.folder.name[:80]}-again{number or ''}" for number in itertools.count())
    repeats = {name: {task.task: task.asked for task in scores.tasks} for name, scores in earlier.scores.items()}
    changes: dict[str, Any] = {"executor": "local", "ray_address": None, "devices": None, "memory_gb": None}
    if earlier.machine.gpus:  # earlier releases had a default of their own, which their study files leave out
        changes["gpu_memory_utilization"] = earlier.study.gpu_memory_utilization
    changes |= {"name": next(name for name in names if not Path("runs", name).exists()), "repeats": repeats}
    changes |= {key: value for key, value in overrides.items() if value}
    study = check_study(values | changes | ({"revision": None} if "model" in changes else {}))
    missing = [file.name for file in named_files(study) if not any(file.path.parent.glob(file.path.name))]
    if missing:
        options = " ".join(f"--file {shlex.quote(name)}=PATH" for name in dict.fromkeys(missing))
        raise BadInputError(
            f"{run.folder.name} cannot be repeated without files that it does not hold. Its study.yaml says what each "
            f"is for. Say where they are with: {options}"
        )
    references = [reference for entry in study.schemes or [] for reference in references_of(entry)]
    if references and not runs_code:
        raise BadInputError(
            f"Repeating {run.folder.name} would run its author's code: {', '.join(references)}. Read it under `code` "
            f"in {run.folder / STUDY_FILE}, or get the module from them. If you trust it, add --run-code."
        )
    return study


def compare_runs(earlier: Results, later: Results) -> tuple[bool, str]:
    """Returns whether two runs agree, and the account of it."""
    is_like_hardware = earlier.machine.hardware == later.machine.hardware
    speeds = list(_apart(earlier, later, "metric in ('speedup', 'compile_speedup')", _STARTS))
    causes = list(dict.fromkeys(_causes(earlier, later)))
    figures = [*_accuracy_differences(earlier, later), *(speeds if is_like_hardware else [])]
    unknown = [ours.task for _, ours, theirs in _pairs(earlier, later) if not (ours.digests and theirs.digests)]
    parts = {
        "What was measured is not the same:": causes,
        "These figures differ:": figures,
        "These speeds differ, which is not judged on other hardware:": [] if is_like_hardware else speeds,
        "The setting differs in:": list(_setting_differences(earlier, later)),
        "A run has no digests of these tasks' items, so they may not be the same:": list(dict.fromkeys(unknown)),
    }
    lines = [line for heading, found in parts.items() if found for line in (heading, *(f"  {each}" for each in found))]
    agrees = not (causes or figures)
    is_judged = {"accuracy": earlier.scores, "speed": earlier.blocks and is_like_hardware}
    judged = " and ".join(name for name in is_judged if is_judged[name])
    ending = f"agrees in {judged or 'what ran'}" if agrees else "differs"
    return agrees, "\n".join([*lines, f"{later.run.folder.name}, against {earlier.run.folder.name}: {ending}"])


def _causes(earlier: Results, later: Results) -> Iterator[str]:
    """Yields what keeps the later run from being a repeat: another model, other items, or a variant that failed."""
    for name, content in later.plan.contents.items():
        if earlier.plan.contents.get(name, "") not in ("", content):
            source = later.plan.scheme(name).source.source
            yield f"model: the weights, config or tokenizer of {source} are not those of the earlier run"
    for _, ours, theirs in _pairs(earlier, later):
        common = on_common_items(ours, theirs)
        if not common or len(common.reference.items) < len(theirs.items):
            yield f"items: those of {ours.task} are not the earlier run's"
    for key in earlier.measured:
        if failure := later.failure(key):
            yield f"{key} failed: {failure.reason}"
    if not {*earlier.measured} & {*later.measured}:
        yield "none of its variants ran here"


def _pairs(earlier: Results, later: Results) -> Iterator[tuple[str, TaskScore, TaskScore]]:
    for name, scores in earlier.scores.items():
        for theirs in scores.tasks:
            if name in later.scores and not theirs.is_member and (ours := later.scores[name].task(theirs.task)):
                yield name, ours, theirs


def _accuracy_differences(earlier: Results, later: Results) -> Iterator[str]:
    pairs = [(name, pair) for name, *both in _pairs(earlier, later) if (pair := on_common_items(*both))]
    for name, (ours, theirs) in ((name, pair) for name, pair in pairs if pair.reference.metrics):
        before = leading_metric(theirs)
        if not (after := next((metric for metric in ours.metrics if metric.name == before.name), None)):
            continue
        change, _ = difference(after, before, len(pairs))
        allowed = abs(before.value) * (_CALIBRATING if later.plan.scheme(name).calibration else _ROUNDING)
        is_clear = change.low > allowed or change.high < -allowed
        if is_clear or (math.isnan(change.low) and not abs(change.value) <= allowed):
            yield f"{name}: {before.name} on {ours.task} is {number(after.value)}, and was {number(before.value)}"
    yield from _apart(earlier, later, "metric == 'kl' and not workload.str.contains('/')", _KL, _NOISE_FLOOR)


def _apart(earlier: Results, later: Results, which: str, share: float, least: float = 0) -> Iterator[str]:
    """Describes the figures whose intervals lie further apart than a share of the earlier value, and than `least`."""
    keys = ["scheme", "mode", "workload", "metric"]
    theirs = {tuple(getattr(row, key) for key in keys): row for row in earlier.figures.query(which).itertuples()}
    for row in later.figures.query(which).itertuples():
        old = theirs.get(tuple(getattr(row, key) for key in keys))
        if old and max(row.low - old.high, old.low - row.high) > max(least, share * old.value):
            change = f"is {with_interval(row, row.unit)}, and was {with_interval(old, row.unit)}"
            yield f"{row.scheme} ({row.mode}): {row.metric} on {row.workload} {change}"


def _setting_differences(earlier: Results, later: Results) -> Iterator[str]:
    before, after = earlier.environment, later.environment
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"{name}: {after.get(name, 'none')}, and was {before.get(name, 'none')}"
    then, now = earlier.memory_bandwidth, later.memory_bandwidth
    if then and now and not math.isclose(then, now, rel_tol=_BANDWIDTH):
        yield f"measured memory bandwidth: {number(now / 1e9)} GB/s, and was {number(then / 1e9)} GB/s"
    for scheme in (scheme for scheme in later.plan.schemes if scheme.name in earlier.schemes):
        if scheme.recipe != earlier.plan.scheme(scheme.name).recipe:
            yield f"the recipe of {scheme.name}"
    if lacking := [str(key) for key in earlier.measured if key not in later.measured and not later.failure(key)]:
        yield f"what can run here: not {', '.join(lacking)}"
