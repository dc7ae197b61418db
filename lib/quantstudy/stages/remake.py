"""Making a run's checkpoint again, on a machine whose cache lacks it."""

from pathlib import Path

from quantstudy.data.calibration import calibration_revision
from quantstudy.hardware import detect_machine
from quantstudy.models.checkpoint import download, find_checkpoint
from quantstudy.runs.plan import Plan
from quantstudy.stages.quantize import make_checkpoint


def remake_checkpoint(plan: Plan, name: str) -> Path:
    """Applies the scheme's stored recipe to the same revision of its model, and says what else may differ."""
    scheme = plan.scheme(name).model_copy(deep=True)
    weights = scheme.weights
    source = weights.source
    weights.source = find_checkpoint(source.source, source.revision if source.on_hub else None, lambda _: source.shape)
    changed = ["model"] if weights.source.revision != source.revision else []
    if weights.calibration and calibration_revision(weights.calibration) != weights.calibration_revision:
        weights.calibration_revision = calibration_revision(weights.calibration)
        changed.append("calibration text")
    if changed:
        print(f"Warning: the {' and the '.join(changed)} changed since the study, so its scores may not hold.")
    print(f"This machine lacks the checkpoint of {name}, so it is made from the run's recipe.", flush=True)
    download(weights.source)
    return make_checkpoint(scheme, plan.model_copy(update={"machine": detect_machine()}), run=None)
