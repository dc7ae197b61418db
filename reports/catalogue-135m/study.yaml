# quantstudy wrote this file, which repeats the run from any folder.
name: catalogue-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
- scheme: baseline
  calibration: null
  modes: [eager, compiled]
  name: baseline
- scheme: int8wo
  calibration: null
  modes: [eager, compiled]
  name: int8wo
- scheme: w8a8
  calibration: null
  modes: [eager, compiled]
  name: w8a8
- scheme: smoothquant
  calibration: null
  modes: [eager, compiled]
  name: smoothquant
- scheme: gptq
  calibration: null
  modes: [eager, compiled]
  name: gptq
- scheme: auto
  calibration: null
  modes: [eager, compiled]
  name: auto
- name: gptq-a8
  scheme: gptq
  calibration: null
  env: {VLLM_CPU_INT4_W4A8: '1'}
- {scheme: int4wo, calibration: null, name: int4wo}
- {scheme: int8dq, calibration: null, name: int8dq}
- {scheme: float8wo, calibration: null, name: float8wo}
- {scheme: float8dq, calibration: null, name: float8dq}
- {scheme: w4a16, calibration: null, name: w4a16}
- {scheme: imatrix, calibration: null, name: imatrix}
- {scheme: awq, calibration: null, name: awq}
- {scheme: autoround, calibration: null, name: autoround}
- {scheme: bnb-nf4, calibration: null, name: bnb-nf4}
- {scheme: bnb-int8, calibration: null, name: bnb-int8}
- {scheme: kv-fp8, calibration: null, name: kv-fp8}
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
- {name: lambada_openai}
- {name: arc_easy}
accuracy_seconds: 40.0
context_length: 512
accuracy_budget: {recovery: 90.0}
engine_args: {max_num_batched_tokens: 512}
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
