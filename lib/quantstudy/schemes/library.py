"""A quantization library is one class, which holds all that is particular to it. This is what they have in common.

A class imports its library only within the methods that run in a child process, so that planning needs no torch.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from quantstudy.config.flags import Flags
from quantstudy.config.study import SchemeEntry
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import leaves_unquantized
from quantstudy.models.shape import ROUTERS, VISION_PARTS, Linear, Shape, has_part, in_both_spellings
from quantstudy.processes.inspector import Answer
from quantstudy.schemes.recipes import Recipe, Target
from quantstudy.schemes.scheme import Reach, Scheme, Weights

Making = Literal["on-the-fly", "checkpoint"]
Change = dict[str, Any]  # keys of a scheme's entry; `dtype`; or `gpus`, for more than the machine has

EITHER: tuple[Making, ...] = ("on-the-fly", "checkpoint")
SAVED: tuple[Making, ...] = ("checkpoint",)


@dataclass(frozen=True)
class Method:
    """All that is known of a scheme before there is a model. The plan reads these fields, and never its name."""

    summary: str
    library: str
    bits: float  # for each weight, without the scales of its group
    recipe: Callable[[Target], dict[str, Any]]
    cpu_loads: tuple[Making, ...] = SAVED  # the first is the default; none if a CPU cannot run it
    gpu_loads: tuple[Making, ...] = SAVED
    quantizes_activations: bool = False
    grouped: bool = False
    fixed_group_size: int | None = None  # of the format itself, which every layer's inputs must divide into
    is_calibrated: bool = False
    packs_in_int32: bool = False
    has_zero_points: bool = False
    min_capability: tuple[int, int] = (7, 5)
    needs_bfloat16_on_gpu: bool = False
    needs_amx_on_cpu: bool = False
    is_searched: bool = False
    is_main: bool = False  # a study that names no schemes has it, and a GPU also runs it without torch.compile
    weight_only_below: tuple[int, int] | None = None  # on older GPUs its activations stay in 16 bits
    online_quantization: str | None = None  # vLLM's own name for making it on the fly
    overflows_without_vnni: bool = False
    gpu_note: str | None = None
    cpu_note: str | None = None


class Rule(NamedTuple):
    """A condition under which a variant cannot run, with the reason and the remedy.

    `advice` is what the user can do outside the study file. Changes within it go into `tries`, and are offered only
    once they are known to work: of each list, the first that does.
    """

    applies: object
    reason: str
    advice: str = ""
    tries: Sequence[Sequence[Change]] = ()


def setting(key: str, *values: Any) -> list[Change]:
    return [{key: value} for value in values]


def layouts(scheme: Scheme, devices: int) -> list[Change]:
    """The ways to spread the model over so many devices, with the most tensor parallelism first."""
    server = scheme.settings
    degrees = [degree for degree in range(devices, 0, -1) if devices % degree == 0 and scheme.splits_across(degree)]
    now = {"tensor_parallel": server.tensor_parallel, "pipeline_parallel": server.pipeline_parallel}
    ways = [{"tensor_parallel": degree, "pipeline_parallel": devices // degree} for degree in degrees]
    return [{key: value for key, value in way.items() if value != now[key]} for way in ways if way != now]


class Library:
    """A library that transformers applies while it loads a model. It also stands for weights that need no library."""

    name = ""  # of its package
    packages: ClassVar[dict[str, str]] = {}  # what a server needs: each module, and what pip calls it
    options: tuple[str, ...] = ()  # the keys of an entry that add a step to its recipes
    question = "recipe"  # the function of the inspector that says what a recipe will do
    scale_bits = 20  # of a group: a 16-bit scale and a 4-bit zero point
    ignores_on_the_fly = False  # it can leave layers unquantized without writing a checkpoint
    needs_16_bits_on_gpu = False

    def read_entry(self, entry: SchemeEntry, weights: Weights, target: Target) -> tuple[Weights, str] | None:
        """The weights and their label, if the entry holds a user's recipe for this library."""
        return None

    def recipe_for(self, entry: SchemeEntry, plain: Recipe, target: Target, shape: Shape) -> Recipe:
        """A recipe of the catalogue, with the steps that the entry's `options` add."""
        return plain

    def laid_out(self, weights: Weights) -> Weights:
        """The weights, with what their recipe or config says of their packing and their layers."""
        return weights

    def has_question(self, weights: Weights) -> bool:
        """Whether the inspector can say what the library makes of these weights."""
        return weights.library == self.name

    def reach(self, weights: Weights) -> Reach:
        """Says, in the inspector, what the recipe will do. Raises a ValueError for one that the library refuses."""
        return Reach(config=self.saving_config(weights).to_dict() if weights.load == "checkpoint" else None)

    def with_reach(self, weights: Weights, reach: Reach) -> Weights:
        return weights.model_copy(update={"reach": reach})

    def rule_for_refusal(self, scheme: Scheme, answer: Answer) -> Rule:
        """What follows if the inspector found no reach. For a user's recipe, that is bad input."""
        reason = f"{self.name} refuses the recipe of `{scheme.name}`: {answer.reason}"
        if not scheme.weights.method:
            raise BadInputError(f"{reason} Mend the recipe.")
        return Rule(True, reason, "Use the pinned environment (docs/setup.md).")

    def quantized_names(self, weights: Weights) -> Collection[str]:
        """The full names of the linear layers that are quantized."""
        names = [name for linear in weights.source.shape.linears for name in linear.names]
        if given := weights.source.quantization:
            return [name for name in names if not leaves_unquantized(given, name)]
        if weights.reach.bits is not None:
            return weights.reach.bits.keys()
        ignored = in_both_spellings(weights.ignore)
        return [name for name in names if not has_part(name, ignored)]

    def quantized_linears(self, scheme: Scheme) -> list[Linear]:
        names = self.quantized_names(scheme.weights) if scheme.is_quantized else []
        linears = [linear.only(names) for linear in scheme.source.shape.linears]
        return [linear for linear in linears if linear.count]

    def quantizes_experts(self, scheme: Scheme) -> bool:
        return any(linear.is_expert for linear in self.quantized_linears(scheme))

    def load_peak_bytes(self, scheme: Scheme) -> int | None:
        """The most memory that the weights take while a server loads them, if that is more than they take later."""
        return None

    def working_bytes(self, weights: Weights) -> int:
        """The main memory that writing a checkpoint takes, beside the result."""
        return 0

    def rules(
        self, scheme: Scheme, method: Method | None, mode: str, machine: Machine, stored: list[str]
    ) -> list[Rule]:
        """Its rules of compatibility. `stored` has the layers that a given checkpoint's files hold as its tensors."""
        return []

    def notes(self, scheme: Scheme, machine: Machine) -> list[str]:
        return []

    def on_the_fly_flags(self, weights: Weights, method: Method | None) -> Flags:
        """The flags by which vLLM quantizes as it loads."""
        assert method
        return {"quantization": method.online_quantization}

    def needs_to_serve(self, weights: Weights) -> str:
        """What a deployment must install beside vLLM."""
        return " and ".join(self.packages.values())

    def saving_config(self, weights: Weights) -> Any:
        """What transformers quantizes the model by, and writes into the checkpoint's config."""
        raise NotImplementedError

    def write_checkpoint(self, weights: Weights, folder: Path) -> None:
        """Quantizes each layer as it arrives on its device, so GPUs need room only for the result, and saves that."""
        import torch

        device_map = "auto" if torch.cuda.is_available() else "cpu"
        config = self.saving_config(weights)
        model = load_whole(weights, dtype=weights.dtype, quantization_config=config, device_map=device_map)
        model.save_pretrained(folder)


