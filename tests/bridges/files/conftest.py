import pytest

from qmgr.bridges import inbox
from qmgr.bridges.files import source
from tests.bridges.files.fixtures import BridgeNode


@pytest.fixture
def create_node(tmp_path, monkeypatch):
    """Return a function that creates a `BridgeNode`, whose bridges scan in every step and never wait."""
    monkeypatch.setattr(source, "POLL_TIMEOUT", 0)
    monkeypatch.setattr(source, "SCAN_INTERVAL", 0)
    monkeypatch.setattr(source, "LINGER", 0)
    monkeypatch.setattr(inbox, "POLL_TIMEOUT", 0)
    nodes = []

    def create_bridge_node(**settings):
        nodes.append(BridgeNode(tmp_path / str(len(nodes)), **settings))
        return nodes[-1]

    yield create_bridge_node
    for bridge_node in nodes:
        bridge_node.close_bridges()
        bridge_node.close()


@pytest.fixture
def node(create_node):
    return create_node()
