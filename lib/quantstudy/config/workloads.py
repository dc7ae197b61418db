"""What is timed: the entries of `workloads`, and the single workloads that their lists sweep over."""

import itertools
import math
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from quantstudy.config.fields import (
    AUTO,
    Count,
    Name,
    Numbers,
    Numeric,
    OptionalCount,
    OptionalPositive,
    OptionalText,
    OrOff,
    Positive,
    Section,
)

MAX_WORKLOADS = 200
MAX_REQUESTS = 100_000  # in one block

_RANDOM_PROMPT_TOKENS = 128
_OWN_PROMPT_TOKENS = 1024
_ARRIVAL_SECONDS = 5
_FEWEST_ARRIVALS = 10
_MOST_ARRIVALS_IN_FLIGHT = 256
_SWEPT = {"input_tokens": "in", "output_tokens": "out", "concurrency": "c", "rate": "r"}

Counts = Annotated[Annotated[list[Count], Field(min_length=1)] | None, Numbers]


class Slo(Section):
    """A service-level objective: this percentile of requests is within every limit."""

    ttft_ms: OptionalPositive = None
    tpot_ms: OptionalPositive = None
    percentile: Annotated[float, Field(ge=50, lt=100), Numeric] = 95
    search: bool = True
    search_seconds: Positive = 20

    @model_validator(mode="after")
    def _sets_a_limit(self) -> Self:
        if not (self.ttft_ms or self.tpot_ms):
            raise ValueError("needs `ttft_ms` or `tpot_ms`")
        return self

    def is_met_by(self, ttft_ms: float, tpot_ms: float) -> bool:
        return ttft_ms <= (self.ttft_ms or math.inf) and tpot_ms <= (self.tpot_ms or math.inf)

    def describe(self) -> str:
        limits = [f"{name} {limit:g} ms" for name, limit in [("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)] if limit]
        return f"{self.percentile:g}% of requests within {' and '.join(limits)}"


class Workload(BaseModel):
    name: str
    entry: str  # the name that the user gave
    input_tokens: int  # with `prompts`, the most
    output_tokens: int
    concurrency: int  # with a `rate`, the most
    rate: float | None = None
    requests: int
    prompts: str | None = None
    slo: Slo | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def is_single_user(self) -> bool:
        return self.concurrency == 1 and not self.rate

    @property
    def shape(self) -> tuple[int, int, str | None]:
        """The lengths and the prompts. Workloads of one shape differ in load alone."""
        return self.input_tokens, self.output_tokens, self.prompts

    def describe(self) -> str:
        prompts = f"your prompts of up to {self.input_tokens}" if self.prompts else self.input_tokens
        load = f"{self.rate:g} requests/s at random" if self.rate else f"{self.concurrency} at a time"
        return f"{prompts} tokens in, {self.output_tokens} out, {load}"


class WorkloadEntry(Section):
    """One line of `workloads`, as the user wrote it."""

    name: Name
    input_tokens: Counts = None
    # Time per output token needs a second token.
    output_tokens: Annotated[list[Annotated[Count, Field(ge=2)]], Field(min_length=1), Numbers] = [32]
    concurrency: Counts = None
    rate: Annotated[Annotated[list[Positive], Field(min_length=1)] | None, Numbers] = None
    requests: OptionalCount = None
    prompts: OptionalText = None
    slo: Annotated[Slo | None, OrOff] = None
    by_device: SkipJsonSchema[bool] = False  # `auto`, which the plan replaces with workloads that suit the machine

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"name": AUTO, "by_device": True} if text.lower() == AUTO else text

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if math.prod(len(getattr(self, key) or [0]) for key in _SWEPT) > MAX_WORKLOADS:
            raise ValueError(f"its lists make more than {MAX_WORKLOADS} workloads, the limit; shorten them")
        for workload in self.sweep():
            if workload.requests < workload.concurrency and not workload.rate:
                raise ValueError(
                    f"{workload.requests} requests cannot fill a concurrency of {workload.concurrency}; ask for more"
                )
            if workload.requests > MAX_REQUESTS:
                raise ValueError(f"a block holds at most {MAX_REQUESTS:,} requests; lower `requests`")
        return self

    def sweep(self, slo: Slo | None = None) -> list[Workload]:
        """One workload for each combination of the listed values. `slo` is the study's."""
        usual_tokens = _OWN_PROMPT_TOKENS if self.prompts else _RANDOM_PROMPT_TOKENS
        lists = {key: getattr(self, key) or [None] for key in _SWEPT}
        workloads = []
        for values in itertools.product(*lists.values()):
            input_tokens, output_tokens, concurrency, rate = values
            marks = [f"{_SWEPT[key]}{value:g}" for key, value in zip(lists, values, strict=True) if len(lists[key]) > 1]
            if rate:
                requests = self.requests or max(_FEWEST_ARRIVALS, math.ceil(rate * _ARRIVAL_SECONDS))
                concurrency = concurrency or min(requests, _MOST_ARRIVALS_IN_FLIGHT)
            else:
                concurrency = concurrency or 1
                requests = self.requests or 2 * concurrency
            workloads.append(
                Workload(
                    name="-".join([self.name, *marks]),
                    entry=self.name,
                    input_tokens=input_tokens or usual_tokens,
                    output_tokens=output_tokens,
                    concurrency=concurrency,
                    rate=rate,
                    requests=requests,
                    prompts=self.prompts,
                    slo=self.slo or slo,
                )
            )
        return workloads


def searched_workloads(workloads: list[Workload]) -> list[Workload]:
    """The workloads whose highest rate is searched for.

    That rate does not depend on a workload's own load, so the first of each shape and SLO stands for all.
    """
    firsts: dict[object, Workload] = {}
    for workload in workloads:
        if workload.slo and workload.slo.search:
            firsts.setdefault((workload.shape, workload.slo), workload)
    return list(firsts.values())


def profiled_workloads(workloads: list[Workload]) -> list[Workload]:
    """The workloads that are profiled: the lightest and the heaviest."""
    ordered = sorted(workloads, key=lambda workload: (workload.concurrency, workload.total_tokens))
    if len(ordered) < 2:
        return ordered
    return [ordered[0], ordered[-1]]
