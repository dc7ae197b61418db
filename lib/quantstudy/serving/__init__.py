"""Starting, proving and stopping vLLM servers, from outside them."""

GPUS_VARIABLE = "QUANTSTUDY_GPUS"  # by which the launcher tells the supervisor which GPUs it has reserved
