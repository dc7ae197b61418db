# No 4-bit scheme keeps 90% of this model's score, and the 8-bit ones have room to spare. What lies between them?
# Needs 10 GB of memory and WikiText (from the hub, or `data_dir`). It is sized for two cores.
name: search-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [auto, w8a8, int8wo, w4a16, imatrix, gptq, awq]
modes: [eager]
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 6
precision: off
tasks: [wikitext]
accuracy_budget: {recovery: 90}  # the default of 99 suits far larger models
accuracy_seconds: 120
