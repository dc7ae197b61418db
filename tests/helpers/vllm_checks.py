"""Puts GPU commands through vLLM's own checks, without a GPU: python vllm_checks.py CASES.json ANSWERS.json

It needs a process of its own, because vLLM settles on a platform once, on import. The CPU build has the Python of the
CUDA platform too, so either build will do.
"""

import dataclasses
import json
import os
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from quantstudy.hardware import Gpu
from quantstudy.processes.child import collect_garbage_rarely
from quantstudy.vllm_plugin import dry_run, pretended_gpu


def read_torchao_recipe(recipe):
    from torchao.core.config import config_from_dict
    from transformers import TorchAoConfig

    return TorchAoConfig(config_from_dict(recipe), modules_to_not_convert=["lm_head"]).to_dict()


def read_bitsandbytes_recipe(recipe):
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(**recipe, llm_int8_skip_modules=["lm_head"]).to_dict()


def read_llm_compressor_recipe(recipe):
    """The library derives its config from a model's layers, so it gets a model of one layer."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from llmcompressor.recipe import Recipe

    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(128, 128), "lm_head": torch.nn.Linear(128, 128)})
    apply_quantization_config(model, Recipe.create_instance(json.dumps(recipe)).modifiers[-1].resolved_config)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text("{}")
        compressor.update_config(folder)
        return json.loads(config.read_text())["quantization_config"]


READERS = {
    "torchao": read_torchao_recipe,
    "bitsandbytes": read_bitsandbytes_recipe,
    "llmcompressor": read_llm_compressor_recipe,
}


def settings_of(section, prefix=""):
    """Every value in vLLM's config, by its dotted name."""
    settings = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name, None)
        if dataclasses.is_dataclass(value):
            settings |= settings_of(value, f"{prefix}{field.name}.")
        else:
            settings[prefix + field.name] = type(value).__name__ if " at 0x" in repr(value) else repr(value)
    return settings


def front_end_arguments(command):
    """Those that are no part of the engine's config."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    of_engine = {field.name for field in dataclasses.fields(AsyncEngineArgs)} | {"model_tag", "config"}
    parsed = dry_run._parsers()[0].parse_args(command[1:])
    return {name: repr(value) for name, value in vars(parsed).items() if name not in of_engine}


def attention_backend(config):
    """The one that vLLM's own selection gives this model, or its refusal."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    model = config.model_config
    asked = AttentionSelectorConfig(
        model.get_head_size(), model.dtype, config.cache_config.cache_dtype, None, model.use_mla
    )
    with set_current_vllm_config(config), pretended_gpu.without_kernels():
        return current_platform.get_attn_backend_cls(config.attention_config.backend, asked).rpartition(".")[2]


def would_build_deep_gemm():
    from vllm.utils import deep_gemm

    with mock.patch.object(deep_gemm, "has_deep_gemm", lambda: True):  # only the build for GPUs has it
        return bool(deep_gemm.is_deep_gemm_supported.__wrapped__())


def check(case):
    from vllm import envs

    pretended_gpu.choose(list(map(Gpu.model_validate, case["gpus"])))
    if case["recipe"]:
        written = READERS[case["library"]](case["recipe"])
        if case["load"] == "checkpoint":
            config = json.loads(Path(case["source"], "config.json").read_text()) | {"quantization_config": written}
            Path(case["folder"]).mkdir(parents=True, exist_ok=True)
            Path(case["folder"], "config.json").write_text(json.dumps(config))
    config = dry_run.engine_config(case["command"])
    kernels = (
        {"attention": attention_backend(config), "deep_gemm": would_build_deep_gemm()} if case.get("kernels") else {}
    )
    return kernels | {
        "compilation_mode": config.compilation_config.mode.name,
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
        "largest_graph": config.compilation_config.max_cudagraph_capture_size,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "quantization": config.quant_config and config.quant_config.get_name(),
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "devices": config.parallel_config.world_size,
        "all_reduce_needs_nvcc": envs.VLLM_ALLREDUCE_USE_FLASHINFER
        or config.compilation_config.pass_config.fuse_allreduce_rms,
        "compile_cache_key": config.compute_hash(),
        "settings": settings_of(config),
        "front_end": front_end_arguments(case["command"]),
    }


def main(cases_file, answers_file):
    pretended_gpu.install()
    if not find_spec("flashinfer"):  # vLLM passes over a backend that it cannot import, and a GPU's lock has this one
        from vllm.utils import flashinfer

        flashinfer.has_flashinfer()  # cached, so the stand-ins below do not change it
        for part in ("", ".decode", ".prefill", ".utils", ".page", ".cascade", ".mla"):
            sys.modules[f"flashinfer{part}"] = mock.MagicMock(__spec__=mock.Mock())
    answers = {}
    for name, case in json.loads(Path(cases_file).read_text()).items():
        try:
            with mock.patch.dict(os.environ, case["env"]):
                answers[name] = check(case)
        except Exception as error:
            traceback.print_exc()
            answers[name] = {"error": f"{type(error).__name__}: {error}"}
    Path(answers_file).write_text(json.dumps(answers))


if __name__ == "__main__":
    collect_garbage_rarely()
    main(*sys.argv[1:])
