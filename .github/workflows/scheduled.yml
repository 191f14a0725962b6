# What takes too long for each change. No compiled program is restored, so that each is compiled and run anew.
name: scheduled
on:
  schedule:
    - cron: "17 2 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  scheduled:
    name: ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        part: [precisions, rewrites, zoo, models, pretrained]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - uses: actions/cache@v5
        if: matrix.part == 'models' || matrix.part == 'pretrained'
        with:
          path: ~/.cache/huggingface
          key: weights-${{ matrix.part }}-${{ hashFiles('tests/models/*.py', 'benchmarks/pretrained_models.py') }}
          restore-keys: weights-${{ matrix.part }}-
      - run: .ci/run ${{ matrix.part }}
      - uses: actions/upload-artifact@v6
        if: failure()
        with:
          name: failures-${{ matrix.part }}
          path: |
            qnn-artifacts
            !qnn-artifacts/**/*.pte
            !qnn-artifacts/**/*.qnn-program
          retention-days: 14
