"""What is timed: the entries of `workloads`, and the single workloads that their lists sweep over."""

import itertools
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from quantstudy.config.fields import (
    AS_THE_STUDY,
    AUTO,
    OFF,
    Count,
    CountOrZero,
    Name,
    NamesFile,
    Numbers,
    Numeric,
    OptionalCount,
    OptionalPositive,
    OptionalText,
    OrOff,
    Positive,
    Section,
    Word,
    off_or_unset,
)
from quantstudy.config.tasks import LOG

MAX_WORKLOADS = 200
MAX_REQUESTS = 100_000  # in one block
MAX_BLOCK_TOKENS = 10**9

_RANDOM_PROMPT_TOKENS = 128
_OWN_PROMPT_TOKENS = 1024
_OUTPUT_TOKENS = 32
_ARRIVAL_SECONDS = 5
_ARRIVAL_SECONDS_PER_TOKEN = 0.12  # four times as long as an answer at 30 ms a token, so that the load is mostly steady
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


class RequestSource(BaseModel):
    """The keys that say what a workload's requests are. An entry passes them on to each workload that it sweeps."""

    min_input_tokens: OptionalCount = None  # lengths are then drawn evenly, up to `input_tokens`
    min_output_tokens: Annotated[Annotated[Count, Field(ge=2)] | None, OrOff] = None
    prefix_tokens: CountOrZero = 0
    prefixes: Count = 1
    prompts: Annotated[OptionalText, NamesFile("requests")] = None
    trace: Annotated[OptionalText, NamesFile("trace")] = None
    from_log: bool = False
    by_turn: bool = False
    prefix_cache: bool = False
    sampling: Annotated[Literal["greedy", "own"], Word] = "greedy"
    real_text: bool = False
    time_unit: Annotated[Literal["s", "ms", "us", "ns"] | None, Word] = None
    time_column: OptionalText = None
    hashed_tokens: OptionalCount = None
    own_output_lengths: bool = False  # the plan sets it if the file has them, with `output_tokens` as the most
    assumes_output_lengths: SkipJsonSchema[bool] = False  # the plan sets it if a log lacks most of them
    usual_input_tokens: OptionalPositive = None  # the means of its file, which the plan sets too
    usual_output_tokens: OptionalPositive = None


