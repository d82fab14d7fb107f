"""The integration tests of amqp091-go, RabbitMQ's Go client, against a real node.

Three of them check nothing unless the server calls itself RabbitMQ, and then leave their connection open, which the
suite's goroutine leak check reports. They are about recover without requeue, a queue's TTL and a multiple nack, which
the other modules of this directory test.
"""

import hashlib
from datetime import UTC, datetime

import pytest

from qmgr import config
from qmgr.api.tokens import Scope, TokenInfo
from qmgr.store.environment import Environment
from qmgr.store.key_value import KeyValueTable
from tests.harness.amqp_clients import list_go_tests, run_go_tests
from tests.harness.brokers import create_broker
from tests.harness.client_listener import LISTENING_NODE, Login, get_client_address

#: Many of the suite's tests allow 200 ms for a delivery, which one slow sync on a busy machine exceeds.
MAX_ATTEMPTS = 5


def start_node_with_guest_token(test_network):
    """Return the node and its login. The suite logs in as guest:guest, whatever credentials its URL has."""
    broker = create_broker(config.load_network(test_network.path), "HQ", Environment())
    token = TokenInfo("guest", Scope.OPERATE, None, datetime.now(UTC))
    KeyValueTable(broker.store.db, "tokens", TokenInfo).put(hashlib.sha256(b"guest").hexdigest(), token)
    broker.write_checkpoint()
    broker.store.close()
    (daemon,) = test_network.start("HQ")
    return daemon, Login(*get_client_address(daemon), "guest", "guest")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_all_integration_tests_of_amqp091_go_pass(network):
    remaining_names = list_go_tests()
    assert len(remaining_names) == 62
    for _ in range(MAX_ATTEMPTS):
        daemon, login = start_node_with_guest_token(network(LISTENING_NODE))
        results, output = run_go_tests(login.amqp_url, remaining_names, timeout=280)
        daemon.stop()
        remaining_names = [name for name in remaining_names if results.get(name) != "PASS"]
        if not remaining_names:
            break
    assert not remaining_names, output
