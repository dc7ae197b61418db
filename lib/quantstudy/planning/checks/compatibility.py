"""Finding, before any server starts, why a variant cannot run and what would let it."""

import itertools
import math
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from quantstudy.config.scope import Scope
from quantstudy.config.study import BASELINE
from quantstudy.errors import BadInputError
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.models.folders import stray_weights
from quantstudy.models.weight_files import read_by_transformers
from quantstudy.planning.checks.devices import (
    check_cpu_kernels,
    check_gpu_kernels,
    check_gpu_memory,
    check_main_memory,
    check_search_memory,
    check_shared_memory,
)
from quantstudy.planning.checks.libraries import LibraryChecks
from quantstudy.planning.checks.overlap import check_overlap
from quantstudy.planning.checks.sharding import check_group_size, check_parallelism
from quantstudy.planning.checks.torchao import check_compile_sizes, check_torchao
from quantstudy.planning.estimates import memory
from quantstudy.planning.estimates.layers import quantized_linears, quantizes_experts
from quantstudy.planning.incompatibility import Change, Incompatibility, setting
from quantstudy.schemes.catalogue import method_like, method_of
from quantstudy.schemes.recipes import ROTATABLE
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.torchao_layers import named_tables
from quantstudy.units import format_count

_PACKAGES = {  # module: what pip calls it
    "torchao": {"torchao": "torchao"},
    "llmcompressor": {"llmcompressor": "llmcompressor"},
    "bitsandbytes": {"bitsandbytes": "bitsandbytes", "vllm_bnb_plugin": "vllm-bnb-plugin"},
}


def find_incompatibility(
    scheme: Scheme, mode: str, scope: Scope, machine: Machine, libraries: LibraryChecks, must_fit: bool = True
) -> Incompatibility | None:
    """The first reason why the variant cannot run, if there is one.

    The checks are generators, and none runs past the first finding, so each may rely on those before it having passed.
    """
    on_gpu = bool(machine.gpus)
    check_memory = check_gpu_memory if on_gpu else check_main_memory
    findings = itertools.chain(
        _check_files(scheme, libraries),
        _check_checkpoint(scheme),
        [] if machine.assumed else _check_libraries(scheme),  # another machine has its own
        _check_rotation(scheme),
        check_overlap(scheme, scope),
        libraries.check_recipe(scheme),
        _check_reach(scheme),
        check_gpu_kernels(scheme, machine) if on_gpu else check_cpu_kernels(scheme, machine),
        _check_replicas(scheme),
        check_parallelism(scheme),
        check_shared_memory(scheme, machine),
        check_group_size(scheme),
        _check_loading(scheme, machine),
        check_torchao(scheme, scope, libraries),
        _check_mode(scheme, mode, machine),
        check_compile_sizes(scheme, mode) if on_gpu else [],
        libraries.check_server(scheme, mode, scope, machine),
        _check_graphs(scheme, mode),
        _check_search(scheme, scope),
        check_memory(scheme, mode, scope, machine) if must_fit else [],
        check_search_memory(scheme, scope, machine),
    )
    return next(findings, None)


def _check_reach(scheme: Scheme) -> Iterator[Incompatibility]:
    is_by_layer = scheme.weights.library == "torchao" and named_tables(scheme.recipe or {}, scheme.source.shape)
    if scheme.weights.library and not quantized_linears(scheme) and not is_by_layer:
        is_plain = any(linear.is_plain for linear in scheme.source.shape.linears)
        why = "by its targets and `ignore`" if is_plain else "as they are not of torch's class Linear"
        change: Change = {"ignore": []} if is_plain else {"scheme": "int8wo"}
        yield Incompatibility(
            f"It would quantize none of this model's layers, {why}.",
            "Compare its targets with the layers that quantize.ipynb lists.",
            [[change]],
        )


