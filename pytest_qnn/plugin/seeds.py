"""A seed for each test that is the same whatever the selection, order, worker or SoC."""

from __future__ import annotations

import random
import zlib
from collections.abc import Generator
from typing import Any

import pytest

from pytest_qnn.plugin.cases import soc_of, without_soc
from pytest_qnn.plugin.state import STATE

_RUNNING = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.config.stash[_RUNNING] = soc_of(item) is not None


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    """Give each fixture its own seed, since a shared one draws its numbers during whichever test comes first."""
    config = request.config
    if not config.stash.get(_RUNNING, False) or fixturedef.func.__module__.startswith(("pytest_qnn.", "_pytest.")):
        return (yield)
    seed = _seed(config, f"{without_soc(request.node.nodeid)} {fixturedef.argname}")
    import torch

    value = yield
    if fixturedef.scope == "function" and torch.initial_seed() != seed:
        config.stash[_RUNNING] = False  # the user's own seed stands for the rest of this test
    return value


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if item.config.stash.get(_RUNNING, False):
        _seed(item.config, without_soc(item.nodeid))


def _seed(config: pytest.Config, name: str) -> int:
    with config.stash[STATE].clock.stopped():
        import numpy
        import torch

    seed = zlib.crc32(f"{config.stash[STATE].settings.seed} {name}".encode(errors="backslashreplace"))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also queue work for every GPU backend
    return seed
