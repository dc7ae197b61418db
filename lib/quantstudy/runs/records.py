"""The records that a run stores. A run only ever gains records, and none is changed once it is written.

A change here that an older run cannot satisfy needs a new format and a step in `migrations.py`.
"""

import re
from typing import ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from quantstudy.config.study import MODES, Study
from quantstudy.config.tasks import Budget
from quantstudy.config.workloads import Slo
from quantstudy.models.shape import Table

Stop = Literal["precision", "time", "rounds", "decided"]  # why a timing ended

_PLUGIN_KERNELS = ("PyTorchWNA16LinearKernel", "PyTorchInt4Experts")


class VariantKey(NamedTuple):
    scheme: str
    mode: str

    def __str__(self) -> str:
        return f"{self.scheme} ({self.mode})"

    @property
    def optimization(self) -> int:
        """Orders the modes, from eager to compiled."""
        return MODES.index(self.mode)


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Stored(Record):
    """A record that is a file of its own."""

    kind: ClassVar[str]  # its folder within records/
    group: int = 0  # that measured it
    is_paired: bool = True  # False if the reference had failed, and so could not be measured beside it


class Failure(Record):
    stage: Literal["quantizing", "starting", "proving", "checking", "timing", "scoring", "measuring"]
    error: str  # the first real exception, as it was raised
    meaning: str
    remedy: str
    log: str

    @property
    def reason(self) -> str:
        return f"{self.meaning} While {self.stage}: {self.error}"

    def as_told_of(self, study: Study) -> "Failure":
        return self.without_words() if study.has_private_log else self

    def without_words(self) -> "Failure":
        """The failure with only the kind of its error, whose words can repeat a request or an item."""
        kind, *words = re.split("[:'\"]", self.error, maxsplit=1)
        if not words or self.stage in ("starting", "proving", "checking"):
            return self
        return self.model_copy(update={"error": f"{kind.strip()} (the log has its words, which may be private)"})


class Layer(Record):
    name: str
    is_experts: bool
    parameters: int
    quantized: bool
    kernel: str
    table: Table | None = None  # a table is among the layers only if it is quantized
    is_fixed: bool = False  # the model's code keeps it from any quantizer, as it does routers and convolutions
    tensor: str | None = None  # the kind of torchao's
    weight_bits: int | None = None  # these three are known for compressed-tensors' formats
    group_size: int | None = None
    activation_type: Literal["int", "float"] | None = None  # None if they are not quantized


class Proof(Record):
    """What the live workers say they are running."""

    layers: list[Layer]
    parameters: int
    weight_bytes: int
    draft_bytes: int = 0  # of a draft model, which `weight_bytes` leaves out
    compiled: bool
    cudagraph_mode: str
    graphs_captured: int
    dtype: str
    kv_cache_dtype: str
    kv_cache_tokens: int | None
    kv_cache_bytes: int | None = None  # of all workers
    compile_seconds: float | None = None  # None if nothing was compiled, or it came from the cache
    is_configured_quantized: bool | None = None
    unproved: list[Literal["layers", "size", "mode", "divergence"]] = []  # for lack of a hook in this vLLM

    @property
    def linears(self) -> list[Layer]:
        return [layer for layer in self.layers if not (layer.is_experts or layer.table)]

    @property
    def quantized_share(self) -> float:
        """Of all parameters, embeddings and fused experts included."""
        return sum(layer.parameters for layer in self.layers if layer.quantized) / self.parameters

    @property
    def uses_plugin_kernel(self) -> bool:
        return any(layer.kernel in _PLUGIN_KERNELS for layer in self.layers)

    @property
    def kernel(self) -> str:
        telling = [layer for layer in self.layers if layer.quantized and layer.table != "embeddings"] or self.layers
        return " + ".join(dict.fromkeys(layer.kernel for layer in telling))


class VariantRecord(Record):
    scheme: str
    mode: str

    @property
    def key(self) -> VariantKey:
        return VariantKey(self.scheme, self.mode)


class Continuation(Record):
    prompt: str
    tokens: list[str]


class Check(Record):
    """A short look at whether a mode changed the model."""

    against: str | None  # the scheme's mode that this one was compared with; None for that mode itself
    kl: list[float] = []  # the mean in each passage
    decode_gap: float  # between the log-probabilities of tokens as generated and as read back
    continuations: list[Continuation]


