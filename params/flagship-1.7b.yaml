# Which scheme serves a chat product on a 1.7B model most cheaply, within its SLO?
# Needs 20 GB of memory and 25 GB of disk. It is sized for two cores, on which it takes hours; it can be resumed.
name: flagship-1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
schemes: [int8wo, int4wo, gptq, bnb-nf4, auto]
modes: [compiled]
calibration: {samples: 8, length: 256}
workloads:
  - {name: chat, input_tokens: 288, prefix_tokens: 256, output_tokens: 16, concurrency: 1, requests: 1}
slo: {ttft_ms: 8000, tpot_ms: 1200, percentile: 80, search_seconds: 40}
target_rate: 1
price_per_hour: 0.1
rounds: 5
precision: off
accuracy_budget: {recovery: 95}
accuracy_seconds: 240
engine_args:
  max_num_batched_tokens: 128  # a compiled server warms up on one batch of this size
