import pytest

from tests.harness.gateway import GatewayNode
from tests.protocols.amqp10.fixtures import NETWORK, connect


@pytest.fixture
def node(tmp_path):
    gateway_node = GatewayNode(tmp_path, NETWORK)
    yield gateway_node
    gateway_node.close()


@pytest.fixture
def client(node):
    return connect(node)
