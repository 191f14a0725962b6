"""Pretrained models, outside the default run: `pip install '.[models]'`, then `pytest tests/models`."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore"))  # the hub's client and transformers warn freely
    item.add_marker(pytest.mark.qnn_settings(timeout=1800))
