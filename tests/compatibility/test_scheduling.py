"""Release 0.1.0 would deliver a scheduled message at once, so it never gets one before it is due."""

import pytest

import qmgr
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

pytestmark = pytest.mark.slow

NETWORK_FILE = f"""insecure = true
{FAST_RETRIES}
[nodes.NEW]
address = "<NEW>"
[nodes.OLD]
address = "<OLD>"
queues = {{ PRICES = {{}}, OTHER = {{}} }}
"""


def test_scheduled_message_waits_until_it_is_due_or_the_peer_is_upgraded(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE), release_directory)
    fleet.start("NEW", "OLD")
    new, old = fleet.network["NEW"], fleet.network["OLD"]
    with pytest.raises(qmgr.BadRequest, match="Upgrade OLD"):
        old.client.put("PRICES", b"rejected", delay=3600)
    new.client.put("PRICES@OLD", b"next year", delay=365 * 86400)
    new.client.put("PRICES@OLD", b"behind it")
    new.client.put("OTHER@OLD", b"soon", delay=0.2)
    assert [message.body for message in old.consume_messages("OTHER", 1)] == [b"soon"]
    wait_until(lambda: any("Upgrade OLD" in problem.text for problem in new.get_status().problems))
    assert old.get_queue("PRICES").depth == 0
    fleet.upgrade()
    assert [message.body for message in old.consume_messages("PRICES", 1)] == [b"behind it"]
    assert old.get_queue("PRICES").scheduled == 1
