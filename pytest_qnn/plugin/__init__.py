"""The pytest plugin: a thin adapter over the pipeline. Nothing here imports torch, numpy or adbutils at load."""

from __future__ import annotations

import pytest

from pytest_qnn.plugin import fixtures, markers, outcomes, scheduling, seeds, variants
from pytest_qnn.plugin.golden import Goldens
from pytest_qnn.plugin.ledger import Ledger
from pytest_qnn.plugin.options import pytest_addoption, pytest_load_initial_conftests
from pytest_qnn.plugin.profiles import Profiles
from pytest_qnn.plugin.reporting import Reporter
from pytest_qnn.plugin.saving import Saver
from pytest_qnn.plugin.state import STATE, PluginState

__all__ = ["pytest_addoption", "pytest_configure", "pytest_load_initial_conftests"]


def pytest_configure(config: pytest.Config) -> None:
    config.stash[STATE] = state = PluginState(config)
    config.add_cleanup(state.close)
    markers.register(config)
    plugins: dict[str, object] = {"fixtures": fixtures, "markers": markers, "outcomes": outcomes, "seeds": seeds}
    ledger = Ledger(state)
    if state.runs_tests:
        plugins["saver"] = Saver(state)
    plugins |= {
        "variants": variants,
        "clock": state.clock,
        "ledger": ledger,
        "scheduling": scheduling,
        "state": state,
        "goldens": Goldens(state, ledger),
        "profiles": Profiles(state, ledger),
        "reporter": Reporter(state, ledger),
    }
    if state.settings.report and state.runs_tests and not state.is_worker:
        from pytest_qnn.plugin.results import ResultsWriter

        plugins["results"] = ResultsWriter(state.settings.report, ledger)
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"qnn-{name}")
