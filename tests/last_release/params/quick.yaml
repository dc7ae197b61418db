# A first look: five schemes of a small model, with and without torch.compile.
# Needs two CPU cores and 8 GB of memory, or any NVIDIA GPU that vLLM supports. Every size is cut down for time, so
# the intervals are wide: start a real study from the defaults (docs/parameters.md), not from this file.
name: quick
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [int8wo, int4wo, awq, bnb-nf4]
calibration: {samples: 8, length: 128}
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 4
timing_seconds: 10
tasks: [builtin]
accuracy_seconds: 60
engine_args:
  max_num_batched_tokens: 512  # a compiled server warms up on one batch of this size
