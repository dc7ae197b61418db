# Which of all the schemes that run on a CPU is best for this model, on standard tasks?
# Needs 8 GB of memory and the tasks' data (from the hub, or `data_dir`). Takes hours on two cores.
name: catalogue-cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes: [int8wo, int4wo, int8dq, float8wo, awq, gptq, w4a16, w8a8, fp8, bnb-nf4, bnb-int8, kv-fp8]
modes: [eager, compiled]
tasks:
  - {name: wikitext, limit: 8}  # whole articles
  - lambada_openai
  - arc_easy
limit: 300
context_length: 1024
