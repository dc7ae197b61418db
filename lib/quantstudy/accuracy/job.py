"""What a stage asks of the evaluator. It is apart from that, since importing lm-eval takes seconds."""

from pathlib import Path

from pydantic import BaseModel

from quantstudy.runs.plan import Plan
from quantstudy.runs.records import VariantKey
from quantstudy.serving.endpoint import Endpoint


class ScoredServer(BaseModel):
    """A live server that answers for its scheme."""

    key: VariantKey
    endpoint: Endpoint
    pid: int
    log: Path
    gpus: list[int]
    length: int  # its `max_model_len`
    gives_divergence: bool


class ScoringJob(BaseModel):
    run: Path
    plan: Plan
    servers: list[ScoredServer]  # whose schemes are to be scored, in order
    reference: ScoredServer | None  # if it is up, to answer the items that the others come to need
    goes_ahead: bool  # the reference will not be up beside every other scheme
    concurrency: int
