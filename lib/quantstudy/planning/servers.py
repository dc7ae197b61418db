"""A variant's server is described here. The one that is measured is the one that is deployed."""

import math

from quantstudy.config.flags import Flags, merged, without_mode
from quantstudy.config.scope import Scope
from quantstudy.files import file_name
from quantstudy.hardware import Machine
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.planning import memory
from quantstudy.planning.memory import caches_prefixes, server_length
from quantstudy.schemes.catalogue import library_of, method_of
from quantstudy.schemes.scheme import Scheme, Weights
from quantstudy.schemes.server_spec import ONLY_DEPLOYED, QUEUE_LIMITS, ServerSpec, Setup, tokenizer_flags
from quantstudy.serving.launcher import API_KEY, cpu_threads, int4_settings, preloaded_libraries, thread_settings

_LEAST_CPU_KV_GIB = 4


def describe_server(scheme: Scheme, mode: str, model: Checkpoint, scope: Scope) -> ServerSpec:
    """Describes the server of a scheme in a mode. `model` is the study's, whose tokenizer every scheme has."""
    settings = scheme.settings
    flags = settings.flags if mode == scheme.given_mode else without_mode(settings.flags)
    shared = _shared(scheme, mode, scope)
    measuring = _measuring(scheme, mode, scope)
    deploying = _deploying(scheme, scope.machine)
    shared.flags = merged(shared.flags, {name: flag for name, flag in flags.items() if name not in ONLY_DEPLOYED})
    shared.env |= {name: value for name, value in settings.env.items() if name != API_KEY}
    deploying.flags |= {name: flag for name, flag in flags.items() if name in ONLY_DEPLOYED and name != "api_key"}
    deploying.env = {name: value for name, value in deploying.env.items() if name not in shared.env}
    deploying.flags |= scope.study.from_serve.get("flags", {})
    deploying.env |= scope.study.from_serve.get("env", {})
    if key := settings.env.get(API_KEY) or flags.get("api_key"):  # in a variable, where `ps` does not show it
        deploying.env[API_KEY] = key[0] if isinstance(key, list) else key
    if scheme.source.revision != model.revision and "tokenizer" not in flags:
        measuring.flags["tokenizer"] = str(model.folder)
        deploying.flags |= tokenizer_flags(model)
    is_exported = scheme.weights.load == "checkpoint"
    return ServerSpec(
        folder=str(scheme.folder),
        source=None if is_exported else scheme.source.where,
        shared=shared,
        measuring=measuring,
        deploying=deploying,
        needs=library_of(scheme.weights).needs_to_serve(scheme.weights),
        differences=_differences(measuring, deploying, scope),
    )


