"""What a stage asks of the evaluator. It is apart from that, since importing lm-eval takes seconds."""

from pathlib import Path

from pydantic import BaseModel

from quantstudy.accuracy.answers import sketch_folder
from quantstudy.accuracy.passages import Sketches
from quantstudy.runs.folder import Run
from quantstudy.runs.plan import Plan
from quantstudy.serving.server import Server


class ScoringJob(BaseModel):
    run: Path
    plan: Plan
    servers: list[Server]  # whose schemes are to be scored, in order
    reference: Server | None  # if it is up, to answer the items that the others come to need
    goes_ahead: bool  # the reference will not be up beside every other scheme
    concurrency: int


def sketches_for(run: Run, plan: Plan, server: Server, entry: str) -> Sketches | None:
    """None if this server's predictions cannot be compared with the reference's."""
    scheme = server.variant.scheme
    if not plan.reference or (server.proof and "divergence" in server.proof.unproved):
        return None
    if len({plan.scheme(name).source.shape.vocabulary for name in (scheme, plan.reference)}) > 1:
        return None
    return Sketches(sketch_folder(run, plan, entry), writes=plan.reference in plan.predicting_like(scheme))
