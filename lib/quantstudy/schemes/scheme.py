"""A scheme once every choice has been made for one model on one machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from quantstudy.cache import cache_folder
from quantstudy.config.study import Calibration
from quantstudy.files import digest, file_name
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.quant_config import format_of
from quantstudy.versions import installed_version

Library = Literal["torchao", "llmcompressor", "bitsandbytes"]

# A mixture of experts' routers stay unquantized: they are tiny, and an error there picks other experts.
ROUTERS = ("gate", "router", "shared_expert_gate")
VISION_PARTS = ("visual", "vision_tower", "vision_model", "multi_modal_projector")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Target:
    """What a recipe may depend on."""

    on_gpu: bool
    dtype: str
    group_size: int | None
    ignore: list[str]


class Scheme(BaseModel):
    name: str
    method: str | None = None  # its entry in the catalogue
    summary: str
    source: Checkpoint
    load: Literal["as-is", "on-the-fly", "checkpoint"] = "as-is"
    library: Library | None = None
    recipe: dict[str, Any] | None = None
    bits: float | None = None
    group_size: int | None = None
    ignore: list[str] = []
    calibration: Calibration | None = None
    calibration_revision: str | None = None  # changes when the calibration text does
    seed: int = 0
    dtype: str
    working_dtype: str  # while calibrating
    kv_cache_dtype: str = "auto"
    modes: list[str]
    tensor_parallel: int
    pipeline_parallel: int
    engine_args: dict[str, Any]
    env: dict[str, str]
    trust_remote_code: bool
    is_control: bool = False
    notes: list[str] = []

    @property
    def devices(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def is_quantized(self) -> bool:
        return bool(self.library or self.source.quantization or self.engine_args.get("quantization"))

    @property
    def is_packed(self) -> bool:
        """Small integers packed into 32 bits, as AWQ and GPTQ store them. A user's own recipe is not known."""
        if given := self.source.quantization:
            return format_of(given) in ("awq", "gptq") or given.get("format") == "pack-quantized"
        return self.library == "llmcompressor" and self.bits == 4

    @property
    def folder(self) -> Path:
        """What vLLM loads. A checkpoint's name holds a digest of all that shapes it, so none is ever stale."""
        if self.load != "checkpoint":
            return self.source.folder
        versions = [installed_version(name) for name in (str(self.library), "compressed-tensors", "transformers")]
        key = digest([self._weights_identity(), versions])
        model = file_name(Path(self.source.source).name.lower())
        return cache_folder() / "checkpoints" / f"{model}-{self.method or 'custom'}-{key}"

    @property
    def identity(self) -> str:
        """Changes with all that shapes what its servers do, and not with its name or with where its files are."""
        serving = {"load", "kv_cache_dtype", "tensor_parallel", "pipeline_parallel", "engine_args", "env"}
        return digest([self._weights_identity(), self.model_dump(include=serving)])

    def _weights_identity(self) -> list[Any]:
        shaping = {"recipe", "ignore", "calibration_revision", "seed", "dtype", "working_dtype"}
        calibration = self.calibration and self.calibration.model_dump(exclude={"source"})
        # A recipe's steps are ordered, so its keys must not be sorted.
        return [self.source.revision, self.model_dump_json(include=shaping), calibration]

    @property
    def needs_quantizing(self) -> bool:
        return self.load == "checkpoint" and not self.folder.exists()


def has_part(layer: str, parts: list[str] | tuple[str, ...]) -> bool:
    """Whether a layer's dotted name holds one of `parts` whole: `layers.1` is in `layers.1.mlp`, not in `layers.12`."""
    return any(f".{part}." in f".{layer}." for part in parts)


def in_both_spellings(ignore: list[str]) -> list[str]:
    """Names for transformers, which keeps `q_proj` apart, and for vLLM, which fuses it into `qkv_proj`."""
    names = list(ignore)
    for name in ignore:
        head, dot, last = name.rpartition(".")
        for fused, pieces in FUSED.items():
            if last == fused or last in pieces:
                names += [f"{head}{dot}{spelling}" for spelling in (fused, *pieces)]
    return list(dict.fromkeys(names))
