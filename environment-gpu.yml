# For NVIDIA GPUs. PyTorch, vLLM and the CUDA libraries come from locks/gpu.txt; Triton needs a compiler at run time.
name: quantstudy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - gxx=14
  - uv
