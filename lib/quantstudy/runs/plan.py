"""The plan of a study, as planning makes it, a run stores it and the report reads it."""

import math
from typing import Literal

from pydantic import BaseModel

from quantstudy.config.scope import Scope
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload
from quantstudy.errors import BadInputError
from quantstudy.files import digest
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.runs.records import (
    Outcome,
    Profile,
    Quantized,
    RateSearch,
    Rivalry,
    Scores,
    ScoringEnd,
    Stored,
    Texts,
    TimedRounds,
    VariantKey,
    VariantRecord,
)
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import Command, ServerSpec, serve_command

Members = list[VariantKey]

USUAL_LIMIT = 200  # where `limit: auto` has nothing to decide
USUAL_REQUESTS = 32
_CPU_SCORING_CONCURRENCY = 32
_GPU_SCORING_CONCURRENCY = 128


class Variant(VariantRecord):
    """A scheme in a mode: its server's command, or why it cannot run."""

    status: Literal["ready", "skipped"]
    reason: str = ""
    remedy: str = ""
    summary: str
    notes: list[str]
    dtype: str
    group_size: int | None
    load: str
    devices: int
    weight_bytes: int  # estimated, like the next three
    load_peak_bytes: int
    kv_bytes_per_token: int | None = None  # on each device
    kv_cache_tokens: int | None = None
    least_tpot_ms: dict[str, float] = {}  # by workload. These two are physical limits, for a named card
    most_tokens_per_second: dict[str, float] = {}
    server: ServerSpec | None = None

    @property
    def length(self) -> int:
        """The `max_model_len` that it is measured with."""
        assert self.server
        return int(self.server.measuring.flags["max_model_len"])

    @property
    def command(self) -> Command:
        """As it is measured, but for the port, name and GPUs of each start."""
        assert self.server  # a skipped variant has none
        return serve_command(self.server, "measure")


class Group(BaseModel):
    """Variants whose servers are up together."""

    number: int
    repeat: int = 0  # of the whole study, with new starts
    bundle: int = 1  # the first of the groups that run in a row on one machine
    variants: Members
    timed: dict[str, Members] = {}  # by workload
    first_rounds: dict[str, int] = {}  # by workload; above 0 where earlier groups have served some
    only_scores: bool = False  # in a race, before anything is timed

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(key.scheme for key in self.variants))


class CacheKeys(BaseModel):
    """Digests of all that shapes each result. A stored result counts only while its keys stay the same."""

    schemes: dict[str, str] = {}
    predictions: dict[str, str] = {}  # by scheme; those with one key are scored once
    timings: dict[str, str] = {}  # by workload
    searches: dict[str, str] = {}
    tasks: dict[str, str] = {}  # by entry

    def of_variant(self, variant: VariantKey) -> str:
        return digest([variant, self.schemes[variant.scheme]])

    def of_timing(self, workload: str) -> str:
        return digest([workload, self.timings[workload]])

    def of_search(self, variant: VariantKey, workload: str) -> str:
        return digest([self.of_variant(variant), workload, self.searches.get(workload)])

    def of_profile(self, variant: VariantKey, workload: str) -> str:
        return digest([self.of_variant(variant), self.of_timing(workload)])

    def of_score(self, scheme: str, entry: str) -> str:
        """Schemes that predict alike have the same key, and so share their scores."""
        return digest([self.predictions[scheme], entry, self.tasks[entry]])

    def of_checkpoint(self, scheme: str) -> str:
        return digest([scheme, self.predictions[scheme]])

    def of(self, record: Stored) -> str:
        """The key under which a record lies in the run."""
        match record:
            case Outcome():
                return self.of_variant(record.key)
            case TimedRounds():
                return self.of_timing(record.workload)
            case RateSearch():
                return self.of_search(record.key, record.workload)
            case Profile():
                return self.of_profile(record.key, record.workload)
            case Scores():
                return self.of_score(record.scheme, record.tasks[0].entry)
            case Texts():
                return self.of_score(record.scheme, record.task)
            case ScoringEnd():
                return self.predictions[record.scheme]
            case Quantized():
                return self.of_checkpoint(record.scheme)
        raise TypeError(record)


