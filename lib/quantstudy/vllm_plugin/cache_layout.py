from quantstudy.vllm_plugin.meta_engine import *  # noqa: F403  MOVED
