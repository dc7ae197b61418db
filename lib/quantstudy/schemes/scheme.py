"""An entry of `schemes` once every choice has been made for one model on one machine."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from quantstudy.config.study import Calibration, SchemeEntry
from quantstudy.files import digest
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.footprint import Footprint
from quantstudy.redaction import fingerprinted
from quantstudy.schemes.settings import Settings
from quantstudy.schemes.weights import Weights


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
    notes: list[str] = []
    thinking_tokens: int = 0  # that its servers leave room for, beyond the context of a task
    footprint: Footprint | None = None  # by vLLM, for every scheme that has a ready variant
    entry: SchemeEntry | None = Field(default=None, exclude=True)  # for planning it again with a change

    @property
    def source(self) -> Checkpoint:
        return self.weights.source

    @property
    def recipe(self) -> dict[str, Any] | None:
        return self.weights.recipe

    @recipe.setter
    def recipe(self, recipe: dict[str, Any]) -> None:
        self.weights.recipe = recipe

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

    def saved(self) -> "Scheme":
        """The same scheme, loaded from a checkpoint and not made on the fly."""
        return self.model_copy(update={"weights": self.weights.model_copy(update={"load": "checkpoint"})})
