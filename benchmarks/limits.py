"""Does any run that NVIDIA's aiconfigurator measured beat the plan's limit, and how far from it do they stay?"""

import pandas as pd
from common import options
from helpers import configs

MODELS = {
    "Qwen/Qwen3-32B": configs.QWEN_32B,
    "nvidia/Llama-3.1-8B-Instruct-FP8": configs.LLAMA_8B | {"max_position_embeddings": 131072},
    "meta-llama/Llama-3.1-70B": configs.LLAMA_70B,
}
FORMATS = {"": None, "fp8": configs.BLOCK_FP8, "fp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


def least_tpot_ms(run: pd.Series) -> float:
    """The runs' flags are unknown, so a quantized one is given a KV cache in FP8."""
    name = f"{run['model']}-{run['precision']}"
    model = configs.write_config(chosen.folder / name, MODELS[run["model"]], FORMATS[run["precision"]])
    workload = {"name": "run"} | run[["input_tokens", "output_tokens", "concurrency"]].to_dict()
    settings = {"schemes": [], "modes": "compiled", "tasks": [], "tensor_parallel": run["tensor_parallel"]}
    settings["engine_args"] = {"kv_cache_dtype": "fp8" if run["precision"] else "auto"}
    card = f"{run['gpu'].removesuffix('_sxm')}x{run['tensor_parallel']}"
    (variant,) = configs.plan_for(model, card, workloads=[workload], **settings).variants
    return variant.least_tpot_ms["run"]


chosen = options(__doc__, runs="vllm-speed.csv")
runs = pd.read_csv(chosen.runs, keep_default_na=False)
runs["ratio"] = runs["tpot_ms"] / runs.apply(least_tpot_ms, axis=1)
print(f"{(runs['ratio'] < 1).sum()} of {len(runs)} runs beat their limit. Measured TPOT over the limit:")
users = pd.cut(runs["concurrency"], [0, 4, 32, 1024], labels=["1 to 4", "5 to 32", "more"])
gpus = runs["tensor_parallel"].map(lambda count: "1" if count == 1 else "2 to 8")
print(runs.groupby([gpus, users])["ratio"].agg(["count", "min", "median", "max"]).round(2))
