# quantstudy wrote this file, which repeats the run from any folder.
name: search-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
- {scheme: auto, calibration: null, name: auto}
- {scheme: w8a8, calibration: null, name: w8a8}
- {scheme: int8wo, calibration: null, name: int8wo}
- {scheme: w4a16, calibration: null, name: w4a16}
- {scheme: imatrix, calibration: null, name: imatrix}
- {scheme: gptq, calibration: null, name: gptq}
- {scheme: awq, calibration: null, name: awq}
modes: [eager]
calibration: {source: builtin}
workloads:
- name: latency
  input_tokens: [32]
  output_tokens: [8]
  concurrency: [1]
  requests: 1
- name: throughput
  input_tokens: [32]
  output_tokens: [8]
  concurrency: [4]
  requests: 4
rounds: 6
precision: null
tasks:
- {name: wikitext}
accuracy_seconds: 120.0
accuracy_budget: {recovery: 90.0}
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
