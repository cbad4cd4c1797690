# The dependencies are listed once, in pyproject.toml. conda-forge's diffusers is too old, so pip installs them.
name: holdover
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -e .[dev]