class Outcome(VariantRecord, Stored):
    """How one variant has fared in one group so far. The latest such record counts."""

    kind = "servers"
    repeat: int = 0
    is_finished: bool = False
    start: str | None = None  # which start of its server
    startup_seconds: float | None = None
    proof: Proof | None = None
    check: Check | None = None
    became_steady: bool | None = None
    peak_bytes: int | None = None  # of the workers, by the end of timing
    memory_bandwidth: float | None = None  # bytes/s of one device
    pauses: int = 0  # turns that were taken again, as the study itself had stood still
    deaths: list[Failure] = []  # of its server, after which it was started again
    failure: Failure | None = None


class Block(VariantRecord):
    """One variant's turn at one workload."""

    workload: str
    group: int
    round: int
    repeat: int = 0  # of the whole study, with new starts
    bundle: int = 1  # groups that ran in a row on one machine
    machine: str
    gpus: list[int] = []  # of its server. Formats 1 and 2 stored neither these nor the cores
    cores: str = ""  # on which the server and the client could run, such as 0-7
    start: str  # the name of the server's endpoint, and not a time
    began: float  # seconds since the epoch
    seconds: float
    input_tokens: float  # the mean of its requests
    output_tokens: float
    output_lengths: list[int] = []  # if they differ
    cached_tokens: int = 0  # of the prompts
    rate: float | None = None  # as it was offered
    late_ms: float = 0  # by which the client was behind its schedule, for 1 request in 100
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    cut_prompts: int = 0
    cut_answers: int = 0
    refused: int = 0  # requests that the server would not take, which have no times
    unserved: list[int] = []  # their places
    ttft_ms: list[float]
    e2el_ms: list[float]
    client_cpu_share: float
    preemptions: int
    joules: float | None = None
    other_cpu_seconds: float = 0
    foreign_gpu_processes: int = 0

    @property
    def tpot_ms(self) -> list[float]:
        """Time per output token, after the first."""
        lengths = self.output_lengths or [round(self.output_tokens)] * len(self.ttft_ms)
        return [
            (last - first) / max(1, length - 1)
            for first, last, length in zip(self.ttft_ms, self.e2el_ms, lengths, strict=True)
        ]

    @property
    def prompt_tokens(self) -> float:
        return self.input_tokens * len(self.ttft_ms)

    def count_within(self, slo: Slo) -> int:
        return sum(map(slo.is_met_by, self.ttft_ms, self.tpot_ms))


class Probe(Record):
    rate: float
    requests: int
    within_slo: int
    # Formats 1 and 2 stored none of the rest.
    seconds: float = 0  # after its queue was warm, like all else here
    ttft_ms: list[float] = []  # in order of arrival; infinite for a request that was not served
    tpot_ms: list[float] = []
    in_flight: float = 0  # on average
    growth: float = 0  # of a request's time, in seconds a second
    is_void: bool = False  # the client did not keep its schedule
    confirms: bool = False


class Rivalry(Record):
    """The terms on which a variant was found unable to win. On other terms, that is decided anew."""

    budget: Budget | None
    variants: list[str]  # the key of each
    items: dict[str, float] = {}  # by each task's key, the most that a scheme may answer. More can change its grade
    accuracy_seconds: float = 0


class RateSearch(VariantRecord, Stored):
    kind = "searches"
    workload: str
    saturated_rate: float  # requests/s with the server kept full
    probes: list[Probe] = []
    met: float = 0  # an estimate of the highest rate that meets the SLO
    is_skipped: bool = False  # as the variant could no longer be the cheapest
    rivalry: Rivalry | None = None


class Operator(Record):
    name: str
    seconds: float
    calls: int


class Profile(VariantRecord, Stored):
    kind = "profiles"
    workload: str
    seconds: float  # of all operators
    operators: list[Operator]


class Effort(Record):
    """How long a study asked for its timings to go on."""

    rounds: int
    precision: float | None
    timing_seconds: float

    @classmethod
    def of(cls, study: Study) -> "Effort":
        return cls(rounds=study.rounds, precision=study.precision, timing_seconds=study.timing_seconds)


class TimedRounds(Stored):
    """The rounds that one group served of one workload."""

    kind = "timings"
    workload: str
    repeat: int = 0
    blocks: list[Block]
    stopped_by: Stop = "rounds"
    effort: Effort
    settled: list[VariantKey] = []  # those that left early, as they could not win
    rivalry: Rivalry | None = None
    scheme_keys: dict[str, str] = {}  # a scheme's blocks count only while it has this key


