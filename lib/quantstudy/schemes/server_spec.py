"""How a scheme's servers are set up, the description of one variant's server, and the command that is made of it."""

import shlex
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from quantstudy.config.flags import Flags, as_words, merged
from quantstudy.models.checkpoint import Checkpoint
from quantstudy.processes import HOST
from quantstudy.redaction import shell_word

# Gloo and NCCL open ports of their own, whatever --host says.
WORKERS_ON_LOOPBACK = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_STUDYS_MIDDLEWARE = "quantstudy.vllm_plugin.middleware.AuthMiddleware"
QUEUE_LIMITS = ("max_num_queued_reqs", "max_num_queued_tokens")  # beyond which vLLM refuses a request
# They say how others reach a deployed server. A study's own server has a port, a name and a key of its own.
ONLY_DEPLOYED = {
    *["port", "served_model_name", "api_key", "root_path", "api_server_count", "disable_log_stats"],
    *["ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "enable_prefix_caching"],
    *QUEUE_LIMITS,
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
    """What the user asked of a scheme's servers, in whichever mode."""

    flags: Flags = {}  # the user's `engine_args`, under vLLM's own names, but for those that the next three hold
    kv_cache_dtype: str = "auto"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    env: dict[str, str] = {}
    files: dict[str, str] = {}  # a fingerprint of each file and model that a flag names
    context: int | None = None  # the longest request, if the flags make that other than the model's

    @property
    def shaping_predictions(self) -> list[Any]:
        shaping = {name: value for name, value in (self.flags | self.env).items() if name not in _HARMLESS}
        return [shaping, self.kv_cache_dtype, self.tensor_parallel, sorted(self.files.values())]

    @property
    def data_parallel(self) -> int:
        return self.flags.get("data_parallel_size", 1)

    @property
    def max_model_len(self) -> int | None:
        """The user's limit on a request. It is None also for `auto`, which vLLM reads as -1."""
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
    def quantization(self) -> str | None:
        """The quantization that the flags ask vLLM itself to apply on the fly."""
        return self.flags.get("quantization")

    @property
    def draft_model(self) -> str | None:
        return self.flags.get("spec_model") or self.flags.get("speculative_config", {}).get("model")

    @property
    def speculates(self) -> bool:
        return bool(self.draft_model or self.flags.get("speculative_config"))

    @property
    def has_adapters(self) -> bool:
        """Whether it loads LoRA adapters or a draft, which were trained on the model's own activations and tables."""
        method = self.flags.get("spec_method") or self.flags.get("speculative_config", {}).get("method", "")
        return bool(self.flags.get("enable_lora") or (self.speculates and not method.startswith(("ngram", "suffix"))))

    @property
    def parses_calls(self) -> bool:
        return bool(self.flags.get("enable_auto_tool_choice"))

    @property
    def chat_template(self) -> str | None:
        """The template that the flags give, as a file's name or as text."""
        return self.flags.get("chat_template")


class Setup(BaseModel):
    flags: Flags = {}
    env: dict[str, str] = {}


class ServerSpec(BaseModel):
    """What is measured and what is deployed share all that shapes a result. docs/method.md lists the rest."""

    folder: str  # that vLLM loads on the machine of the plan
    source: str | None = None  # that a deployment loads; None if it is the exported checkpoint
    shared: Setup = Setup()
    measuring: Setup = Setup()
    deploying: Setup = Setup()
    needs: str = ""  # to deploy it, beside vLLM
    differences: str = ""  # between the two, in a sentence


class Place(NamedTuple):
    """Where one start of a server is, and what it is called."""

    folder: str | None = None  # in place of the description's own
    names: tuple[str, ...] = ()
    host: str | None = HOST
    port: int | None = None
    gpus: tuple[int, ...] = ()  # as nvidia-smi numbers them
    keeps_host: bool = False  # that of the user's own command


class Command(NamedTuple):
    env: dict[str, str]
    words: list[str]

    def in_shell(self, *through: str) -> str:
        """Writes the command for a shell. `through` is a command that knows where vLLM is."""
        assignments = [f"{shlex.quote(name)}={shell_word(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, *map(shell_word, [*through, *self.words])])


def tokenizer_flags(model: Checkpoint) -> Flags:
    """The flags that deploy a given checkpoint with the model's tokenizer and template, as it was scored."""
    return {"tokenizer": model.where} | ({"tokenizer_revision": model.revision} if model.on_hub else {})


def on_gpus(gpus: tuple[int, ...]) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}


def serve_command(spec: ServerSpec, purpose: Literal["measure", "deploy"], place: Place | None = None) -> Command:
    """Makes the command of a server. Without a place it has no port, which is how a plan inspects it."""
    model, setup = command_parts(spec, purpose, place or Place())
    return Command(setup.env, ["vllm", "serve", model, *as_words(setup.flags)])


def command_parts(spec: ServerSpec, purpose: Literal["measure", "deploy"], place: Place) -> tuple[str, Setup]:
    """The model that a server's command loads, with its flags and variables."""
    extra = spec.deploying if purpose == "deploy" else spec.measuring
    flags = merged(spec.shared.flags, extra.flags)
    env = spec.shared.env | extra.env | (on_gpus(place.gpus) if place.gpus else {})
    if purpose == "deploy":
        loaded = spec.source or place.folder or spec.folder
        given = flags.pop("served_model_name", [])
        given = [given] if isinstance(given, str) else given
        names = [*given, *place.names, loaded] if place.names else given
        env = WORKERS_ON_LOOPBACK | env
    else:
        loaded = place.folder or spec.folder
        names = list(place.names)
    if place.port:
        flags |= {"port": place.port, "middleware": _STUDYS_MIDDLEWARE}
    flags |= {"served_model_name": list(dict.fromkeys(names)) or None}
    flags |= {} if place.keeps_host else {"host": place.host}
    return loaded, Setup(flags={name: value for name, value in flags.items() if value is not None}, env=env)
