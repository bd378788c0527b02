# For sites that use conda. From the repository's root:
#   conda env create -f envs/environment.yaml && conda activate heldout && pip install --no-deps -e .
name: heldout
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.txt
