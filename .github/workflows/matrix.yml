name: matrix
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      extended:
        description: Run every variant
        type: boolean
      phones:
        description: Also run on the self-hosted runner's phones
        type: boolean
permissions:
  contents: read
env:
  PYTEST_QNN_EXTENDED: ${{ inputs.extended || false }}
jobs:
  emulator:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        htp: [v68, v69, v73, v75, v79, v81]
    env:
      HTP: ${{ matrix.htp }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      # Entries are keyed by content, so any earlier cache is safe to start from.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/pytest-qnn/programs
          key: qnn-${{ matrix.htp }}-${{ github.run_id }}
          restore-keys: qnn-${{ matrix.htp }}-
      # A cancelled job signals only the shell of its step, so pytest takes its place.
      - run: exec .venv/bin/pytest tests/htp -n auto --soc "$HTP" --require-tools --qnn-report="reports/$HTP"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: results-${{ matrix.htp }}
          path: reports

  # The runner's environment sets QNN_SDK_ROOT and PYTEST_QNN_BUILD_DIR; see docs/devices.md.
  phones:
    if: inputs.phones
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make .venv/installed
      - run: exec .venv/bin/pytest tests/htp -n auto --device all --profile --qnn-against-emulator --qnn-report=reports/phones
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: results-phones
          path: reports

  report:
    needs: [emulator, phones]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          pattern: results-*
          path: reports
          merge-multiple: true
      - run: pip install packaging pydantic webencodings  # all that merging needs
      # The folders are named, so that a job that left none is an error.
      - run: |
          shopt -s nullglob
          python -m pytest_qnn report reports/{v68,v69,v73,v75,v79,v81} reports/phones* --output qnn-report
          cat qnn-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: qnn-report
          path: qnn-report
