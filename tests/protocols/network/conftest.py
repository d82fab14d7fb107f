import pytest

from qmgr.api.operating import ChangeMessages, ListQueues
from tests.harness import wait_until
from tests.harness.client_listener import start_listening_node
from tests.protocols.network.fixtures import NETWORK, list_connections


@pytest.fixture(autouse=True)
def _clear_client_environment(monkeypatch):
    for name in ("QMGR_CONFIG", "QMGR_NODE", "QMGR_TOKEN", "QMGR_CA_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def _shared_node(module_network):
    return start_listening_node(module_network, NETWORK)


@pytest.fixture
def node(_shared_node):
    """The node of `NETWORK` that a module's tests share, with empty queues and no connections."""
    wait_until(lambda: not list_connections(_shared_node))
    wait_until(lambda: not any(queue.processing for queue in _shared_node.client.call(ListQueues())))
    for queue in _shared_node.client.call(ListQueues()):
        if queue.kind == "local" and not queue.name.startswith("QMGR."):
            _shared_node.client.call(ChangeMessages("delete", queue.name))
    return _shared_node
