name: checks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
jobs:
  check:
    name: ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        part: [lint, suite, toolchain, test, slow, bare]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      # Entries are keyed by content, so any earlier cache is safe to start from.
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/pytest-qnn/programs
            .mypy_cache
          key: checks-${{ matrix.part }}-${{ github.run_id }}
          restore-keys: checks-${{ matrix.part }}-
      - run: .ci/run ${{ matrix.part }}

  # One name for a branch's protection to require.
  checks:
    needs: check
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - run: test "$RESULT" = success
        env:
          RESULT: ${{ needs.check.result }}
