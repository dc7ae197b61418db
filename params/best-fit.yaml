# What is the closest model that fits in the bytes of a 4-bit checkpoint, for the requests of this log?
# Needs two cores and 13 GB of memory. Run it from the project's folder. The log is that of own-command.yaml.
name: best-fit
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_size: 114MB
schemes: [gptq, awq, autoround, w4a16]
modes: [compiled]
log: params/own-command/requests.jsonl.gz
public_log: true
