"""Nodes that the command-line tests share. Their queues are purged before each test."""

import pytest

from qmgr.api.operating import ChangeMessages, ListQueues
from tests.harness.files import TWO_NODES
from tests.harness.terminal import bind_cli

NETWORK_FILE = f"""{TWO_NODES}
[nodes.HQ.queues.SPARE]
[nodes.HQ.queues."Заказы"]
[nodes.HQ.queues.SMALL]
max_depth = 20_000

[systems.erp]
node = "HQ"
[systems.crm]
node = "HQ"
[systems.till1]
node = "SHOP1"
groups = ["tills"]

[classes.order]
[classes.price]

# Route edits must preserve this comment.
[[routes]]
class = "order"
source = "tills"
destination = "erp"
[[routes]]
class = "price"
source = "erp"
destination = "tills"
"""


@pytest.fixture(scope="module")
def shared_network(module_network):
    return module_network(NETWORK_FILE)


def _start_and_purge(node):
    if node.process is None or node.process.poll() is not None:
        node.start()
    for queue in node.client.call(ListQueues()):
        node.client.call(ChangeMessages("delete", queue.name))
    return node


@pytest.fixture
def hq(shared_network):
    return _start_and_purge(shared_network["HQ"])


@pytest.fixture
def shop(shared_network):
    return _start_and_purge(shared_network["SHOP1"])


@pytest.fixture
def qmgr(hq):
    return bind_cli(hq)
