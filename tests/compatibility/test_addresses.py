"""A managed node of release 0.1.0 refuses a pushed file that has a list of addresses or `ha`, and keeps working."""

import pytest

from qmgr.api.fleet import FileState, ListNodes, PushFile
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

pytestmark = pytest.mark.slow
NETWORK_FILE = f"""insecure = true
managed_by = "NEW"
{FAST_RETRIES}
[nodes.NEW]
address = "<NEW>"
[nodes.OLD.queues.IN]
[nodes.HUB]
"""


def test_rejection_names_the_key_and_the_remedy(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE), release_directory)
    fleet.start("NEW", "OLD")
    manager = fleet.network["NEW"]

    def get_old_node():
        return next(row for row in manager.client.call(ListNodes()).nodes if row.name == "OLD")

    for key, value in (("ha", '{ postgres.env = "DSN" }'), ("address", '["<a>", "<b>"]')):
        fleet.network.write(f"{NETWORK_FILE}{key} = {value}\n")
        manager.client.call(PushFile())
        expected = f"cannot read nodes.HUB.{key} as this file has it. Upgrade the node, then run: qmgr config push."
        wait_until(lambda expected=expected: expected in get_old_node().config_reason, get_old_node)
        assert get_old_node().config_state is FileState.REFUSED
        manager.client.put("IN@OLD", b"price")
        wait_until(lambda: not manager.get_channel("NEW.TO.OLD").pending)
    fleet.upgrade()
    manager.client.call(PushFile())
    wait_until(lambda: get_old_node().config_state is FileState.CURRENT, get_old_node)
    assert fleet.network["OLD"].get_queue("IN").depth == 2
