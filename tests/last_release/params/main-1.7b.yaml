# Which of int4wo, int8wo, AWQ and bitsandbytes suits a chat model of 1.7B on a CPU, with and without torch.compile?
# Needs 22 GB of memory and the tasks' data (from the hub, or `data_dir`). The calibration, the requests and the
# rounds are sized for two cores, and gsm8k is left out for time.
name: main-1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
schemes: [int4wo, int8wo, {name: int8wo-saved, scheme: int8wo, load: checkpoint}, awq, bnb-nf4]
calibration: {samples: 8, length: 256}
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 8
precision: off
tasks: [builtin_chat, arc_easy, lambada_openai]
context_length: 1024
engine_args:
  max_num_batched_tokens: 256  # a compiled server warms up on one batch of this size
