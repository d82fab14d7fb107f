"""The manager shows the health of a 0.1.0 node, which announces no stops, and of a node behind a 0.1.0 hop."""

import pytest

from qmgr.api.fleet import ListNodes
from qmgr.api.operating import StartChannels, StopChannels
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

pytestmark = pytest.mark.slow
NETWORK_FILE = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.OLD]
"""


def wait_for_facts(network, name, expected_facts):
    """Wait until the code and the node of the facts of the node `name` are `expected_facts`, and return the facts."""
    facts = []

    def has_expected_facts():
        (row,) = (row for row in network["HQ"].client.call(ListNodes()).nodes if row.name == name)
        facts[:] = row.health.facts
        return [(fact.code, fact.node) for fact in facts] == expected_facts

    wait_until(has_expected_facts, lambda: facts, 120)
    return facts


def test_stop_on_released_shop_is_shown_at_the_manager(network, release_directory):
    test_network = network(NETWORK_FILE)
    MixedVersionFleet(test_network, release_directory).start("HQ", "OLD")
    hq, shop = test_network["HQ"], test_network["OLD"]
    for channel, other_facts in ("OLD.TO.HQ", [("backlog_unknown", "OLD")]), ("HQ.TO.OLD", []):
        hq.wait_for_state(channel, "running")
        wait_for_facts(test_network, "OLD", [])
        shop.client.call(StopChannels(channel))
        stop_fact, *_ = wait_for_facts(test_network, "OLD", [("stopped", "OLD"), *other_facts])
        assert stop_fact.text.endswith(f"At OLD, run: qmgr channel start {channel}")
        shop.client.call(StartChannels(channel))
    wait_for_facts(test_network, "OLD", [])


def test_stop_and_outage_behind_released_hop_are_shown_at_the_manager(network, release_directory):
    test_network = network(NETWORK_FILE + 'address = "<OLD>"\n[nodes.SHOP]\nvia = "OLD"\n')
    MixedVersionFleet(test_network, release_directory).start("HQ", "OLD", "SHOP")
    wait_for_facts(test_network, "SHOP", [])
    test_network["OLD"].client.call(StopChannels("OLD.TO.SHOP"))
    stop_fact, *_ = wait_for_facts(test_network, "SHOP", [("stopped", "OLD")])
    assert stop_fact.text.endswith("Run: qmgr --on OLD channel start OLD.TO.SHOP")
    test_network["SHOP"].kill()
    wait_for_facts(test_network, "SHOP", [("offline", "SHOP"), ("stopped", "OLD"), ("backlog_unknown", "SHOP")])
