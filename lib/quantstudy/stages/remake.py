"""Making a run's checkpoint again, on a machine whose cache lacks it."""

from pathlib import Path

from quantstudy.data.calibration import calibration_entries, calibration_revision
from quantstudy.errors import BadInputError
from quantstudy.hardware import detect_machine
from quantstudy.models.checkpoint import download, find_checkpoint
from quantstudy.runs.plan import Plan
from quantstudy.stages.quantize import make_checkpoint


def remake_checkpoint(plan: Plan, name: str) -> Path:
    """Applies the scheme's stored recipe to the same revision of its model and the same calibration text."""
    scheme = plan.scheme(name).model_copy(deep=True)
    weights = scheme.weights
    source = weights.source
    where, revision = (source.source, source.revision) if source.on_hub else (str(source.folder), None)
    weights.source = find_checkpoint(where, revision, lambda _: source.shape)
    changed = ["model"] if weights.source.revision != source.revision else []
    if weights.calibration and weights.calibration_revision != weights.calibration.source:  # once known by name alone
        calibration_entries(weights.calibration)
        if calibration_revision(weights.calibration) != weights.calibration_revision:
            changed.append("calibration text")
    if changed:
        raise BadInputError(
            f"This machine lacks the checkpoint of {name}, and the {' and the '.join(changed)} changed since the "
            "study, so its results would not vouch for a new one. Run the study again."
        )
    print(f"This machine lacks the checkpoint of {name}, so it is made from the run's recipe.", flush=True)
    download(weights.source)
    return make_checkpoint(scheme, plan.model_copy(update={"machine": detect_machine()}), run=None)
