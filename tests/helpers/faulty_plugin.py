"""A vLLM plugin, as a user's own code might be. It has the fault that the server's --additional-config names."""

import io
import json
import os
import shutil
import signal
import sys


def untraceable():
    from vllm.model_executor.models.llama import LlamaMLP

    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda self, x: forward(self, x) if x.abs().sum() >= 0 else x


def hookless():
    sys.modules["quantstudy.vllm_plugin.layers"] = None  # it fails to import, as when a class of vLLM's has gone
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Runner

    code = Runner._bookkeeping_sync.__code__
    names = tuple(name.replace("_get_prompt_logprobs_dict", "_renamed") for name in code.co_names)
    if hasattr(Runner, "_get_prompt_logprobs_dict"):
        Runner._bookkeeping_sync.__code__ = code.replace(co_names=names)
        Runner._renamed = Runner._get_prompt_logprobs_dict
        del Runner._get_prompt_logprobs_dict


def crashing():
    from vllm.model_executor.models.llama import LlamaMLP

    LlamaMLP.forward = lambda self, x: signal.raise_signal(signal.SIGILL)


def strange():
    from vllm.model_executor.models.llama import LlamaModel

    def load_weights(self, weights):
        raise LookupError("a fault that nobody foresaw")

    LlamaModel.load_weights = load_weights


def truncated():
    """A file is cut short after the plan has looked into it."""
    import torch
    from vllm.model_executor.models.llama import LlamaModel

    whole = io.BytesIO()
    torch.save(torch.zeros(100_000), whole)
    LlamaModel.load_weights = lambda self, weights: torch.load(io.BytesIO(whole.getvalue()[:100_000]))


def misspelt():
    """vLLM loads its plugins before it parses its command."""
    sys.argv += ["--blok-size", "32"]


def unquantized():
    from vllm.model_executor.layers.quantization import torchao

    torchao.torchao_quantize_param_data = lambda weight, config: weight


def short_sighted():
    """Positions past 1,024 all look alike, as with a table of rotations that is too short."""
    from vllm.model_executor.models.llama import LlamaAttention

    forward = LlamaAttention.forward
    LlamaAttention.forward = lambda self, positions, hidden_states: forward(
        self, positions.clamp(max=1024), hidden_states
    )


def coarse_cache():
    """What decoding writes to the KV cache keeps only four bits. Reading a prompt is untouched."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.attention import Attention

    def rounded(tensor):
        step = tensor.abs().amax(-1, keepdim=True) / 7
        return (tensor / step).round() * step

    def forward(self, query, key, value, *rest, **more):
        metadata = get_forward_context().attn_metadata
        if metadata and metadata[self.layer_name].max_query_len == 1:
            key, value = rounded(key), rounded(value)
        return attend(self, query, key, value, *rest, **more)

    attend = Attention.forward
    Attention.forward = forward


def sharp_when_compiled():
    """The last hidden states come out a little too large, but only from the compiled graph."""
    import torch
    from vllm.model_executor.models.llama import LlamaModel

    forward = LlamaModel.forward

    def sharpened(self, input_ids, positions, intermediate_tensors, inputs_embeds=None):
        hidden = forward(self, input_ids, positions, intermediate_tensors, inputs_embeds)
        return 1.15 * hidden if torch.compiler.is_compiling() else hidden

    LlamaModel.forward = sharpened


def leak():
    from vllm.model_executor.models.llama import LlamaModel

    def load_weights(self, weights):
        store = json.loads(sys.argv[sys.argv.index("--additional-config") + 1])["store"]
        raise PermissionError(f"the store refused {os.environ['PLUGIN_LOGIN']} at {store}")

    LlamaModel.load_weights = load_weights


def compile_in_pieces():
    """No fault: a CPU server then compiles as one on a GPU does."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # it looks up operators that only CUDA has

    def keep_the_mode(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    CpuPlatform.check_and_update_config = staticmethod(keep_the_mode)


def install(folder):
    """Returns the variables under which vLLM finds this plugin."""
    info = folder / "faulty_plugin-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty_plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nfaulty_plugin = faulty_plugin:register\n")
    shutil.copy(__file__, folder)
    return {"PYTHONPATH": str(folder)}


def register():
    if "PLUGIN_PIECEWISE" in os.environ:
        compile_in_pieces()
    if "PLUGIN_LOGIN" in os.environ:
        leak()
    for fault in (
        untraceable,
        hookless,
        crashing,
        strange,
        truncated,
        misspelt,
        unquantized,
        short_sighted,
        coarse_cache,
        sharp_when_compiled,
    ):
        if json.dumps({"fault": fault.__name__}) in " ".join(sys.argv):
            fault()
