"""How a scheme's servers are set up, in whichever mode. Nothing else looks into the user's flags."""

from typing import Any

from pydantic import BaseModel

from quantstudy.config.flags import Flags

# They say how others reach a deployed server. A study's own server has a port, a name and a key of its own.
ONLY_DEPLOYED = {
    *["port", "served_model_name", "api_key", "root_path", "api_server_count", "disable_log_stats"],
    *["ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "enable_prefix_caching"],
}
# Settings that are known to leave a model's predictions as they are. Any other gives an entry scores of its own.
_HARMLESS = {
    *ONLY_DEPLOYED,
    *["max_model_len", "max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold", "scheduling_policy"],
    *["gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "cpu_offload_gb"],
    *["async_scheduling", "stream_interval", "max_cudagraph_capture_size", "cudagraph_capture_sizes"],
    *["enable_log_requests", "uvicorn_log_level", "disable_uvicorn_access_log", "download_dir", "hf_token"],
    *["OMP_NUM_THREADS", "VLLM_CPU_OMP_THREADS_BIND", "KMP_BLOCKTIME", "VLLM_LOGGING_LEVEL", "NCCL_DEBUG"],
    *["VLLM_API_KEY", "HF_TOKEN", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"],
}


class Settings(BaseModel):
    flags: Flags = {}  # the user's `engine_args`, under vLLM's own names, but for those that the next three hold
    kv_cache_dtype: str = "auto"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    env: dict[str, str] = {}
    files: dict[str, str] = {}  # a fingerprint of each file and model that a flag names
    context: int | None = None  # the longest request, if the flags make that other than the model's

    @property
    def shaping_predictions(self) -> list[Any]:
        own = {name: value for name, value in (self.flags | self.env).items() if name not in _HARMLESS}
        return [own, self.kv_cache_dtype, self.tensor_parallel, sorted(self.files.values())]

    @property
    def data_parallel(self) -> int:
        return self.flags.get("data_parallel_size", 1)

    @property
    def has_expert_parallel(self) -> bool:
        return self.flags.get("enable_expert_parallel", False)

    @property
    def max_model_len(self) -> int | None:
        """None also for `auto`, which vLLM reads as -1."""
        return max(0, self.flags.get("max_model_len") or 0) or None

    @property
    def max_num_seqs(self) -> int | None:
        return self.flags.get("max_num_seqs")

    @property
    def kv_cache_bytes(self) -> int | None:
        return self.flags.get("kv_cache_memory_bytes")

    @property
    def has_fp8_kv_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    @property
    def offloaded_bytes(self) -> float:
        """From each GPU."""
        return self.flags.get("cpu_offload_gb", 0) * 2**30

    @property
    def offloaded_share(self) -> float:
        """Of the blocks, which vLLM then fetches ahead of their turn."""
        group = self.flags.get("offload_group_size")
        return self.flags.get("offload_num_in_group", 1) / group if group else 0

    @property
    def quantization(self) -> str | None:
        """One of vLLM's own, applied on the fly."""
        return self.flags.get("quantization")

    @property
    def draft_model(self) -> str | None:
        return self.flags.get("spec_model") or self.flags.get("speculative_config", {}).get("model")

    @property
    def speculates(self) -> bool:
        return bool(self.draft_model or self.flags.get("speculative_config"))

    @property
    def compiles_for_fixed_sizes(self) -> bool:
        return bool(self.flags.get("compilation_config", {}).get("compile_sizes"))

    @property
    def parses_calls(self) -> bool:
        return bool(self.flags.get("enable_auto_tool_choice"))

    @property
    def chat_template(self) -> str | None:
        """Its own, as a file's name or as text."""
        return self.flags.get("chat_template")

    @property
    def serves_other_media(self) -> bool:
        return self.flags.get("language_model_only") is False
