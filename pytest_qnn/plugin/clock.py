"""Stopping pytest-timeout's clock while the toolchain is loaded. That is no test's time, and must not be cut short."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

import pytest


class Clock:
    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, Any, Any]:
        self._running = item, settings, time.monotonic()
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        self._running = None
        return (yield)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        if self._running is None:
            yield
            return
        item, settings, since = self._running
        left = max(round(settings.timeout - (time.monotonic() - since), 2), 0.01)
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=left))
