# What does regular AWQ gain for Mistral 7B on long prompts, on a small GPU?
# Needs one 24 GB GPU, 20 GB of disk, 32 GB of memory and access to the model.
name: mistral-7b-awq
model: mistralai/Mistral-7B-Instruct-v0.3
schemes: [awq-128]
workloads:
  - {name: latency, input_tokens: 4096, output_tokens: 128, concurrency: 1}
  - {name: throughput, input_tokens: 4096, output_tokens: 128, concurrency: 8}
rounds: 5
