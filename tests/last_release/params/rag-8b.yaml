# What serves a RAG chatbot at 20 requests/s within its SLO, at the least cost?
# Needs one 80 GB GPU, 45 GB of disk and access to the gated model. Put in your own price, and your `trace` if you have one.
name: rag-8b
model: meta-llama/Meta-Llama-3-8B
schemes: [fp8, w8a8, awq, {scheme: fp8, kv_cache_dtype: fp8}]
modes: [compiled]
workloads:
  # Four system prompts with their tools, then the retrieved passages and the question.
  - {name: rag, input_tokens: 3500-4500, prefix_tokens: 3000, prefixes: 4, output_tokens: 100-300, rate: 10}
slo: {ttft_ms: 1000, tpot_ms: 50}
target_rate: 20
price_per_hour: 3
rounds: 4
race: true
