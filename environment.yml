# ./run builds this by itself. To have it as an environment of your own:
#   conda env create -f environment.yml && conda run -n quantstudy ./run install
# What pip cannot give: a CPU build of PyTorch, the C++ compiler that torch.compile calls, and the allocator
# that vLLM wants. Everything else comes from locks/cpu.txt.
name: quantstudy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - torchvision=0.28.*=cpu*
  - gxx=14
  - gperftools
  - libnuma
  - uv
