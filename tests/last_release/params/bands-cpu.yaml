# Do the KL on a model's own answers and its loss on tasks go together, over the schemes that run on a CPU?
# Needs 13 GB of memory and the tasks' data (from the hub, or `data_dir`). It is sized for two cores.
name: bands-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [int8wo, w8a8, smoothquant, int8dq, float8wo, bnb-int8, kv-fp8, gptq, awq, imatrix, w4a16, int4wo, bnb-nf4]
modes: [eager]
workloads: []
# Every scheme answers the same items. With `auto`, one that is outside would stop before its loss is known.
tasks:
  - {name: builtin_chat, limit: 64}
  - {name: wikitext_openings, limit: 62}
  - {name: lambada_openai, limit: 500}
  - {name: arc_easy, limit: 300}
task_dir: params/tasks
context_length: 1024
