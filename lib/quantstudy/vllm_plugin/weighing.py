from quantstudy.vllm_plugin.worker_metrics import *  # noqa: F403  MOVED
