"""bitsandbytes, whose recipes are the arguments of transformers' config for it."""

from typing import Any, ClassVar

from quantstudy.hardware import Machine
from quantstudy.schemes.library import Library, Method, Rule, layers_to_leave, layouts, setting
from quantstudy.schemes.recipes import Target
from quantstudy.schemes.scheme import Scheme, Weights


def nf4(target: Target) -> dict[str, Any]:
    """The NF4 recipe. It has the settings that vLLM uses on the fly, so that both loads hold the same weights."""
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": target.dtype,
    }


class Bitsandbytes(Library):
    name = "bitsandbytes"
    packages: ClassVar = {"bitsandbytes": "bitsandbytes", "vllm_bnb_plugin": "vllm-bnb-plugin"}

    def saving_config(self, weights: Weights) -> Any:
        from transformers import BitsAndBytesConfig

        return BitsAndBytesConfig(**(weights.recipe or {}), llm_int8_skip_modules=layers_to_leave(weights))

    def rules(
        self, scheme: Scheme, method: Method | None, mode: str, machine: Machine, stored: list[str]
    ) -> list[Rule]:
        weights = scheme.weights
        return [
            Rule(
                self.quantizes_experts(scheme),
                "vLLM cannot load experts in bitsandbytes' formats.",
                tries=[setting("scheme", "w4a16", "int8wo")],
            ),
            Rule(
                weights.load != "on-the-fly" and scheme.settings.tensor_parallel > 1,
                "A pre-quantized bitsandbytes checkpoint does not support tensor parallelism.",
                tries=[layouts(scheme, scheme.devices)[-1:], setting("scheme", "bnb-nf4")],
            ),
        ]

    def notes(self, scheme: Scheme, machine: Machine) -> list[str]:
        if scheme.weights.library and scheme.weights.dtype != "bfloat16":
            return ["its layers compute in bfloat16, whatever the study's dtype"]
        return []
