"""A scheme is an entry of `schemes` once every choice has been made for one model on one machine."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from quantstudy.cache import cache_folder
from quantstudy.config.study import Calibration, SchemeEntry
from quantstudy.files import digest, file_name
from quantstudy.models.checkpoint import Checkpoint, bits_of, format_of, group_size_of
from quantstudy.models.shape import Footprint, Linear, dtype_bytes
from quantstudy.redaction import fingerprinted
from quantstudy.schemes.recipes import Format
from quantstudy.schemes.search import Search
from quantstudy.schemes.server_spec import Settings
from quantstudy.versions import METHOD, installed_version


class Packing(BaseModel):
    """How quantized values are laid out, which decides their size and the kernels that can read them."""

    in_int32: bool = False  # several small integers in each, as AWQ and GPTQ store them
    tile_width: int = 1  # a layer's inputs are padded to a multiple of this
    needs_plugin: bool = False  # torchao reads its config only with quantstudy's plugin

    @classmethod
    def of_checkpoint(cls, quantization: dict[str, Any]) -> "Packing":
        """The packing that a checkpoint's `quantization_config` describes."""
        is_awq_or_gptq = format_of(quantization) in ("awq", "gptq")
        return cls(in_int32=is_awq_or_gptq or quantization.get("format") == "pack-quantized")


class Reach(BaseModel):
    """What the quantizing library says that a recipe will do."""

    bits: dict[str, float] | None = None  # of a weight with its scales, for each layer that is quantized
    config: dict[str, Any] | None = None  # the checkpoint's `quantization_config`
    parameters_by_bits: dict[float, int] | None = None  # the quantized ones, in the layers that vLLM builds
    tensors: dict[str, str] = {}  # the kind of torchao's tensor in each layer, as the proof describes it
    function_format: Format | None = None  # in which the codes of a user's function are packed
    simulated_because: str = ""  # why a user's method has no format, so that its result is served as floats


class Part(BaseModel):
    """The layers to which a torchao config gives one of its configs."""

    config: dict[str, Any]
    layers: list[str]


class Weights(BaseModel):
    """A model as it is, or a recipe for quantizing it, with every choice made."""

    source: Checkpoint
    method: str | None = None  # its entry in the catalogue
    load: Literal["as-is", "on-the-fly", "checkpoint"] = "as-is"
    library: str | None = None  # that quantizes it, by its name in the catalogue
    recipe: dict[str, Any] | None = None
    code: dict[str, str] = {}  # of the user's function or modifiers, by file
    bits: float | None = None
    group_size: int | None = None
    packing: Packing = Packing()
    ignore: list[str] = []
    is_rotated: bool = False
    search: Search | None = None  # for mixed precision
    parts: list[Part] = []  # for torchao
    reach: Reach = Reach()
    calibration: Calibration | None = None
    calibration_revision: str | None = None  # changes when the calibration text does
    seed: int = 0
    add_bos: bool | None = None  # to each calibration sample; None leaves it to the tokenizer
    dtype: str
    working_dtype: str  # while calibrating
    trust_remote_code: bool

    @property
    def unquantized_bytes(self) -> int:
        return self.source.shape.parameters * dtype_bytes(self.dtype)

    @property
    def stored_format(self) -> str | None:
        """A given checkpoint's quantization format, or else the library that quantizes the model."""
        given = self.source.quantization
        return format_of(given) if given else self.library

    @property
    def stored_bits(self) -> float | None:
        """The bits of each quantized weight, by a given checkpoint's config or else by the catalogue."""
        given = self.source.quantization
        return bits_of(given) if given else self.bits

    @property
    def stored_group_size(self) -> int | None:
        """How many weights share a scale, by a given checkpoint's config or else by the plan."""
        given = self.source.quantization
        return group_size_of(given) if given else self.group_size

    @property
    def identity(self) -> list[Any]:
        """All that shapes the values. It leaves out names, and where the files are."""
        shaping = {"recipe", "ignore", "calibration_revision", "seed", "add_bos", "dtype", "working_dtype"}
        calibration = self.calibration.model_dump(exclude={"source"}) if self.calibration else None
        # A recipe's steps are ordered, so its keys must not be sorted.
        identity = [self.source.revision, self.model_dump_json(include=shaping), calibration]
        if self.code:
            identity.append(self.code)
        if self.trust_remote_code:  # the model's own code then builds it
            identity.append("own code")
        if self.search and self.awaits_search:
            identity.append(self.search.model_dump(mode="json"))
        return identity

    @property
    def folder(self) -> Path:
        """The folder that vLLM loads. A checkpoint's name holds a digest of all that shapes it, so none is stale."""
        if self.load != "checkpoint":
            return self.source.folder
        versions = [installed_version(name) for name in (str(self.library), "compressed-tensors", "transformers")]
        key = digest([self.identity, versions, METHOD])
        model = file_name(Path(self.source.source).name.lower())
        return cache_folder() / "checkpoints" / f"{model}-{self.method or 'custom'}-{key}"

    @property
    def awaits_search(self) -> bool:
        """Whether the recipe only stands in for one that has yet to be found."""
        return self.search is not None and not self.search.choice

    @property
    def needs_quantizing(self) -> bool:
        return self.load == "checkpoint" and not self.folder.exists()


