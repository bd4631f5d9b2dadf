# conda env create -f environment.yml, from a clone. The other dependencies come from pyproject.toml.
name: bf16lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - llvmlite>=0.50
  - pytorch-cpu>=2.11
  - pip
  - pip:
      - --editable .
