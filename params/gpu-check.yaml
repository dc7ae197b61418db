# Does every scheme quantize, load and prove itself on this GPU? Run this first on a new one.
# Needs any NVIDIA GPU that vLLM supports and 14 GB of disk. Schemes that the GPU is too old for are skipped, with why.
name: gpu-check
model: Qwen/Qwen3-0.6B
schemes:
  - int8wo
  - int4wo
  - {scheme: int8dq, modes: [eager]}  # compiled, PyTorch may refuse its small batches; `check-gpu` tries that
  - float8wo
  - float8dq
  - awq
  - gptq
  - w4a16
  - w8a8
  - fp8
  - {scheme: w8a16, modes: [eager]}
  - {scheme: fp8-block, modes: [eager]}
  - {scheme: nvfp4, modes: [eager]}
  - {scheme: mxfp4, modes: [eager]}
  - {scheme: fp8, kv_scales: true, modes: [eager]}
  - {scheme: auto, size: 500MB, modes: [eager, compiled]}
  - bnb-nf4
  - bnb-int8
  - kv-fp8
  - {name: int8wo-saved, scheme: int8wo, load: checkpoint, modes: [eager]}
  - {name: int4wo-saved, scheme: int4wo, load: checkpoint, modes: [eager]}
  - {name: bnb-nf4-saved, scheme: bnb-nf4, load: checkpoint, modes: [eager]}
  - {name: fp8-on-the-fly, scheme: fp8, load: on-the-fly, modes: [eager]}
modes: [eager, graphs, compiled]
calibration: {samples: 32, length: 256}
rounds: 3
precision: off
limit: 100
