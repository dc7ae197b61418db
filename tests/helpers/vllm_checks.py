"""Puts GPU commands through vLLM's own checks, without a GPU: python vllm_checks.py CASES.json ANSWERS.json

It needs a process of its own, because vLLM settles on a platform once, on import. The CPU build has the Python of the
CUDA platform too, so either build will do.
"""

import json
import os
import sys
import tempfile
import traceback
import types
from pathlib import Path
from unittest import mock

gpu = {"capability": (9, 0), "memory_bytes": 0, "count": 1}  # what the device queries answer


def pretend_gpu():
    """vLLM's CUDA platform as it is, but for its questions to the device."""
    # The kernels link to the driver, and no check runs one.
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Pretended(CudaPlatformBase):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*gpu["capability"]))
        get_device_total_memory = classmethod(lambda cls, device_id=0: gpu["memory_bytes"])
        get_device_name = classmethod(lambda cls, device_id=0: "pretended GPU")
        device_count = classmethod(lambda cls: gpu["count"])

    vllm.platforms.current_platform = Pretended()
    from vllm import _custom_ops
    from vllm.config import vllm as engine_config

    engine_config.HAS_TRITON = True  # Triton finds no driver here, and vLLM would fall back to its older model runner
    _custom_ops.cutlass_scaled_mm_supports_fp8 = lambda capability: capability >= 89
    _custom_ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: capability >= 90


def make_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message):
        raise ValueError(message)

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = serve.error = refuse
    return parser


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


def check(case, parser):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.import_utils import resolve_obj_by_qualname

    gpu.update(case["gpu"])
    if case["recipe"]:
        written = READERS[case["library"]](case["recipe"])
        if case["load"] == "checkpoint":
            config = json.loads(Path(case["source"], "config.json").read_text()) | {"quantization_config": written}
            Path(case["folder"]).mkdir(parents=True, exist_ok=True)
            Path(case["folder"], "config.json").write_text(json.dumps(config))
    args = parser.parse_args(case["command"][1:])
    ServeSubcommand().validate(args)
    args.model = args.model_tag
    for name in () if case.get("is_deployment") else (*args.middleware, args.worker_extension_cls):
        resolve_obj_by_qualname(name)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    return {
        "compilation_mode": config.compilation_config.mode.name,
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
        "largest_graph": config.compilation_config.max_cudagraph_capture_size,
        "quantization": config.quant_config and config.quant_config.get_name(),
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "devices": config.parallel_config.world_size,
        "compile_cache_key": config.compute_hash(),
    }


def main(cases_file, answers_file):
    pretend_gpu()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would not see the pretended GPU
    parser, answers = make_parser(), {}
    for name, case in json.loads(Path(cases_file).read_text()).items():
        try:
            with mock.patch.dict(os.environ, case["env"]):
                answers[name] = check(case, parser)
        except Exception as error:
            traceback.print_exc()
            answers[name] = {"error": f"{type(error).__name__}: {error}"}
    Path(answers_file).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
