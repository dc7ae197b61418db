"""The one live server: for timing, for scoring and for a notebook."""

from pathlib import Path

from pydantic import BaseModel

from quantstudy.runs.records import Proof, VariantKey
from quantstudy.serving.endpoint import Endpoint


class Server(BaseModel):
    """One start of a variant's server. It may not be ready yet, or may have ended."""

    variant: VariantKey
    endpoint: Endpoint
    pid: int  # of its first process, which leads the group of the others
    gpus: tuple[int, ...]
    log: Path
    began: float
    proof: Proof | None = None  # once it has been asked
