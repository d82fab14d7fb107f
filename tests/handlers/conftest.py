import pytest

from tests.handlers import bus
from tests.harness import Network, wait_until


@pytest.fixture(scope="package")
def shared_nodes(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("bus"), bus.CONFIG)
    try:
        yield network.start("HQ", "SHOP1", "SHOP2")
    finally:
        network.close()
    for log_path in network.directory.glob("*.log"):
        text = log_path.read_text()
        assert "Traceback" not in text, text


@pytest.fixture
def nodes(shared_nodes):
    """HQ, SHOP1 and SHOP2, with empty queues and no consumer."""
    hq, shop1, shop2 = shared_nodes
    for node, peer in [(shop1, "HQ"), (shop2, "HQ"), (hq, "SHOP1"), (hq, "SHOP2")]:
        node.wait_for_depth(peer, 0)
    for node in shared_nodes:
        # A client that has read from a queue counts as its consumer until it disconnects.
        node.client.disconnect()
        node._client = node.connect()
        wait_until(lambda node=node: bus.purge_queues(node) or not node.get_status().depth)
    return shared_nodes
