"""A vLLM plugin, as a user's own code might be. It has the fault that the server's --additional-config names."""

import json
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


def register():
    for fault in (untraceable, hookless, crashing, strange):
        if json.dumps({"fault": fault.__name__}) in " ".join(sys.argv):
            fault()
