# From a traffic file to replicas and cost: rag-8b.yaml, for a small machine.
# Needs two cores and 8 GB of memory. Run it from the project's folder. The trace is made up, to show the format.
name: rag-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [w8a8]
modes: [eager]
workloads:
  - {name: rag, trace: params/rag-small.csv}
slo: {ttft_ms: 2000, tpot_ms: 500, percentile: 80, search_seconds: 10}
target_rate: 5
price_per_hour: 0.1
rounds: 6
precision: off
accuracy_seconds: 30