def model_class(folder: Path, trust_remote_code: bool) -> Any:
    """The class that loads the whole checkpoint. A multimodal one keeps its wrapper, which is how vLLM knows it."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def empty_model(folder: Path, trust_remote_code: bool) -> Any:
    """The model on the meta device, with no memory behind its weights."""
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        return model_class(folder, trust_remote_code).from_config(config, trust_remote_code=trust_remote_code)


def strict_loader(weights: Weights) -> Any:
    """The model's class, which fails where transformers would fill at random what the files lack, and only log that."""
    loader = model_class(weights.source.folder, weights.trust_remote_code)

    def from_pretrained(_: Any, folder: Path, **options: Any) -> Any:
        model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"The files of {weights.source.source} lack {len(missing)} weights, such as {missing[0]}")
        return model

    return type(loader.__name__, (loader,), {"from_pretrained": classmethod(from_pretrained)})


def load_whole(weights: Weights, **options: Any) -> Any:
    trusts = weights.trust_remote_code
    return strict_loader(weights).from_pretrained(weights.source.folder, trust_remote_code=trusts, **options)


def layers_to_leave(weights: Weights) -> list[str]:
    """The layers that stay unquantized, by their full names: the one form that transformers and vLLM match alike."""
    model = empty_model(weights.source.folder, weights.trust_remote_code)
    parts = ["lm_head", *ROUTERS, *VISION_PARTS, *weights.source.shape.fixed_parts, *in_both_spellings(weights.ignore)]
    leaves = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    return in_both_spellings([name for name in leaves if has_part(name, parts)])