class Workload(RequestSource):
    name: str
    entry: str  # the name that the user gave
    input_tokens: int  # with `prompts`, the most
    output_tokens: int
    concurrency: int  # with a `rate`, the most
    rate: float | None = None
    requests: int
    slo: Slo | None = None
    is_capped: bool = False  # at a `rate`: whether `concurrency` binds, or only sizes the server
    is_billed: bool = False
    is_probe: bool = False  # of a search for the highest rate, which takes its file's busy period
    # For a probe: the requests that only warm it up, and how many of the others may miss before no more are sent.
    patience: tuple[int, int] | None = Field(default=None, exclude=True)

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that shape this workload's timings, apart from its files."""
        of_files = {"prompts", "trace", "time_column", "time_unit", "usual_input_tokens", "usual_output_tokens"}
        return self.model_dump(exclude={"slo", "entry", "is_billed", "assumes_output_lengths", *of_files})

    @property
    def uses_prefix_cache(self) -> bool:
        return self.prefix_cache or self.by_turn or self.from_log or self.prefix_tokens > 0

    @property
    def mean_output_tokens(self) -> float:
        middle = (self.output_tokens + (self.min_output_tokens or self.output_tokens)) / 2
        return min(middle, self.usual_output_tokens or middle)

    @property
    def mean_input_tokens(self) -> float:
        middle = (self.input_tokens + (self.min_input_tokens or self.input_tokens)) / 2
        return min(middle, self.usual_input_tokens or middle)

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def tokens_in_flight(self) -> int:
        """The tokens that one of many concurrent requests holds. Not all of a file's requests are its longest."""
        if not self.usual_input_tokens:
            return self.total_tokens
        usual = 2 * (self.mean_input_tokens + self.mean_output_tokens) + self.total_tokens / self.concurrency
        return min(self.total_tokens, math.ceil(usual))

    @property
    def is_single_user(self) -> bool:
        return self.concurrency == 1 and not self.rate

    @property
    def shape(self) -> tuple[object, ...]:
        """The lengths and the prompts. Workloads of one shape differ in load alone."""
        of_load = {"name", "entry", "concurrency", "rate", "requests", "slo", "is_capped"}
        return tuple(self.model_dump(exclude=of_load).values())

    @property
    def weight(self) -> tuple[float, float, str]:
        """Orders workloads by their load, whatever order they were written in."""
        return self.concurrency, self.mean_input_tokens + self.mean_output_tokens, self.name

    def describe(self) -> str:
        tokens_in = " to ".join(str(end) for end in (self.min_input_tokens, self.input_tokens) if end)
        tokens_out = " to ".join(str(end) for end in (self.min_output_tokens, self.output_tokens) if end)
        sources = {"trace": self.trace, "requests": self.from_log, "turns": self.by_turn, "prompts": self.prompts}
        if source := next((name for name, is_used in sources.items() if is_used), None):
            tokens_in = f"your {source} of up to {tokens_in}"
        answers = f"up to {tokens_out} out as recorded" if self.own_output_lengths else f"{tokens_out} out"
        if self.assumes_output_lengths:
            answers = f"an assumed {self.mean_output_tokens:.0f} out"
        among = f", one of {self.prefixes} prefixes" if self.prefixes > 1 else ""
        shared = f" ({self.prefix_tokens} shared{among})" if self.prefix_tokens else ""
        arrivals = "on average" if self.trace else "at random"
        load = f"{self.rate:.4g} requests/s {arrivals}" if self.rate else f"{self.concurrency} at a time"
        return f"{tokens_in} tokens in{shared}, {answers}, {load}"


def _as_slo(value: Any, info: ValidationInfo) -> Any:
    """Checks a workload's SLO by itself, so that a mistake gets one message and not one for each form."""
    value = off_or_unset(value, info)
    return value if value in (OFF, None) else Slo.model_validate(value, context=info.context)


