# ./run builds this by itself. To have it as an environment of your own:
#   conda env create -f environment-gpu.yml && conda run -n quantstudy ./run install
# For NVIDIA GPUs. PyTorch, vLLM and the CUDA libraries come from locks/gpu.txt; Triton needs a compiler at run time.
name: quantstudy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - gxx=14
  - uv
