# Which of all the schemes that run on a CPU is best for this model, on standard tasks?
# Needs 8 GB of memory and the tasks' data (from the hub, or `data_dir`). It is sized for two cores.
name: catalogue-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [int8wo, int4wo, int8dq, float8wo, float8dq, awq, gptq, w4a16, w8a8, fp8, bnb-nf4, bnb-int8, kv-fp8]
modes: [eager, compiled]
calibration: {samples: 32, length: 256}
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 6
precision: off
tasks:
  - {name: wikitext, limit: 4}  # whole articles
  - lambada_openai
  - arc_easy
limit: 100
context_length: 512
engine_args:
  max_num_batched_tokens: 512  # a compiled server warms up on one batch of this size
