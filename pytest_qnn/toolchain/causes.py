"""What a third-party exception is really about."""

from __future__ import annotations

import re
import traceback

from torch.fx import Node

from pytest_qnn.errors import summarize


def root_cause(error: BaseException) -> tuple[str, Node | None]:
    """Its text, and the node that was being worked on. ExecuTorch wraps a pass's error in a list of earlier passes."""
    in_pass = re.search(r"when running the '(\w+)' pass", str(error))
    while in_pass and error.__cause__:
        error = error.__cause__
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (node for names in reversed(frames) for name in ("node", "n") if isinstance(node := names.get(name), Node))
    return summarize(error) + (f", in the pass {in_pass[1]}" if in_pass else ""), next(nodes, None)
