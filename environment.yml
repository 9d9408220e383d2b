# What ./dev installs with micromamba, mamba or conda.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  # Build
  - clangxx=22
  - compiler-rt=22
  - lld=22
  - sysroot_linux-64=2.28
  - patchelf=0.17
  - wheel=0
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - pip=26
  - scikit-build-core=1.1
  # Libraries
  - cli11=2.7
  - fmt=12.1
  - libhwy=1.4
  - nlohmann_json=3.12
  - tomlplusplus=3.3
  - xxhash=0.8
  - huggingface_hub=1.32
  - libparquet=25
  - numpy=2.5
  - pyarrow-core=25
  - safetensors=0.7
  - tokenizers=0.22
  # Tests and linters
  - gtest=1.18
  - openmpi=5
  - pytest=9.1
  - transformers=5.9
  - clang-tools=22
  - mypy=1.20
  - ruff=0.16
