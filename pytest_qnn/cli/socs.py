"""List the SoCs, with their HTP version, VTCM and precisions."""

from __future__ import annotations

import argparse

from pytest_qnn.precision import PRECISIONS
from pytest_qnn.socs import FLAGSHIPS, SOCS
from pytest_qnn.util.tables import table


def main(options: argparse.Namespace) -> int:
    rows = [
        [
            soc + (" *" if soc in FLAGSHIPS.values() else ""),
            f"v{soc.htp}",
            f"{soc.vtcm_mb} MB",
            " ".join(name for name, precision in PRECISIONS.items() if not precision.missing_on(soc)),
        ]
        for soc in SOCS.values()
    ]
    print(*table(["SoC", "HTP", "VTCM", "precisions"], rows, left=4), sep="\n")
    print("* stands for its HTP version, and is part of --soc all")
    return 0
