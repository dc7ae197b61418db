# How do latency, memory and energy grow with the prompt, for a 70B model in NF4?
# Needs two GPUs of 32 GB or more and 45 GB of disk.
name: llama3-70b-bnb
model: unsloth/Meta-Llama-3.1-70B-bnb-4bit
pipeline_parallel: 2  # a bitsandbytes checkpoint cannot be split by tensor parallelism
modes: [eager]
workloads:
  - {name: prompt, input_tokens: [512, 768, 1024, 1536, 2048, 3072, 4096, 6144], output_tokens: 32, concurrency: 2}
rounds: 5
tasks: []
