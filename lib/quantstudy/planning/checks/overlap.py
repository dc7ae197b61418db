"""Holding the calibration text against the tasks' own files and the log."""

from collections.abc import Iterator

from quantstudy.accuracy.own_data import read_rows
from quantstudy.config.scope import Scope
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import calibration_entries, is_from_log, is_on_hub
from quantstudy.data.documents import plain_text
from quantstudy.data.log import log_of
from quantstudy.data.overlap import count_shared, flatters
from quantstudy.data.prompts import prompt_of
from quantstudy.planning.incompatibility import Incompatibility
from quantstudy.schemes.scheme import Scheme


def check_overlap(scheme: Scheme, scope: Scope) -> Iterator[Incompatibility]:
    calibration = scheme.calibration
    if not calibration or calibration.source.lower() == BUILTIN or is_on_hub(calibration):
        return
    if scope.study.log and not is_from_log(calibration):
        asked = {turn for entry in calibration_entries(calibration) for turn in prompt_of(entry).user_turns}
        judging = log_of(scope).request_set.items
        shared = sum(asked.issuperset(item.prompt.user_turns) for item in judging)
        if flatters(shared, len(judging)):
            yield Incompatibility(
                f"{calibration.source} holds {shared:,} of the {len(judging):,} requests of the log that judge it.",
                "Leave out `calibration.source`, and a part of the log that never judges will calibrate.",
            )
    for task in (task for task in scope.tasks if task.file):
        rows = read_rows(task)
        shared = count_shared((plain_text(entry.document) for entry in calibration_entries(calibration)), rows)
        if flatters(shared, len(rows)):
            yield Incompatibility(
                f"{shared:,} of the {len(rows):,} items of `{task.name}` share text with {calibration.source}, so "
                "that task would flatter a scheme that is calibrated on it.",
                "Split the text into one file that calibrates and one that judges.",
            )
