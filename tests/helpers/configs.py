"""Configs without weights, in the shapes of well-known models. Planning needs nothing more."""

import json
import shutil

from quantstudy.config.loader import check_study
from quantstudy.hardware import Machine, detect_machine
from quantstudy.paths import READY_STUDIES
from quantstudy.planning.planner import make_plan
from quantstudy.schemes.server_spec import serve_command


def _decoder(family, hidden, width, layers, heads, kv_heads, vocabulary, context, tied=False, **more):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
    } | more


SMOL_135M = _decoder("Llama", 576, 1536, 30, 9, 3, 49152, 8192, tied=True)
QWEN_06B = _decoder("Qwen3", 1024, 3072, 28, 16, 8, 151936, 40960, tied=True, head_dim=128)
QWEN_32B = _decoder("Qwen3", 5120, 25600, 64, 64, 8, 151936, 40960, head_dim=128)
QWEN_7B = _decoder("Qwen2", 3584, 18944, 28, 28, 4, 152064, 32768)
MISTRAL_7B = _decoder("Mistral", 4096, 14336, 32, 32, 8, 32768, 32768)
LLAMA_8B = _decoder("Llama", 4096, 14336, 32, 32, 8, 128256, 8192)
LLAMA_70B = _decoder("Llama", 8192, 28672, 80, 64, 8, 128256, 131072)
QWEN_72B = _decoder("Qwen2", 8192, 29568, 80, 64, 8, 152064, 32768)
MIXTRAL = _decoder("Mixtral", 4096, 14336, 32, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2)

GEMMA_4B = {  # it relies on its class for the heads and the vocabulary
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    }
    | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
}
HYBRID_9B = _decoder("Qwen3_5", 4096, 12288, 32, 16, 4, 248320, 262144, head_dim=256) | {
    "model_type": "qwen3_5_text",
    "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 8,
    "mamba_ssm_dtype": "float32",
}
LATENT_16B = _decoder("DeepseekV2", 2048, 10944, 27, 16, 16, 102400, 163840) | {
    "model_type": "deepseek_v2",
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
FP4_EXPERTS = _decoder("DeepseekV4", 4096, 2048, 2, 64, 1, 1024, 8192, head_dim=512) | {  # vLLM never compiles it
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "compress_ratios": [0, 4],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 4096},
}
GPT2 = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def _compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": ["lm_head"],
        "config_groups": {"all": group},
    }


W4A16 = _compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128})
W8A8 = _compressed(
    "int-quantized",
    {"num_bits": 8, "type": "int", "strategy": "channel"},
    {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
)

NO_TOOLKIT = {"can_build_kernels": False, "has_cuda_toolkit": False}

# What stands in for each model that a ready study names.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOL_135M,
    "HuggingFaceTB/SmolLM2-360M-Instruct": _decoder("Llama", 960, 2560, 32, 15, 5, 49152, 8192, tied=True),
    "Qwen/Qwen3-0.6B": QWEN_06B,
    "Qwen/Qwen2.5-7B-Instruct": QWEN_7B,
    "mistralai/Mistral-7B-Instruct-v0.3": MISTRAL_7B,
    "meta-llama/Meta-Llama-3-8B": LLAMA_8B,
    "unsloth/Meta-Llama-3.1-70B-bnb-4bit": LLAMA_70B | {"quantization_config": NF4},
    "hugging-quants/Meta-Llama-3.1-70B-BNB-NF4-BF16": LLAMA_70B | {"quantization_config": NF4},
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": _decoder("Llama", 2048, 8192, 24, 32, 32, 49152, 8192, tied=True),
    "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16": LLAMA_8B | {"quantization_config": W4A16},
    "neuralmagic/Meta-Llama-3.1-8B-Instruct-quantized.w8a8": LLAMA_8B | {"quantization_config": W8A8},
}

# The GPUs that each ready study's comment asks for.
GPU_STUDIES = {
    "gpu-check": "9.0,80,1",
    "llama3-8b-gpu": "9.0,80,1",
    "rag-8b": "9.0,80,1",
    "llama3-70b-bnb": "8.0,32,2",
    "chat-accuracy": "8.9,24,1",
    "mistral-7b-awq": "8.6,24,1",
    "quick": "8.0,40,1",
}


def write_config(folder, config, quantization=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    return str(folder)


def write_stand_ins(root):
    """With `root` as the working folder, each hub id is a folder."""
    for name, config in STAND_INS.items():
        write_config(root / name, config)
    shutil.copytree(READY_STUDIES, root / "params", dirs_exist_ok=True)  # for the files that they name
    (root / "mistralai/Mistral-7B-Instruct-v0.3/params.json").write_text("{}")  # of its second layout


def cpu(gigabytes=64):
    memory = int(gigabytes * 1e9)
    return Machine(
        processor="test", cores=2, cpu_flags=["avx2", "avx512f"], memory_bytes=memory, free_memory_bytes=memory
    )


def plan_for(model, gpus=None, **parameters):
    machine = detect_machine(gpus) if isinstance(gpus, str) else gpus or cpu()
    return make_plan(check_study({"model": model, "fair_baseline": False} | parameters), machine)


def deployment(variant):
    return serve_command(variant.server, "deploy")


def deployed(variant):
    return deployment(variant).in_shell()