class Metric(Record):
    """An lm-eval metric. Most are a function of sum(numerators) / sum(denominators), and so can be paired by item."""

    name: str
    value: float
    stderr: float | None
    higher_is_better: bool | None
    aggregation: Literal["mean", "perplexity", "bits", "other"]
    numerators: list[float] = []
    denominators: list[float] = []


class Divergence(Record):
    """From the reference, in nats. The lists hold a total for each document."""

    items: list[str] = []  # those that were compared; formats 1 and 2 stored none
    tokens: list[int]
    kl: list[float]
    top1_agreements: list[int]
    median: tuple[float, float, float]  # of single tokens, with its interval
    p99: tuple[float, float, float]


Behaviours = dict[str, list[float | None]]  # by metric, a value for each item that it applies to


class OwnAnswers(Record):
    """What is known of requests that the reference answered. Lists follow the order of the task's `items`."""

    is_users: bool
    asked: int  # with those that the reference refused, which are no items
    covering: int  # how many must be asked before anything passes
    sizes: dict[str, int]  # the conversations of each slice
    slices: list[list[str]]
    alike: list[int]  # how many conversations have the item's very slices
    behaviours: Behaviours = {}  # empty for a scheme that was ruled out before it generated
    reference_behaviours: Behaviours = {}
    other_prompts: int = 0  # that this server rendered otherwise than the reference's
    ended: int = 0  # answers that the reference ended by itself
    would_not_end: int = 0  # those of them that this model would hardly have ended there

    @property
    def has_generated_all(self) -> bool:
        """While its KL is undecided, a scheme reads further requests and does not answer them."""
        return bool(self.behaviours) and None not in self.behaviours["refusal_rate"]


class TaskScore(Record):
    """One lm-eval task or group, or one set of requests. Each metric's lists follow the order of `items`."""

    task: str
    entry: str  # of `tasks`
    is_member: bool = False  # of a group that has a score of its own
    items: list[str]
    digests: list[str] = []  # of each item's content; formats 1 and 2 stored none
    headline: str | None = None  # the metric that the study named
    available: int | None = None  # the items that the task has; format 1 did not store it
    newly_scored: int | None = None  # in the latest pass, which found the others' answers stored
    looks: int = 1  # at how many sizes the budget may be judged, all of which its intervals allow for
    in_windows: bool = False  # its items are pieces of the task's long documents
    seconds: float = 0  # over all passes
    tokens: int | None = None  # that its items have, prompts included
    metrics: list[Metric]
    version: str | None = None  # lm-eval's, of the task; formats 1 and 2 stored none
    num_fewshot: int | None
    chat_template: bool
    truncated_prompts: int = 0
    cut_off_answers: int = 0
    answer_tokens: float | None = None  # the mean
    thinking_tokens: list[int] = []  # for each item, if the model thought at all
    divergence: Divergence | None = None
    own: OwnAnswers | None = None

    @property
    def asked(self) -> int:
        """How many items were put to the model, with the requests that the reference refused."""
        return self.own.asked if self.own else len(self.items)


class Scores(VariantRecord, Stored):
    """A scheme's scores, and the mode of the server that answered. A stored one holds one pass over one task."""

    kind = "scores"
    context_length: int
    add_bos: bool
    tasks: list[TaskScore]

    def task(self, name: str) -> TaskScore | None:
        return next((task for task in self.tasks if task.task == name), None)


class ScoringEnd(Stored):
    """That a scheme was scored as far as one study wanted."""

    kind = "endings"
    scheme: str
    limits: dict[str, int | Literal["auto"] | None]  # by each task's key. None is every item
    recovery: float | None  # these three are what `auto` went on until
    kl: float | None
    seconds: float
    went_ahead: bool = False  # the reference answered all that others might need, as it would not be up beside them
    fitted: bool = False  # it was within `max_size`, and so went on to size its loss whatever its grade


class Texts(Stored):
    """The requests and answers behind a scheme's score on one set of requests."""

    kind = "texts"
    scheme: str
    task: str
    items: dict[str, dict[str, str | None]]


class Quantized(Stored):
    kind = "checkpoints"
    scheme: str
    seconds: float | None = None  # None if no checkpoint was needed
    from_cache: bool = False
    digest: str | None = None  # of the checkpoint's files
    failure: Failure | None = None


KINDS = (Outcome, TimedRounds, RateSearch, Profile, Scores, ScoringEnd, Texts, Quantized)
