# Which scheme serves a chat product on a 1.7B model most cheaply, within its SLO?
# Needs 22 GB of memory and 10 GB of disk. Run it from the project's folder. It is sized for two slow cores, on which
# it takes about two hours; it can be resumed. It needs WikiText, from the hub or `data_dir`.
name: flagship-1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
schemes: [int8wo, int4wo, gptq, bnb-nf4, w8a8, {scheme: auto, bits: 9}]
modes: [compiled]
calibration: {samples: 8, length: 256}
workloads:
  - {name: chat, input_tokens: 288, prefix_tokens: 256, output_tokens: 16, concurrency: 1, requests: 1}
slo: {ttft_ms: 4000, tpot_ms: 500, percentile: 80, search: false}
target_rate: 1
price_per_hour: 0.1
rounds: 6
precision: off
# In the short passages of `builtin_perplexity`, this model's loss lies mostly in the first token (docs/method.md).
tasks: [wikitext_openings]
task_dir: params/tasks
limit: 24
context_length: 512
accuracy_budget: {recovery: 95}
engine_args:
  max_num_batched_tokens: 128  # a compiled server warms up on one batch of this size
