# Which scheme serves Llama 3 8B fastest to one user, and to as many as the GPU can take?
# Needs one 80 GB GPU (float8 needs capability 8.9, as an H100 has), 35 GB of disk and access to the gated model.
name: llama3-8b-gpu
model: meta-llama/Meta-Llama-3-8B
schemes:
  - int4wo-128
  - {name: int8wo-on-the-fly, scheme: int8wo, load: on-the-fly}
  - {name: int8wo-pre-quantized, scheme: int8wo, load: checkpoint}
  - float8
  - w4a16-128
modes: [eager, graphs, compiled]
workloads:
  - {name: latency, input_tokens: 256, output_tokens: 256, concurrency: 1, requests: 3}
  - {name: saturated, input_tokens: 256, output_tokens: 256, concurrency: 256, requests: 768}
rounds: 5
