"""Provides a populated store for the maintenance tests."""

import os
import shutil
from types import SimpleNamespace

import pytest

from tests.harness.files import TWO_NODES


@pytest.fixture(scope="module")
def populated_store(module_network):
    """A stopped SHOP1 whose store has a local queue, a backlog for HQ and a large message."""
    (managed_node,) = module_network(TWO_NODES).start("SHOP1")
    ids = SimpleNamespace(
        prices=managed_node.client.put_many("PRICES", [b"price of tea", b"price of rye"], expiry=3600),
        order=managed_node.client.put("ORDERS@HQ", b"order of salt", dedupe_key="salt"),
        large=managed_node.client.put("ORDERS@HQ", os.urandom(700_000) + b"end of the catalogue"),
    )
    managed_node.stop()
    return SimpleNamespace(node=managed_node, ids=ids)


@pytest.fixture
def data_directory(populated_store, tmp_path):
    """A copy of that node's data directory."""
    yield shutil.copytree(populated_store.node.data, tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