class Scheme(BaseModel):
    """Weights and server settings, under the name that the report shows."""

    name: str
    summary: str
    weights: Weights
    settings: Settings
    modes: list[str]
    given_mode: str = "compiled"  # what vLLM makes of the user's flags and variables alone
    compiles_without_graphs: bool = False  # as those turn CUDA graphs off
    is_control: bool = False
    is_fair_baseline: bool = False  # added by the plan, like the control
    thinking_tokens: int = 0  # that its servers leave room for, beyond the context of a task
    footprint: Footprint | None = None  # by vLLM, for every scheme that has a ready variant
    entry: SchemeEntry | None = Field(default=None, exclude=True)  # for planning it again with a change

    @property
    def source(self) -> Checkpoint:
        return self.weights.source

    @property
    def recipe(self) -> dict[str, Any] | None:
        return self.weights.recipe

    @property
    def calibration(self) -> Calibration | None:
        return self.weights.calibration

    @property
    def folder(self) -> Path:
        return self.weights.folder

    @property
    def needs_quantizing(self) -> bool:
        return self.weights.needs_quantizing

    @property
    def devices(self) -> int:
        return self.settings.tensor_parallel * self.settings.pipeline_parallel * self.settings.data_parallel

    @property
    def context(self) -> int | None:
        """The most tokens that a request to its servers can have."""
        return self.settings.context or self.source.shape.max_context

    @property
    def is_quantized(self) -> bool:
        return bool(self.weights.library or self.source.quantization or self.settings.quantization)

    @property
    def is_simulated(self) -> bool:
        """Whether its rounded weights are served as floats. That shows its accuracy, but not its speed or its size."""
        return bool(self.weights.reach.simulated_because)

    @property
    def prompts_skip_quantized_cache(self) -> bool:
        """Whether a prompt attends to its own keys and values before they are quantized, as these backends have it."""
        dtype = self.footprint.kv_cache_dtype if self.footprint else self.settings.kv_cache_dtype
        is_quantized = dtype not in ("auto", "bfloat16", "float16")
        return is_quantized and (self.source.shape.has_latent_attention or dtype.startswith(("turbo", "ultra")))

    @property
    def identity(self) -> str:
        """A digest of all that shapes what its servers do."""
        return digest([self.weights.identity, {"load": self.weights.load} | fingerprinted(self.settings.model_dump())])

    @property
    def prediction_identity(self) -> str:
        """A digest of all that shapes its predictions. Schemes that differ only in what shapes speed share it."""
        return digest([self.weights.identity, self.weights.load, fingerprinted(self.settings.shaping_predictions)])

    def with_weights(self, **changes: Any) -> Self:
        return self.model_copy(update={"weights": self.weights.model_copy(update=changes)})

    def labelled(self, label: str) -> Self:
        """The scheme with another description of its weights. The control keeps the one that it has."""
        _, separator, about_server = self.summary.partition("; ")
        return self if self.is_control else self.model_copy(update={"summary": f"{label}{separator}{about_server}"})

    def shard_of(self, linear: Linear, tensor_parallel: int) -> tuple[int, int]:
        """A layer's inputs and outputs on one device. Expert parallelism deals whole experts out."""
        is_whole = linear.is_expert and self.settings.flags.get("enable_expert_parallel")
        return linear.shard(1 if is_whole else tensor_parallel)

    def splits_across(self, tensor_parallel: int) -> bool:
        """Whether the model's heads and widths can be shared evenly among this many devices."""
        shape = self.source.shape
        shares_kv_heads = shape.kv_heads % tensor_parallel == 0 or tensor_parallel % shape.kv_heads == 0
        split = [linear for linear in shape.linears if self.shard_of(linear, 2)[0] != linear.inputs]
        widths = [shape.heads, *(linear.inputs for linear in split)]
        return shares_kv_heads and all(width % tensor_parallel == 0 for width in widths)
