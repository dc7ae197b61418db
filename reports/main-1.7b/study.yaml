# quantstudy wrote this file, which repeats the run from any folder.
name: main-1.7b
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
schemes:
- {scheme: int4wo, calibration: null, name: int4wo}
- {scheme: int8wo, calibration: null, name: int8wo}
- {name: int8wo-saved, scheme: int8wo, calibration: null, load: checkpoint}
- {scheme: awq, calibration: null, name: awq}
- {scheme: bnb-nf4, calibration: null, name: bnb-nf4}
calibration: {samples: 8, length: 256}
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
rounds: 8
precision: null
tasks:
- {name: builtin_chat, chat_template: true, max_gen_tokens: 64, input_tokens: 
    1024}
- {name: arc_easy}
- {name: lambada_openai}
context_length: 1024
engine_args: {max_num_batched_tokens: 256}
revision: 31b70e2e869a7173562077fd711b654946d38674
