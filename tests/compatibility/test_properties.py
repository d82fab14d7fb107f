"""Release 0.1.0 would lose a message's properties, so it is never sent a message that has any."""

import pytest

import qmgr
from tests.codecs.messages import parse_amqp091
from tests.compatibility.fleet import MixedVersionFleet
from tests.compatibility.test_scheduling import NETWORK_FILE
from tests.harness import wait_until

pytestmark = pytest.mark.slow


def test_message_with_properties_waits_until_the_peer_is_upgraded(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK_FILE), release_directory)
    fleet.start("NEW", "OLD")
    new, old = fleet.network["NEW"], fleet.network["OLD"]
    with pytest.raises(qmgr.BadRequest, match=r"properties.*Upgrade OLD"):
        old.client.put("PRICES", b"rejected", properties={"type": "price"})
    new.client.put("PRICES@OLD", b"from AMQP", **parse_amqp091(headers={"n": 1}, type="price").fields)
    new.client.put("OTHER@OLD", b"plain", properties=qmgr.Properties())
    assert [message.body for message in old.consume_messages("OTHER", 1)] == [b"plain"]
    wait_until(lambda: any("has properties" in problem.text for problem in new.get_status().problems))
    assert old.get_queue("PRICES").depth == 0
    fleet.upgrade()
    (message,) = old.consume_messages("PRICES", 1)
    assert (message.body, message.headers, message.properties.type) == (b"from AMQP", {"n": 1}, "price")
