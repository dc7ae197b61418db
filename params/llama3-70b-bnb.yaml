# How do latency and memory grow with the prompt, for a 70B model in NF4?
# Needs two GPUs of 32 GB or more and 45 GB of disk.
name: llama3-70b-bnb
model: hugging-quants/Meta-Llama-3.1-70B-BNB-NF4-BF16
pipeline_parallel: 2  # a bitsandbytes checkpoint cannot be split by tensor parallelism
modes: [eager]
workloads:
  - {name: prompt-512, input_tokens: 512, output_tokens: 32, concurrency: 2}
  - {name: prompt-768, input_tokens: 768, output_tokens: 32, concurrency: 2}
  - {name: prompt-1024, input_tokens: 1024, output_tokens: 32, concurrency: 2}
  - {name: prompt-1536, input_tokens: 1536, output_tokens: 32, concurrency: 2}
  - {name: prompt-2048, input_tokens: 2048, output_tokens: 32, concurrency: 2}
  - {name: prompt-3072, input_tokens: 3072, output_tokens: 32, concurrency: 2}
  - {name: prompt-4096, input_tokens: 4096, output_tokens: 32, concurrency: 2}
  - {name: prompt-6144, input_tokens: 6144, output_tokens: 32, concurrency: 2}
rounds: 5
tasks: []
