"""An entry of `schemes` once every choice has been made for one model on one machine."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from quantstudy.config.study import Calibration, SchemeEntry
from quantstudy.files import digest
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.footprint import Footprint
from quantstudy.redaction import fingerprinted
from quantstudy.schemes.weights import Weights

# vLLM's arguments that make it load another model or answer otherwise, and not merely at another speed.
_CHANGES_PREDICTIONS = re.compile(
    r"""
    # which model is loaded
    ^hf_ | ^model_ | _format$ | ^convert$ | ^runner$ | lora | tokenizer | ^code_revision$ | ^ignore_patterns$
    # its arithmetic: a backend decides, for one, whether activations are quantized
    | quant | dtype | kv_scales | ^linear_backend$ | ^moe_backend$ | ^kernel_config$
    # what a token attends to
    | rope | sliding_window | attention | ^swa_ | ^kv_sharing_ | ^kv_transfer_config$
    # how tokens are chosen: a speculative config may accept drafts without checking them
    | logits | generation_config | ^logprobs_mode$ | ^seed$ | ^watermark_config$ | ^diffusion_config$
    | ^speculative_config$
    # those that could hold anything
    | additional_config | ^config$ | ^worker_cls$
    """,
    re.VERBOSE,
)
_CHOOSES_KERNELS = re.compile(
    r"KERNEL|BACKEND|QUANT|FP[48]|INT[48]|W4A|MARLIN|GEMM|FLASHINFER|TF32|FPMATH"
)  # variables


class ServerSettings(BaseModel):
    """How a scheme's servers are set up, in whichever mode."""

    kv_cache_dtype: str = "auto"
    tensor_parallel: int
    pipeline_parallel: int
    engine_args: dict[str, Any]
    env: dict[str, str]

    @property
    def data_parallel(self) -> int:
        return int(self.engine_args.get("data_parallel_size", 1))


class Scheme(BaseModel):
    """Weights and server settings, under the name that the report shows."""

    name: str
    summary: str
    weights: Weights
    server: ServerSettings
    modes: list[str]
    is_control: bool = False
    is_fair_baseline: bool = False  # added by the plan, like the control
    notes: list[str] = []
    thinking_tokens: int = 0  # that its servers leave room for, beyond the context of a task
    footprint: Footprint | None = None  # by vLLM, if it could be asked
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
        return self.server.tensor_parallel * self.server.pipeline_parallel * self.server.data_parallel

    @property
    def is_quantized(self) -> bool:
        return bool(self.weights.library or self.source.quantization or self.server.engine_args.get("quantization"))

    @property
    def prompts_skip_quantized_cache(self) -> bool:
        """Whether a prompt attends to its own keys and values before they are quantized, as these backends have it."""
        dtype = self.footprint.kv_cache_dtype if self.footprint else self.server.kv_cache_dtype
        is_quantized = dtype not in ("auto", "bfloat16", "float16")
        return is_quantized and (self.source.shape.has_latent_attention or dtype.startswith(("turbo", "ultra")))

    @property
    def identity(self) -> str:
        """A digest of all that shapes what its servers do."""
        return digest([self.weights.identity, {"load": self.weights.load} | fingerprinted(self.server.model_dump())])

    @property
    def prediction_identity(self) -> str:
        """A digest of all that shapes its predictions. Schemes that differ only in what shapes speed share it."""
        arguments = self.server.engine_args
        shaping = {name: value for name, value in arguments.items() if _CHANGES_PREDICTIONS.search(name)}
        shaping |= {name: value for name, value in self.server.env.items() if _CHOOSES_KERNELS.search(name)}
        return digest([self.weights.identity, self.weights.load, self.server.kv_cache_dtype, fingerprinted(shaping)])

    def saved(self) -> "Scheme":
        """The same scheme, loaded from a checkpoint and not made on the fly."""
        return self.model_copy(update={"weights": self.weights.model_copy(update={"load": "checkpoint"})})
