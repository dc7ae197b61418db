# Which of the five main schemes suits a model of 360M on a CPU?
# Needs 12 GB of memory. It is sized for two cores, on which it took 53 minutes with AVX2.
name: main-360m
model: HuggingFaceTB/SmolLM2-360M-Instruct
schemes: [int8wo, int4wo, awq, bnb-nf4]
calibration: {samples: 8, length: 128}
workloads:
  - {name: latency, input_tokens: 16, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 16, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 6
precision: off
tasks: [builtin]
limit: 40
engine_args:
  max_num_batched_tokens: 256  # a compiled server warms up on one batch of this size
