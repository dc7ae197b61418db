# quantstudy wrote this file, which repeats the run from any folder.
name: main-360m
model: HuggingFaceTB/SmolLM2-360M-Instruct
schemes:
- {scheme: int8wo, calibration: null, name: int8wo}
- {scheme: int4wo, calibration: null, name: int4wo}
- {scheme: awq, calibration: null, name: awq}
- {scheme: bnb-nf4, calibration: null, name: bnb-nf4}
calibration: {source: builtin, samples: 8, length: 128}
workloads:
- name: latency
  input_tokens: [16]
  output_tokens: [8]
  concurrency: [1]
  requests: 1
- name: throughput
  input_tokens: [16]
  output_tokens: [8]
  concurrency: [4]
  requests: 4
rounds: 6
precision: null
tasks:
- {chat_template: false, name: builtin_perplexity}
- {chat_template: false, name: builtin_last_word}
limit: 40
accuracy_budget: {recovery: 99.0}
engine_args: {max_num_batched_tokens: 256}
revision: a10cc1512eabd3dde888204e902eca88bddb4951
