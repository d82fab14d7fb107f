import pytest

from tests.harness.gateway import GatewayNode

CONFIG = """
[nodes.HQ]
[nodes.HQ.queues]
ORDERS = { max_attempts = 3 }
OTHER = {}
SMALL = { max_depth = 3 }
ALIAS = { target = "ORDERS" }

[systems]
till = { node = "HQ" }
erp = { node = "HQ" }

[classes]
order = {}
audit = {}

[[routes]]
class = "order"
source = "till"
destination = "erp"
"""


@pytest.fixture
def create_node(tmp_path):
    """A function that creates the test's `GatewayNode`, with further `settings` of the node."""
    nodes = []

    def create(settings=""):
        nodes.append(GatewayNode(tmp_path, CONFIG.replace("[nodes.HQ]", f"[nodes.HQ]\n{settings}")))
        nodes[-1].config_text = CONFIG
        return nodes[-1]

    yield create
    for node in nodes:
        node.close()


@pytest.fixture
def node(create_node):
    return create_node()


@pytest.fixture
def client(node):
    return node.connect()
