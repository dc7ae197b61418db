"""The plan of a study, as planning makes it, a run stores it and the report reads it."""

from typing import Literal

from pydantic import BaseModel

from quantstudy.config.study import Study
from quantstudy.config.tasks import Task
from quantstudy.config.workloads import Workload
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.runs.records import VariantKey, VariantRecord
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.server_spec import Command, ServerSpec, serve_command

Members = list[VariantKey]

USUAL_LIMIT = 200  # where `limit: auto` has nothing to decide
USUAL_REQUESTS = 32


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
    """Digests of all that shapes each result. A stored result is reused only while its keys stay the same."""

    schemes: dict[str, str] = {}
    predictions: dict[str, str] = {}  # by scheme; those with one key are scored once
    timings: dict[str, str] = {}  # by workload
    searches: dict[str, str] = {}
    tasks: dict[str, str] = {}  # by entry

    def shared_with(self, other: "CacheKeys") -> "CacheKeys":
        """The keys that both have, with the same value."""
        return CacheKeys(
            schemes=dict(self.schemes.items() & other.schemes.items()),
            predictions=dict(self.predictions.items() & other.predictions.items()),
            timings=dict(self.timings.items() & other.timings.items()),
            searches=dict(self.searches.items() & other.searches.items()),
            tasks=dict(self.tasks.items() & other.tasks.items()),
        )


class Plan(BaseModel):
    """Everything that a study will do, and all that was decided beforehand."""

    study: Study
    machine: Machine
    schemes: list[Scheme]
    variants: list[Variant]
    workloads: list[Workload]
    groups: list[Group] = []  # those that are left to do
    cache_keys: CacheKeys
    reference: str | None  # None if it cannot run
    context_length: int
    notes: list[str]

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
    def parses_calls(self) -> bool:
        """Whether the reference does, which decides how every server is asked."""
        return self.scheme(self.reference or self.schemes[0].name).settings.parses_calls

    @property
    def untested(self) -> list[str]:
        """What was known beforehand to go untested, as a phrase for each cause."""
        found = self.study.found.untested
        causes = dict.fromkeys(found.values())
        return [f"{', '.join(what for what in found if found[what] == cause)} ({cause})" for cause in causes]

    @property
    def auto_entries(self) -> list[str]:
        """The entries of `tasks` that get items until the budget is decided."""
        return [task.name for task in self.study.tasks if self.limit_of(task) == "auto"]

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
