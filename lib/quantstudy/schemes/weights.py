"""How a scheme stores the model, apart from how a server is set up."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from quantstudy.cache import cache_folder
from quantstudy.config.study import Calibration
from quantstudy.files import digest, file_name
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.quant_config import bits_of, format_of, group_size_of
from quantstudy.schemes.mixed.search import Search
from quantstudy.versions import METHOD, installed_version

Library = Literal["torchao", "llmcompressor", "bitsandbytes"]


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


class Part(BaseModel):
    """The layers to which a torchao config gives one of its configs."""

    config: dict[str, Any]
    layers: list[str]


class Weights(BaseModel):
    """A model as it is, or a recipe for quantizing it, with every choice made."""

    source: Checkpoint
    method: str | None = None  # its entry in the catalogue
    load: Literal["as-is", "on-the-fly", "checkpoint"] = "as-is"
    library: Library | None = None
    recipe: dict[str, Any] | None = None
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
    def may_pack_in_int32(self) -> bool:
        """Whether it does, or is a user's own recipe, which could."""
        return self.packing.in_int32 or (self.library == "llmcompressor" and not self.method)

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
