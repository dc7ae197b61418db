# Which of the schemes that run on a CPU is best for this model, on standard tasks, and what does a search add?
# Needs 13 GB of memory and the tasks' data (from the hub, or `data_dir`). It is sized for two cores.
# `fp8` is left out: its emulation can take hours to score.
name: catalogue-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
  # Each compilation takes a minute, so only these have both modes.
  - {scheme: baseline, modes: [eager, compiled]}
  - {scheme: int8wo, modes: [eager, compiled]}
  - {scheme: w8a8, modes: [eager, compiled]}
  - {scheme: smoothquant, modes: [eager, compiled]}
  - {scheme: gptq, modes: [eager, compiled]}
  - {scheme: auto, modes: [eager, compiled]}
  - {name: gptq-a8, scheme: gptq, env: {VLLM_CPU_INT4_W4A8: 1}}  # with AMX, its activations are int8
  - int4wo
  - int8dq
  - float8wo
  - float8dq
  - w4a16
  - imatrix
  - awq
  - autoround
  - bnb-nf4
  - bnb-int8
  - kv-fp8
modes: [eager]
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 6
precision: off
tasks: [wikitext, lambada_openai, arc_easy]
accuracy_budget: {recovery: 90}  # the default of 99 suits far larger models
accuracy_seconds: 40
context_length: 512
engine_args:
  max_num_batched_tokens: 512  # a compiled server warms up on one batch of this size
