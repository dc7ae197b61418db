# Which of the schemes that run on a CPU is best for this model, on standard tasks, and what does a search add?
# Needs 8 GB of memory and the tasks' data (from the hub, or `data_dir`). It is sized for two cores.
name: catalogue-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [int8wo, int4wo, int8dq, float8wo, float8dq, awq, gptq, imatrix, autoround, w4a16, w8a8, smoothquant, fp8,
          bnb-nf4, bnb-int8, auto]
modes: [eager]  # compile-cpu-small has what torch.compile adds
workloads:
  - {name: latency, input_tokens: 32, output_tokens: 8, concurrency: 1, requests: 1}
  - {name: throughput, input_tokens: 32, output_tokens: 8, concurrency: 4, requests: 4}
rounds: 5
precision: off
tasks: [wikitext, lambada_openai, arc_easy]
accuracy_budget: {recovery: 90}  # at 99, no quantization of so small a model is within it
accuracy_seconds: 30
context_length: 512
