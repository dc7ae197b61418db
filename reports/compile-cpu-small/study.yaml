# quantstudy wrote this file, which repeats the run from any folder.
name: compile-cpu-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
- {scheme: w4a16, calibration: null, name: w4a16}
- {scheme: w8a8, calibration: null, name: w8a8}
- name: w4a16-no-dynamo
  scheme: w4a16
  calibration: null
  modes: [eager]
  env: {TORCHDYNAMO_DISABLE: '1'}
- name: w8a8-no-dynamo
  scheme: w8a8
  calibration: null
  modes: [eager]
  env: {TORCHDYNAMO_DISABLE: '1'}
modes: [eager, compiled]
calibration: {source: builtin}
workloads:
- name: latency
  input_tokens: [16]
  output_tokens: [16]
  concurrency: [1]
  requests: 1
- name: throughput
  input_tokens: [16]
  output_tokens: [16]
  concurrency: [4]
  requests: 4
rounds: 8
precision: null
tasks:
- {name: wikitext}
accuracy_seconds: 40.0
context_length: 512
accuracy_budget: {recovery: 90.0}
engine_args: {max_num_batched_tokens: 128}
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
