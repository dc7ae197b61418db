"""Holding the calibration text against the tasks' own files."""

from collections.abc import Iterator

from quantstudy.accuracy.own_data import read_rows
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import calibration_entries, is_on_hub
from quantstudy.data.documents import plain_text
from quantstudy.data.overlap import count_shared, flatters
from quantstudy.planning.incompatibility import Incompatibility
from quantstudy.schemes.scheme import Scheme


def check_overlap(scheme: Scheme, study: Study) -> Iterator[Incompatibility]:
    calibration = scheme.calibration
    if not calibration or calibration.source.lower() == BUILTIN or is_on_hub(calibration):
        return
    for task in (task for task in study.tasks if task.file):
        rows = read_rows(task)
        shared = count_shared((plain_text(entry.document) for entry in calibration_entries(calibration)), rows)
        if flatters(shared, len(rows)):
            yield Incompatibility(
                f"{shared:,} of the {len(rows):,} items of `{task.name}` share text with {calibration.source}, so "
                "that task would flatter a scheme that is calibrated on it.",
                "Split the text into one file that calibrates and one that judges.",
            )
