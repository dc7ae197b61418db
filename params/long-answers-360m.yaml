# Which of int4wo, int8wo, AWQ and bitsandbytes suits a chat model, with and without torch.compile, at the lengths
# that torchao's authors published for vLLM? Needs two cores, 16 GB of memory and the tasks' data (from the hub, or
# `data_dir`). Each task has a fixed number of items, so that a loss is sized even after the budget is decided.
# Run it from the project's folder.
name: long-answers-360m
model: HuggingFaceTB/SmolLM2-360M-Instruct
schemes: [int4wo, int8wo, awq, bnb-nf4]
workloads:
  - {name: one user, input_tokens: 256, output_tokens: 256, concurrency: 1, requests: 1}
  - {name: full server, input_tokens: 256, output_tokens: 256, concurrency: 16, requests: 16}
rounds: 4
tasks:
  - builtin_chat
  - {name: wikitext_openings, limit: 62}
  - {name: lambada_openai, limit: 1000}
  - {name: arc_easy, limit: 600}
task_dir: params/tasks
