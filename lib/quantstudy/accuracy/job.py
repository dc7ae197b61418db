"""What a stage asks of the evaluator. It is apart from that, since importing lm-eval takes seconds."""

from pathlib import Path

from pydantic import BaseModel

from quantstudy.runs.plan import Plan
from quantstudy.serving.server import Server


class ScoringJob(BaseModel):
    run: Path
    plan: Plan
    servers: list[Server]  # whose schemes are to be scored, in order
    reference: Server | None  # if it is up, to answer the items that the others come to need
    goes_ahead: bool  # the reference will not be up beside every other scheme
    concurrency: int
