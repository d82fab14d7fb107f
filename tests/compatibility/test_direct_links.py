"""Shops that nothing links exchange messages while one of them runs release 0.1.0, and then use the manager."""

import pytest

from qmgr.api.operating import GetStatus
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

pytestmark = pytest.mark.slow
NETWORK_FILE = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.OLD.queues.IN]
[nodes.NEW.queues.IN]
[nodes.OLD]
address = "<OLD>"
"""


def put_text(client, target, text):
    client.put(target, text.encode())


def receive_text(client):
    (message,) = client.get("IN", 1, wait=60)
    client.ack([message])
    return message.body.decode()


def exchange_messages(fleet, text):
    for origin, destination in ("NEW", "OLD"), ("OLD", "NEW"):
        fleet.call(origin, put_text, f"IN@{destination}", text)
        assert fleet.call(destination, receive_text) == text


def list_peers(node):
    return sorted(peer.name for peer in node.client.call(GetStatus()).peers)


def wait_for_peers(node, expected_peers):
    wait_until(lambda: list_peers(node) == expected_peers, lambda: list_peers(node), 120)


def test_unlinked_shops_connect_directly_until_the_last_one_is_upgraded(network, release_directory):
    test_network = network(NETWORK_FILE)
    fleet = MixedVersionFleet(test_network, release_directory)
    fleet.start("HQ", "OLD", "NEW")
    wait_for_peers(test_network["NEW"], ["HQ", "OLD"])
    exchange_messages(fleet, "before the upgrade")
    fleet.upgrade()
    for name in "OLD", "NEW":
        wait_for_peers(test_network[name], ["HQ"])
    exchange_messages(fleet, "after the upgrade")


def test_upgraded_shop_keeps_its_direct_channels_while_the_manager_is_offline(network, release_directory):
    test_network = network(NETWORK_FILE)
    fleet = MixedVersionFleet(test_network, release_directory)
    fleet.start("OLD")
    fleet.call("OLD", put_text, "IN", "stored by 0.1.0")
    fleet.upgrade()
    assert list_peers(test_network["OLD"]) == ["HQ", "NEW"]
