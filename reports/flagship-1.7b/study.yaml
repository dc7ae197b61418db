# quantstudy wrote this file, which repeats the run from any folder.
name: flagship-1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
revision: 31b70e2e869a7173562077fd711b654946d38674
schemes:
- {name: int8wo, scheme: int8wo, calibration: null}
- {name: int4wo, scheme: int4wo, calibration: null}
- {name: gptq, scheme: gptq, calibration: null}
- {name: bnb-nf4, scheme: bnb-nf4, calibration: null}
- {name: w8a8, scheme: w8a8, calibration: null}
- {name: auto-9bit, scheme: auto, bits: 9.0, calibration: null}
modes: [compiled]
calibration: {source: builtin, samples: 8, length: 256}
workloads:
- prefix_tokens: 256
  name: chat
  input_tokens: [288]
  output_tokens: [16]
  concurrency: [1]
  requests: 1
rounds: 6
precision: null
slo: {ttft_ms: 4000.0, tpot_ms: 500.0, percentile: 80.0, search: false}
price_per_hour: 0.1
target_rate: 1.0
tasks:
- {name: wikitext_openings}
limit: 24
context_length: 512
accuracy_budget: {recovery: 95.0}
task_dir: inputs/6c27a9fb
engine_args: {max_num_batched_tokens: 128}
