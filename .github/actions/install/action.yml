name: install
description: Set up .venv, from the packages that an earlier job has downloaded
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: actions/cache@v5
      with:
        path: ~/.cache/uv
        key: packages-${{ runner.os }}-${{ hashFiles('pyproject.toml') }}
    - run: make .venv/installed
      shell: bash
