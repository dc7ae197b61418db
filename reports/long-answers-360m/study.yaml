# quantstudy wrote this file, which repeats the run from any folder.
name: long-answers-360m
model: HuggingFaceTB/SmolLM2-360M-Instruct
revision: a10cc1512eabd3dde888204e902eca88bddb4951
schemes:
- {name: int4wo, scheme: int4wo, calibration: null}
- {name: int8wo, scheme: int8wo, calibration: null}
- {name: awq, scheme: awq, calibration: null}
- {name: bnb-nf4, scheme: bnb-nf4, calibration: null}
workloads:
- name: one user
  input_tokens: [256]
  output_tokens: [256]
  concurrency: [1]
  requests: 1
- name: full server
  input_tokens: [256]
  output_tokens: [256]
  concurrency: [16]
  requests: 16
rounds: 4
tasks:
- {name: builtin_chat}
- {name: wikitext_openings, limit: 62}
- {name: lambada_openai, limit: 1000}
- {name: arc_easy, limit: 600}
task_dir: params/tasks
