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

        def remove_node(self, node: Any) -> str | None:
            """Requeue a dead worker's tests, less the one that killed it, which xdist would hand on for ever."""
            units = self.assigned_work.pop(node)
            pending = [(unit, nodeid) for unit in units.values() for nodeid, done in unit.items() if not done]
            if not pending:
                return None
            unit, crashed = pending[0]
            unit[crashed] = True
            self.workqueue.update({scope: unit for scope, unit in units.items() if not all(unit.values())})
            for other in self.assigned_work:
                self._reschedule(other)
            return str(crashed)

    return ByCase(config, log)
