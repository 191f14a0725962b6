"""Run pytest again on each save, without loading the toolchain again. All arguments go to pytest."""

from __future__ import annotations

import argparse


def main(options: argparse.Namespace) -> int:
    from pytest_qnn.watching import watch

    return watch(options.rest)