class WorkloadEntry(Section, RequestSource):
    """One line of `workloads`, as the user wrote it."""

    name: Name
    input_tokens: Counts = None
    # Time per output token needs a second token.
    output_tokens: Annotated[Annotated[list[Annotated[Count, Field(ge=2)]], Field(min_length=1)] | None, Numbers] = None
    concurrency: Counts = None
    rate: Annotated[Annotated[list[Positive], Field(min_length=1)] | None, Numbers] = None
    requests: OptionalCount = None
    slo: Annotated[Slo | Literal["off"] | None, BeforeValidator(_as_slo)] = AS_THE_STUDY
    by_device: SkipJsonSchema[bool] = False  # `auto`, which the plan replaces with workloads that suit the machine

    @classmethod
    def from_text(cls, text: str) -> Any:
        if text.lower() == LOG:
            return {"name": LOG, "from_log": True}
        return {"name": AUTO, "by_device": True} if text.lower() == AUTO else text

    @classmethod
    def complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Reads a range of lengths, `100-400` or `{min: 100, max: 400}`, as its two ends."""
        for key in ("input_tokens", "output_tokens"):
            value = values.get(key)
            if isinstance(value, dict) and value.keys() == {"min", "max"}:
                values |= {f"min_{key}": value["min"], key: value["max"]}
            elif isinstance(value, str) and (ends := re.fullmatch(r"(\d+) ?(?:-|–|\.\.|to) ?(\d+)", value.strip())):
                values |= {f"min_{key}": ends[1], key: ends[2]}
        return values

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        is_made_up = self.min_input_tokens or self.prefix_tokens
        if sum(map(bool, [self.prompts, self.trace, self.from_log, is_made_up])) > 1:
            raise ValueError(
                "`prompts`, `trace`, `from_log`, and a range or `prefix_tokens` each say what is sent; keep one. For "
                "the prefixes that your own prompts share, set `prefix_cache: true`"
            )
        if self.by_turn and not self.prompts:
            raise ValueError("`by_turn` replays conversations; name their file as `prompts`")
        if self.prefixes > 1 and not self.prefix_tokens:
            raise ValueError("`prefixes` has no effect without `prefix_tokens`; add that")
        return self

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if math.prod(len(getattr(self, key) or [0]) for key in _SWEPT) > MAX_WORKLOADS:
            raise ValueError(f"its lists make more than {MAX_WORKLOADS} workloads, the limit; shorten them")
        for workload in self.sweep():
            if workload.requests < workload.concurrency and not workload.rate:
                raise ValueError(f"its requests cannot fill a concurrency of {workload.concurrency}; ask for more")
            if workload.prefix_tokens >= (workload.min_input_tokens or workload.input_tokens):
                raise ValueError("`prefix_tokens` counts within `input_tokens`, so it must be less; lower it")
            is_reversed = (workload.min_input_tokens or 0) > workload.input_tokens
            if is_reversed or (workload.min_output_tokens or 0) > workload.output_tokens:
                raise ValueError("a range of lengths goes from the least to the most; turn it round")
            if workload.requests > MAX_REQUESTS:
                raise ValueError(f"a block holds at most {MAX_REQUESTS:,} requests; lower `requests` or `rate`")
            tokens = workload.requests * workload.input_tokens + workload.prefixes * workload.prefix_tokens
            if tokens > MAX_BLOCK_TOKENS:
                raise ValueError(f"a block's prompts and prefixes hold at most {MAX_BLOCK_TOKENS:,} tokens; send fewer")
        return self

    def sweep(self, slo: Slo | None = None) -> list[Workload]:
        """One workload for each combination of the listed values. `slo` is the study's."""
        usual_tokens = _OWN_PROMPT_TOKENS if self.prompts else _RANDOM_PROMPT_TOKENS
        lists = {key: getattr(self, key) or [None] for key in _SWEPT}
        workloads = []
        for values in itertools.product(*lists.values()):
            input_tokens, output_tokens, concurrency, rate = values
            marks = [f"{_SWEPT[key]}{value:g}" for key, value in zip(lists, values, strict=True) if len(lists[key]) > 1]
            output_tokens = output_tokens or _OUTPUT_TOKENS
            is_capped = bool(rate and concurrency)
            if rate:
                seconds = max(_ARRIVAL_SECONDS, _ARRIVAL_SECONDS_PER_TOKEN * output_tokens)
                requests = self.requests or max(_FEWEST_ARRIVALS, math.ceil(rate * seconds))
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
                    is_capped=is_capped,
                    slo=None if self.slo == OFF else self.slo or slo,
                    **self.model_dump(include=set(RequestSource.model_fields)),
                )
            )
        return workloads


def searched_workloads(workloads: list[Workload]) -> list[Workload]:
    """The workloads whose highest rate is searched for.

    That rate does not depend on a workload's own load, so the heaviest of each shape and SLO stands for all. A bill
    without an SLO needs the rate at which the queue stays bounded.
    """
    with_slo = {workload.shape for workload in workloads if workload.slo}
    found = {
        (workload.shape, workload.slo): workload
        for workload in sorted(workloads, key=lambda workload: (not workload.rate, workload.weight))
        if (workload.slo.search if workload.slo else workload.is_billed and workload.shape not in with_slo)
    }
    return sorted(found.values(), key=lambda workload: workload.name)


def profiled_workloads(workloads: list[Workload]) -> list[Workload]:
    """The workloads that are profiled: the lightest and the heaviest."""
    ordered = sorted(workloads, key=lambda workload: (workload.concurrency, workload.total_tokens))
    return [ordered[0], ordered[-1]] if len(ordered) > 2 else ordered
