import shutil

import pytest

from tests.harness.gateway import GatewayNode
from tests.protocols.amqp091.frame_client import NETWORK, FrameClient
from tests.simulation.simulation import create_temporary_directory


@pytest.fixture
def node():
    directory = create_temporary_directory()
    node = GatewayNode(directory, NETWORK)
    yield node
    node.close()
    shutil.rmtree(directory)


@pytest.fixture
def client(node):
    """A client with channel 1 open."""
    return FrameClient(node).open()
