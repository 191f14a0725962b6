"""Under xdist, sending all of a case's SoCs to one worker, which then lowers the case only once."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_qnn.plugin.cases import without_soc
from pytest_qnn.plugin.state import STATE


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    state = config.stash[STATE]
    if config.getoption("dist") != "load" or len(state.socs) < 2 or state.settings.no_speedups:
        return None
    from xdist.scheduler import LoadScopeScheduling

    class ByCase(LoadScopeScheduling):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            return without_soc(nodeid)

    return ByCase(config, log)
