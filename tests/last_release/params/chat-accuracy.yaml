# What does quantizing cost a chat model in arithmetic, in following instructions and in reading long documents?
# Needs one GPU of 24 GB or more, 40 GB of disk, and the hub for the tasks and the calibration data.
name: chat-accuracy
model: Qwen/Qwen2.5-7B-Instruct
schemes: [fp8, w8a8, awq, gptq]
calibration: {source: HuggingFaceH4/ultrachat_200k, split: train_sft, column: messages, samples: 256, length: 2048}
modes: [compiled]
workloads: []
tasks:
  - {name: gsm8k, max_gen_tokens: 512}
  - ifeval
  - longbench_2wikimqa
limit: null
chat_template: true
context_length: 24576
