"""One self-contained HTML page. The data goes in as JSON, and the script only ever writes it as text."""

from __future__ import annotations

import json
from importlib import resources

from pytest_qnn.precision import PRECISIONS
from pytest_qnn.reports.changes import Change
from pytest_qnn.reports.results import OUTCOMES, Results
from pytest_qnn.socs import SOCS

_SHOWN = ("name", "op", "ops", "soc", "precision", "target", "device", "outcome", "stage", "message", "rerun")
_SHOWN_IF_KNOWN = (
    "accuracy",
    "profile",
    "partitions",
    "check",
    "ops_checked",
    "notes",
    "workarounds",
    "emulator_differences",
)


def render(results: Results, changes: list[Change] | None = None) -> str:
    toolchains: dict[str, int] = {}
    rows = [
        {name: row[name] for name in (*_SHOWN, *_SHOWN_IF_KNOWN) if row.get(name) is not None}
        | {"toolchain": toolchains.setdefault(json.dumps(row["toolchain"]), len(toolchains))}
        for row in results.rows
    ]
    data = {
        "results": rows,
        "toolchains": list(map(json.loads, toolchains)),
        "incomplete": results.incomplete,
        "changes": None if changes is None else [change._asdict() for change in changes],
        "outcomes": OUTCOMES,
        "precisions": list(PRECISIONS),
        "socs": [[name, soc.htp] for name, soc in SOCS.items()],
    }
    html, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    page = html.replace("/* style */", style).replace("/* script */", script)
    return page.replace("/* data */", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
