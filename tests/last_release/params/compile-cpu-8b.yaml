# What does turning off torch.compile cost W4A16 and W8A8 on a CPU, and is TORCHDYNAMO_DISABLE=1 the same as eager?
# Needs a server CPU with AVX-512 (AMX is better), 16 GB of disk and 32 GB of memory; with more, more ratios are paired.
name: compile-cpu-8b
model: RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16  # measured as it is, under the name `baseline`
schemes:
  - {name: w8a8, checkpoint: neuralmagic/Meta-Llama-3.1-8B-Instruct-quantized.w8a8}
  # vLLM cannot start compiled while Dynamo is off, so these two have the one mode.
  - {name: w4a16-no-dynamo, scheme: baseline, modes: [eager], env: {TORCHDYNAMO_DISABLE: 1}}
  - name: w8a8-no-dynamo
    checkpoint: neuralmagic/Meta-Llama-3.1-8B-Instruct-quantized.w8a8
    modes: [eager]
    env: {TORCHDYNAMO_DISABLE: 1}
modes: [eager, compiled]
tasks: []