def _check_rotation(scheme: Scheme) -> Iterator[Incompatibility]:
    model_type = scheme.source.shape.model_type
    if scheme.weights.is_rotated and model_type not in ROTATABLE:
        yield Incompatibility(
            f"Rotations are known to leave {', '.join(ROTATABLE)} models unchanged, and this is a {model_type}.",
            "Remove `rotate`.",
        )


def _check_search(scheme: Scheme, scope: Scope) -> Iterator[Incompatibility]:
    search = scheme.weights.search
    if not search:
        return
    if scope.study.ray_address:
        yield Incompatibility(
            "The search runs on the study's own machine, and not on a cluster.",
            "Run it on one node without `ray_address`, and give its export as a `checkpoint`.",
        )
    if not search.units:
        yield Incompatibility("The model has no numbered blocks to choose formats for.", "Use `gptq`.")
    least = search.point(search.smallest).bits
    if search.bits and search.bits < least:
        yield Incompatibility(
            f"The smallest format here, {search.formats[0].name}, takes {least:.2f} bits a weight with its scales.",
            f"Set `bits` to {math.ceil(100 * least) / 100:g} or more.",
        )


def _check_replicas(scheme: Scheme) -> Iterator[Incompatibility]:
    if scheme.settings.data_parallel > 1:
        yield Incompatibility(
            "With `data_parallel_size` a server has several engines, and only one of them can be proved and scored.",
            tries=[setting("engine_args", {"data_parallel_size": 1})],
        )


def _check_checkpoint(scheme: Scheme) -> Iterator[Incompatibility]:
    weights = scheme.weights
    given = scheme.source.quantization
    if given and weights.library:
        yield Incompatibility(
            f"The model is already quantized ({weights.stored_format}).",
            "Name the unquantized model as `model`, and give this one as a `checkpoint`.",
        )
    may_name_format = scheme.source.must_name_format or (scheme.entry and scheme.entry.scheme == BASELINE)
    if scheme.settings.quantization and (given or weights.library) and not may_name_format:
        yield Incompatibility(
            "`engine_args` pass --quantization for a quantized model, causing a mismatch error or a slower kernel.",
            "Remove it: vLLM picks the kernel from the checkpoint.",
        )
    if given and not given.keys() & {"quant_method", "config_groups", "load_in_4bit", "load_in_8bit"}:
        yield Incompatibility(
            "Its config names no `quant_method`, as those of Apple's MLX do, and vLLM cannot read such a format.",
            "Choose a checkpoint in compressed-tensors, AWQ, GPTQ or FP8.",
        )
    if given and weights.stored_format == "awq":
        version = str(given.get("version", "gemm")).lower()
        zero_point = given.get("zero_point", True)
        if version != "gemm" or not zero_point:
            yield Incompatibility(
                f"This AutoAWQ checkpoint has version `{version}` and zero_point {zero_point}, which vLLM cannot load.",
                "Remake it as a regular AWQ checkpoint with zero points (version GEMM), or use the scheme `awq`; "
                "vLLM converts it to Marlin itself.",
            )
    is_bitsandbytes = weights.stored_format == "bitsandbytes"
    if given and is_bitsandbytes and given.get("bnb_4bit_quant_storage", "uint8") != "uint8":
        yield Incompatibility(
            f"vLLM reads bitsandbytes weights stored as uint8, and these are {given['bnb_4bit_quant_storage']}.",
            "Use the scheme `bnb-nf4` on the unquantized model.",
        )
    if is_bitsandbytes and quantizes_experts(scheme):
        yield Incompatibility(
            "vLLM cannot load experts in bitsandbytes' formats.", tries=[setting("scheme", "w4a16", "int8wo")]
        )


def _check_libraries(scheme: Scheme) -> Iterator[Incompatibility]:
    needed = _PACKAGES.get(scheme.weights.stored_format or "", {})
    missing = " ".join(package for module, package in needed.items() if not find_spec(module))
    if missing:
        yield Incompatibility(
            f"It needs {missing}, which is not installed.", f"Run: {sys.executable} -m pip install {missing}"
        )


