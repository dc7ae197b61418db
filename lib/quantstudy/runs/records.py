"""What a run stores. A change here that an older run cannot satisfy needs a new format version and a migration."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict


class VariantKey(NamedTuple):
    scheme: str
    mode: str

    def __str__(self) -> str:
        return f"{self.scheme} ({self.mode})"


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Failure(Record):
    stage: Literal["quantizing", "starting", "proving", "timing", "scoring", "measuring"]
    error: str  # the first real exception, as it was raised
    meaning: str
    remedy: str
    log: str

    @property
    def reason(self) -> str:
        return f"{self.meaning} While {self.stage}: {self.error}"


class Layer(Record):
    name: str
    is_experts: bool
    parameters: int
    quantized: bool
    kernel: str


class Proof(Record):
    """What the live workers say they are running."""

    layers: list[Layer]
    parameters: int
    weight_bytes: int
    compiled: bool
    cudagraph_mode: str
    graphs_captured: int
    dtype: str
    kv_cache_dtype: str
    kv_cache_tokens: int | None

    @property
    def linears(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.is_experts]

    @property
    def quantized_share(self) -> float:
        """Of all parameters, embeddings and fused experts included."""
        return sum(layer.parameters for layer in self.layers if layer.quantized) / self.parameters

    @property
    def kernel(self) -> str:
        telling = [layer for layer in self.layers if layer.quantized] or self.layers
        return " + ".join(dict.fromkeys(layer.kernel for layer in telling))


class VariantRecord(Record):
    scheme: str
    mode: str

    @property
    def key(self) -> VariantKey:
        return VariantKey(self.scheme, self.mode)


class Outcome(VariantRecord):
    """How one variant fared in one group."""

    start: str | None = None  # which start of its server
    startup_seconds: float | None = None
    proof: Proof | None = None
    peak_bytes: int | None = None  # of the workers, by the end of timing
    failure: Failure | None = None


class Block(VariantRecord):
    """One variant's turn at one workload."""

    workload: str
    group: int
    round: int
    machine: str
    start: str
    began: float  # seconds since the epoch
    seconds: float
    input_tokens: int  # of each request
    output_tokens: int
    ttft_ms: list[float]
    e2el_ms: list[float]
    client_cpu_share: float
    preemptions: int
    joules: float | None = None
    other_cpu_seconds: float = 0
    foreign_gpu_processes: int = 0


class GroupResult(Record):
    number: int
    outcomes: list[Outcome]
    blocks: list[Block]


class Metric(Record):
    """An lm-eval metric. Most are a function of sum(numerators) / sum(denominators), and so can be paired by item."""

    name: str
    value: float
    stderr: float | None
    higher_is_better: bool | None
    aggregation: Literal["mean", "perplexity", "bits", "other"]
    numerators: list[float] = []
    denominators: list[float] = []


class TaskScore(Record):
    task: str
    items: list[str]
    metrics: list[Metric]
    num_fewshot: int | None
    chat_template: bool
    truncated_prompts: int = 0
    cut_off_answers: int = 0


class Scores(VariantRecord):
    """A scheme's accuracy, and the mode of the server that answered."""

    context_length: int
    add_bos: bool
    tasks: list[TaskScore]


class Quantized(Record):
    scheme: str
    seconds: float | None = None  # None if no checkpoint was needed
    failure: Failure | None = None
