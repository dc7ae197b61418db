from quantstudy.vllm_plugin.logprobs import *  # noqa: F403  MOVED
