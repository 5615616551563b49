# Run from the checkout. pyproject.toml lists the dependencies, and constraints.txt pins them.
name: planning-circuits
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[lab]
