"""Which of a group's servers are to be scored, and in which order."""

from quantstudy.runs.done import Done
from quantstudy.runs.records import VariantKey
from quantstudy.stages.measure import Measurement


def unscored_servers(measurement: Measurement) -> list[VariantKey]:
    """One live server of each model that has items left to answer. The reference comes first."""
    plan = measurement.plan
    done = Done(scores=measurement.run.scores().values())
    reference = reference_server(measurement)
    waiting = []
    covered: set[str] = set()
    for key in sorted(measurement.servers, key=lambda key: key != reference):
        has_work = done.unscored(key.scheme, plan) or (key == reference and has_to_go_ahead(measurement, done))
        if has_work and key.scheme not in covered:
            waiting.append(key)
            covered.update(plan.predicting_like(key.scheme))
    return waiting


def reference_server(measurement: Measurement) -> VariantKey | None:
    plan = measurement.plan
    like_reference = plan.predicting_like(plan.reference) if plan.reference else []
    return next((key for key in measurement.servers if key.scheme in like_reference), None)


def has_to_go_ahead(measurement: Measurement, done: Done) -> bool:
    """Whether the reference must answer now what schemes will need that are scored when it is down."""
    plan = measurement.plan
    if not (plan.reference and plan.auto_entries):
        return False
    scores = done.scores_for(plan.reference, plan)
    if scores and scores.goal and scores.goal.went_ahead and not done.unscored(plan.reference, plan):
        return False
    without_it = [group for group in plan.groups if plan.reference not in group.schemes]
    return any(done.unscored(name, plan) for group in without_it for name in group.schemes)