class Plan(Scope):
    """Everything that a study will do, and all that was decided beforehand."""

    schemes: list[Scheme]
    variants: list[Variant]
    groups: list[Group] = []  # those that were left to do when the run was opened
    cache_keys: CacheKeys
    reference: str | None  # None if it cannot run
    context_length: int
    notes: list[str]
    contents: dict[str, str] = {}  # by scheme, a digest of the model's files. Opening the run sets them

    @property
    def model(self) -> Checkpoint:
        return self.schemes[0].source

    @property
    def ready_variants(self) -> Members:
        return [variant.key for variant in self.variants if variant.status == "ready"]

    @property
    def ready_schemes(self) -> list[Scheme]:
        names = {key.scheme for key in self.ready_variants}
        return [scheme for scheme in self.schemes if scheme.name in names]

    @property
    def awaiting_search(self) -> list[Scheme]:
        return [scheme for scheme in self.ready_schemes if scheme.weights.awaits_search and not scheme.is_control]

    def scheme(self, name: str) -> Scheme:
        return next(scheme for scheme in self.schemes if scheme.name == name)

    def variant(self, key: VariantKey) -> Variant:
        return next(variant for variant in self.variants if variant.key == key)

    def predicting_like(self, name: str) -> list[str]:
        """The schemes that share this one's scores, itself included. The control answers for itself."""
        if self.scheme(name).is_control:
            return [name]
        keys = self.cache_keys.predictions
        return [scheme.name for scheme in self.schemes if keys[scheme.name] == keys[name] and not scheme.is_control]

    def workloads_of(self, name: str) -> list[Workload]:
        """The workloads at which the scheme is timed. The speed of a simulated one would be that of its floats."""
        return [] if self.scheme(name).is_simulated else self.workloads

    def fits(self, name: str) -> bool:
        """Whether the scheme is within `max_size`, by the plan's estimate."""
        return any(each.scheme == name and each.weight_bytes <= (self.study.max_size or 0) for each in self.variants)

    @property
    def has_budget_to_decide(self) -> bool:
        if not (self.study.accuracy_budget and self.reference):
            return False
        like_reference = self.predicting_like(self.reference)
        return any(scheme.name not in like_reference for scheme in self.ready_schemes)

    def limit_of(self, task: Task) -> int | Literal["auto"] | None:
        limit = None if task.limit == "off" else task.limit or self.study.limit
        if limit == "auto" and not self.has_budget_to_decide:
            return USUAL_REQUESTS if task.is_requests else USUAL_LIMIT
        return limit

    @property
    def scoring_concurrency(self) -> int:
        """How many answers are generated at once."""
        if self.machine.gpus:
            return _GPU_SCORING_CONCURRENCY
        return max([_CPU_SCORING_CONCURRENCY, *(workload.concurrency for workload in self.workloads)])

    @property
    def parses_calls(self) -> bool:
        """Whether the reference does, which decides how every server is asked."""
        return self.scheme(self.reference or self.schemes[0].name).settings.parses_calls

    @property
    def untested_phrases(self) -> list[str]:
        """What was known beforehand to go untested, as a phrase for each cause."""
        found = self.untested
        causes = dict.fromkeys(found.values())
        return [f"{', '.join(what for what in found if found[what] == cause)} ({cause})" for cause in causes]

    @property
    def auto_entries(self) -> list[str]:
        """The entries of `tasks` that get items until the budget is decided."""
        return [task.name for task in self.tasks if self.limit_of(task) == "auto"]

    @property
    def rivalry(self) -> Rivalry:
        variants = list(map(self.cache_keys.of_variant, self.ready_variants))
        limits = {self.cache_keys.tasks[task.name]: self.limit_of(task) for task in self.tasks}
        return Rivalry(
            budget=self.study.accuracy_budget,
            variants=variants,
            items={key: limit if isinstance(limit, int) else math.inf for key, limit in limits.items()},
            accuracy_seconds=self.study.accuracy_seconds,
        )

    def keeps(self, earlier: Rivalry | None) -> bool:
        """Whether a variant that could not win on those terms surely cannot now."""
        now = self.rivalry
        if not (earlier and earlier.budget == now.budget and earlier.items.keys() == now.items.keys()):
            return False
        has_more_items = any(now.items[key] > earlier.items[key] for key in now.items)
        has_more_time = now.accuracy_seconds > earlier.accuracy_seconds
        return set(earlier.variants) <= set(now.variants) and not (has_more_items or has_more_time)

    def predicts_like_reference(self, name: str) -> bool:
        return self.reference in self.predicting_like(name)

    def staying_up(self, group: Group) -> Members:
        """The group's variants that the next group needs too."""
        for following in self.groups:
            if following.number == group.number + 1 and following.bundle == group.bundle:
                return [key for key in group.variants if key in following.variants]
        return []

    def require_something_to_run(self) -> None:
        if not self.ready_schemes:
            causes = dict.fromkeys(f"  {variant.scheme}: {variant.reason}" for variant in self.variants)
            raise BadInputError("\n".join(["Nothing in this study can run.", *causes]))