def _shared(scheme: Scheme, mode: str, scope: Scope) -> Setup:
    settings = scheme.settings
    machine = scope.machine
    flags: Flags = {
        "dtype": scheme.weights.dtype,
        "tensor_parallel_size": settings.tensor_parallel if settings.tensor_parallel > 1 else None,
        "pipeline_parallel_size": settings.pipeline_parallel if settings.pipeline_parallel > 1 else None,
        "kv_cache_dtype": None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
        "trust_remote_code": scheme.weights.trust_remote_code or None,
        "language_model_only": scheme.source.shape.is_multimodal or None,  # the traffic is text
        "max_num_seqs": memory.max_num_seqs(scheme, scope),
        "default_chat_template_kwargs": scope.chat_template_kwargs or None,
    }
    if scheme.source.has_mistral_layout_too and scheme.weights.load != "checkpoint":
        flags |= dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "hf")  # vLLM prefers the other
    flags |= _quantizing_flags(scheme.weights)
    for_mode = Setup() if mode == scheme.given_mode else _asking_for(mode, machine)
    flags |= for_mode.flags
    env = for_mode.env
    if machine.gpus:
        for_kernels = _steering_kernels(scheme, machine)
        flags = merged(flags, for_kernels.flags)
        flags["gpu_memory_utilization"] = scope.study.gpu_memory_utilization
        env |= for_kernels.env
    elif scheme.devices > 1:
        env["OMP_NUM_THREADS"] = str(max(1, cpu_threads(machine) // scheme.devices))
    return Setup(flags={name: value for name, value in flags.items() if value is not None}, env=env)


def _asking_for(mode: str, machine: Machine) -> Setup:
    if mode == "graphs":
        return Setup(env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"})  # vLLM's usual graphs, and no compiling
    if mode == "eager" and machine.gpus:  # --enforce-eager would also turn off the warm-up of kernels
        return Setup(flags={"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}})
    return Setup(flags={"enforce_eager": True} if mode == "eager" else {})


def _quantizing_flags(weights: Weights) -> Flags:
    """The flags that quantize on the fly. A checkpoint needs none: vLLM reads its config and picks the kernel."""
    if weights.source.must_name_format:
        return {"quantization": weights.stored_format}
    if weights.load != "on-the-fly":
        return {}
    return library_of(weights).on_the_fly_flags(weights, method_of(weights))


def _measuring(scheme: Scheme, mode: str, scope: Scope) -> Setup:
    flags: Flags = {
        "max_model_len": server_length(scheme, scope),
        "enable_prefix_caching": caches_prefixes(scope) and scheme.settings.flags.get("enable_prefix_caching", True),
        "disable_uvicorn_access_log": True,
        "worker_extension_cls": "quantstudy.vllm_plugin.worker_extension.WorkerExtension",
    }
    if "logprobs_mode" in scheme.settings.flags:  # processed ones would count as a fault of decoding
        flags["logprobs_mode"] = "raw_logprobs"
    if scheme.footprint and not scope.machine.gpus:  # until then, this server is only described to ask for that
        flags["kv_cache_memory_bytes"] = memory.cpu_cache_bytes(scheme, scope)
    if scope.study.profile:
        traces = scope.folder / "traces" / file_name(f"{scheme.name}-{mode}")
        options = {"torch_profiler_with_stack": False, "ignore_frontend": True}
        flags["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": str(traces)} | options
    return Setup(flags=flags)


def _deploying(scheme: Scheme, machine: Machine) -> Setup:
    is_pinned = scheme.source.on_hub and scheme.weights.load != "checkpoint"
    flags: Flags = {"revision": scheme.source.revision} if is_pinned else {}
    if machine.gpus:  # a model's whole context may need more KV cache than the GPUs have, and vLLM then exits
        return Setup(flags=flags | {"max_model_len": scheme.settings.max_model_len or "auto"})
    env = thread_settings(machine) | (int4_settings(machine) if scheme.weights.packing.in_int32 else {})
    if scheme.footprint and not scheme.settings.kv_cache_bytes:  # left alone, vLLM takes most of a machine's memory
        longest = scheme.footprint.request_bytes(scheme.context or 0) / 2**30
        env["VLLM_CPU_KVCACHE_SPACE"] = str(max(_LEAST_CPU_KV_GIB, math.ceil(longest) + 1))
    return Setup(flags=flags, env=env)


def _differences(measuring: Setup, deploying: Setup, scope: Scope) -> str:
    ways = [] if measuring.flags["enable_prefix_caching"] else ["with the prefix cache off"]
    ways.append(f"with only the context {'' if scope.machine.gpus else 'and KV cache '}that the study needed")
    if any(workload.sampling == "greedy" and not workload.from_log for workload in scope.workloads):
        ways.append("with greedy sampling in timing")
    if deploying.flags.keys() & QUEUE_LIMITS:
        ways.append("with no limit on its queue")
    if "middleware" in scope.study.from_serve.get("flags", {}):
        ways.append("without your middleware")
    if libraries := [] if scope.machine.gpus else [path.name for path in preloaded_libraries()]:
        ways.append(f"with {' and '.join(libraries)} in LD_PRELOAD")
    return f"This is the server that was measured, except that it ran {', and '.join(ways)}."


def _steering_kernels(scheme: Scheme, machine: Machine) -> Setup:
    """Steers vLLM past GPU kernels which it would pick, and then fail to build or to run."""
    setup = Setup()
    if not machine.can_build_kernels:
        setup.flags["attention_backend"] = _attention_without_flashinfer(scheme, machine)
        setup.env["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # warm-up would build it
        if scheme.settings.tensor_parallel > 1:  # both kinds of all-reduce would be built, even by too old an nvcc
            setup.flags["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
            setup.env["VLLM_ALLREDUCE_USE_FLASHINFER"] = "0"
    if machine.has_old_nvcc:  # vLLM asks only whether this folder has one
        setup.env["CUDA_HOME"] = "/nonexistent"
    if machine.capability >= (10, 0):  # CUTLASS claims int8 there and then raises; Triton is next in line
        setup.env["VLLM_DISABLED_KERNELS"] = "CutlassInt8ScaledMMLinearKernel"
    if machine.capability >= (9, 0) and not machine.has_cuda_toolkit:  # vLLM would pick it for block FP8
        setup.env["VLLM_USE_DEEP_GEMM"] = "0"
    if machine.library_path and scheme.is_quantized:  # Humming builds its kernels with NVRTC as the weights load
        setup.env["LD_LIBRARY_PATH"] = machine.library_path
    return setup


def _attention_without_flashinfer(scheme: Scheme, machine: Machine) -> str | None:
    """The backend after FlashInfer in vLLM's order, or None where vLLM would not pick that anyway.

    It does pick it without checking that there is an nvcc to build it with.
    """
    shape = scheme.source.shape
    generation = machine.capability[0]
    if shape.has_latent_attention:
        return "CUTLASS_MLA" if generation == 10 else None
    kv_cache_dtype = scheme.footprint.kv_cache_dtype if scheme.footprint else scheme.settings.kv_cache_dtype
    takes_cache = not kv_cache_dtype.startswith("fp8") or (generation == 9 and kv_cache_dtype != "fp8_e5m2")
    widest_head = 512 if generation == 9 and not kv_cache_dtype.startswith("fp8") else 256  # the first by version 4
    takes_heads = shape.head_size <= widest_head and scheme.weights.dtype != "float32"
    if generation >= 8 and takes_cache and takes_heads:
        return "FLASH_ATTN" if generation == 10 else None
    return "TRITON_ATTN"
