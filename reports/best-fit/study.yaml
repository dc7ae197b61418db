# quantstudy wrote this file, which repeats the run from any folder.
name: best-fit
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
log: params/own-command/requests.jsonl.gz
public_log: true
schemes:
- {name: gptq, scheme: gptq, calibration: null}
- {name: awq, scheme: awq, calibration: null}
- {name: autoround, scheme: autoround, calibration: null}
- {name: w4a16, scheme: w4a16, calibration: null}
max_size: 114000000
modes: [compiled]
