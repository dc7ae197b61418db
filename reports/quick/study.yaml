# quantstudy wrote this file, which repeats the run from any folder.
name: quick
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
schemes:
- {name: int8wo, scheme: int8wo, calibration: null}
- {name: int4wo, scheme: int4wo, calibration: null}
- {name: awq, scheme: awq, calibration: null}
- {name: bnb-nf4, scheme: bnb-nf4, calibration: null}
calibration: {samples: 8, length: 128}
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
rounds: 4
timing_seconds: 10.0
tasks:
- {name: builtin}
accuracy_seconds: 60.0
engine_args: {max_num_batched_tokens: 512}
