"""Holding the calibration text against the tasks' own files."""

from quantstudy.accuracy.own_data import read_rows
from quantstudy.config.study import Study
from quantstudy.config.tasks import BUILTIN
from quantstudy.data.calibration import calibration_documents, is_on_hub
from quantstudy.data.documents import plain_text
from quantstudy.data.overlap import count_shared
from quantstudy.schemes.scheme import Scheme


def overlap_notes(study: Study, schemes: list[Scheme]) -> list[str]:
    """A note for each of the user's calibration files that holds items of one of their tasks."""
    calibrations = {scheme.calibration.source: scheme.calibration for scheme in schemes if scheme.calibration}
    own = [own for own in calibrations.values() if own.source.lower() != BUILTIN and not is_on_hub(own)]
    notes = []
    for calibration in own:
        for task in (task for task in study.tasks if task.file):
            rows = read_rows(task)
            shared = count_shared(map(plain_text, calibration_documents(calibration)), rows)
            if shared:
                notes.append(
                    f"{shared:,} of the {len(rows):,} items of `{task.name}` share text with {calibration.source}, "
                    "which flatters the schemes that are calibrated on it. Keep the two apart."
                )
    return notes