def _check_loading(scheme: Scheme, machine: Machine) -> Iterator[Incompatibility]:
    weights = scheme.weights
    method = method_of(weights)
    if not method:
        return
    loads = method.gpu_loads if machine.gpus else method.cpu_loads
    if weights.load not in loads:
        where = "a GPU" if machine.gpus else "a CPU"
        yield Incompatibility(
            f"On {where}, {weights.method} has no `load: {weights.load}`.", tries=[setting("load", loads[0])]
        )
    if weights.load == "on-the-fly" and weights.ignore and method.library != "torchao":
        yield Incompatibility(
            f"On the fly, {weights.method} cannot leave layers alone.", tries=[setting("load", "checkpoint")]
        )


def _check_mode(scheme: Scheme, mode: str, machine: Machine) -> Iterator[Incompatibility]:
    if mode == "graphs" and not machine.gpus:
        yield Incompatibility("CUDA graphs need an NVIDIA GPU.", "Use eager and compiled on a CPU.")
    method = method_like(scheme.weights)
    if mode == "graphs" and method and method.waits_for_gpu_uncompiled:
        yield Incompatibility(
            "Uncompiled, its matmul waits for the GPU, which a CUDA graph cannot do.", tries=[setting("scheme", "w8a8")]
        )
    if mode != "eager" and scheme.weights.stored_format == "bitsandbytes" and scheme.weights.stored_bits == 8:
        yield Incompatibility(
            "vLLM always runs 8-bit bitsandbytes eagerly.",
            tries=[setting("modes", ["eager"]), setting("scheme", "w8a8", "int8wo")],
        )


def _check_graphs(scheme: Scheme, mode: str) -> Iterator[Incompatibility]:
    if mode == "graphs" and not memory.footprint(scheme).allows_whole_graphs:
        yield Incompatibility(
            "This model's attention cannot be in a CUDA graph, and vLLM captures the rest only if it compiles.",
            tries=[setting("modes", ["eager", "compiled"])],
        )


def require_sound(model: Checkpoint, libraries: LibraryChecks) -> None:
    """Refuses a model whose files are whole, and are not that model."""
    libraries.model = libraries.model or model
    if not next(_check_whole(model), None) and (fault := _fault_of(model, libraries)):
        raise BadInputError(f"{model.source} cannot be studied. {fault}")


def _check_files(scheme: Scheme, libraries: LibraryChecks) -> Iterator[Incompatibility]:
    source = scheme.source
    yield from _check_whole(source)
    if fault := _fault_of(source, libraries):
        yield Incompatibility(fault)
    is_here = source.weight_files and not source.missing_files()
    if scheme.weights.load == "checkpoint" and is_here and not read_by_transformers(source.folder, source.file_bytes):
        yield Incompatibility(
            f"The quantizers do not look for weights in {source.weight_files[0]}.",
            "Rename it to model.safetensors, or use a scheme that quantizes on the fly.",
        )


def _fault_of(source: Checkpoint, libraries: LibraryChecks) -> str | None:
    stray = None if source.missing_files() else stray_weights(source.folder)
    return stray or libraries.check_files(source).refusal


def _check_whole(source: Checkpoint) -> Iterator[Incompatibility]:
    if pointers := source.lfs_pointers():
        yield Incompatibility(
            f"{source.folder / pointers[0]} is only Git LFS's pointer to the file.", "Run `git lfs pull` in the folder."
        )
    if damaged := source.damaged_files():
        yield Incompatibility(
            f"{source.folder / damaged[0]} is truncated or damaged.", "Delete it, and download or copy it again."
        )
    if not source.on_hub and (missing := sorted(source.missing_files())):
        yield Incompatibility(
            f"{source.source} is not whole: it lacks {format_count(len(missing), 'file')}, such as {missing[0]}.",
            "Finish downloading or copying it.",
        )
