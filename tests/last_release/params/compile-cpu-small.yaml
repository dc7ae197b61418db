# What does turning off torch.compile cost W4A16 and W8A8 on a CPU? compile-cpu-8b.yaml, for a small machine.
# Needs two cores, 8 GB of memory and WikiText (from the hub, or `data_dir`).
name: compile-cpu-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
  - w4a16
  - w8a8
  # vLLM cannot start compiled while Dynamo is off, so these two have the one mode.
  - {name: w4a16-no-dynamo, scheme: w4a16, modes: [eager], env: {TORCHDYNAMO_DISABLE: 1}}
  - {name: w8a8-no-dynamo, scheme: w8a8, modes: [eager], env: {TORCHDYNAMO_DISABLE: 1}}
modes: [eager, compiled]
workloads:
  - {name: latency, input_tokens: 16, output_tokens: 16, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 16, output_tokens: 16, concurrency: 4, requests: 4}
rounds: 8
precision: off
tasks: [wikitext]
accuracy_budget: {recovery: 90}  # the default of 99 suits far larger models
accuracy_seconds: 40
context_length: 512
engine_args:
  max_num_batched_tokens: 128  # a compiled server warms up on one batch of this size
