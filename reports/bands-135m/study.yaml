# quantstudy wrote this file, which repeats the run from any folder.
name: bands-135m
model: HuggingFaceTB/SmolLM2-135M-Instruct
schemes:
- {scheme: int8wo, calibration: null, name: int8wo}
- {scheme: w8a8, calibration: null, name: w8a8}
- {scheme: smoothquant, calibration: null, name: smoothquant}
- {scheme: int8dq, calibration: null, name: int8dq}
- {scheme: float8wo, calibration: null, name: float8wo}
- {scheme: bnb-int8, calibration: null, name: bnb-int8}
- {scheme: kv-fp8, calibration: null, name: kv-fp8}
- {scheme: gptq, calibration: null, name: gptq}
- {scheme: awq, calibration: null, name: awq}
- {scheme: imatrix, calibration: null, name: imatrix}
- {scheme: w4a16, calibration: null, name: w4a16}
- {scheme: int4wo, calibration: null, name: int4wo}
- {scheme: bnb-nf4, calibration: null, name: bnb-nf4}
modes: [eager]
workloads: []
tasks:
- {name: builtin_chat, limit: 64, chat_template: true, max_gen_tokens: 64, 
    input_tokens: 1024}
- {name: wikitext_openings, limit: 62}
- {name: lambada_openai, limit: 500}
- {name: arc_easy, limit: 300}
context_length: 1024
task_dir: inputs/6c27a9fb
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
