"""A node of release 0.1.0 and a node of this tree exchange messages, so a fleet can be upgraded one node at a time."""

import hashlib
import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.stores import assert_store_valid

pytestmark = pytest.mark.slow

NETWORK_FILE = f"""insecure = true
{FAST_RETRIES}
[nodes.OLD]
address = "<OLD>"
[nodes.OLD.queues.IN]
[nodes.OLD.queues.WORK]
[nodes.NEW]
address = "<NEW>"
[nodes.NEW.queues.IN]
[nodes.NEW.queues.WORK]
[nodes.FAR]
via = "OLD"
[nodes.FAR.queues.IN]
[nodes.FAR.queues.WORK]
"""


# These functions run against either release, so they use only what 0.1.0 documents, and return JSON values.


def put_samples(client, target):
    """Put one message of each kind, and return each one's id and the digest of its body, in order."""
    large_body = random.Random(0).randbytes(3 << 20)
    bodies = [b"keyed", b"expires", large_body, b"batch 1", b"batch 2"]
    fields = {"dedupe_key": "order 17", "key": "customer 7", "headers": {"total": 5}}
    message_ids = [
        client.put(target, bodies[0], **fields),
        client.put(target, bodies[1], expiry=3600),
        client.put(target, bodies[2]),
        *client.put_many(target, bodies[3:]),
    ]
    assert client.put(target, bodies[0], **fields) == message_ids[0]
    return [
        [message_id, hashlib.sha256(body).hexdigest()] for message_id, body in zip(message_ids, bodies, strict=True)
    ]


def fail_one_message(client):
    """Fail one member of a batch in WORK, acknowledge the others, and return its id and digest."""
    client.put_many("WORK", [b"good" * 500, b"bad", b"good" * 500])
    first_message, failed_message, last_message = client.get("WORK", 3)
    client.fail(failed_message, "out of stock")
    client.ack([first_message, last_message])
    return [failed_message.id, hashlib.sha256(failed_message.body).hexdigest()]


def move_message(client, message_id, target):
    from qmgr.api.operating import ChangeMessages

    assert client.call(ChangeMessages("move", ids=[message_id], to=target)).count == 1


def list_expiry_times(client):
    from qmgr.api.operating import ListMessages

    messages = client.call(ListMessages("IN")).messages
    return [message.expires_at and message.expires_at.isoformat() for message in messages]


def consume_samples(client, count):
    consumed_messages = []
    while len(consumed_messages) < count:
        messages = client.get("IN", count - len(consumed_messages), wait=30)
        assert messages, f"received {len(consumed_messages)} of {count} messages"
        client.ack(messages)
        consumed_messages += messages
    assert (consumed_messages[0].key, consumed_messages[0].headers) == ("customer 7", {"total": 5})
    assert not any(message.replayed for message in consumed_messages)
    return [[message.id, hashlib.sha256(message.body).hexdigest()] for message in consumed_messages]


def get_remote_status(client, message_id):
    return client.trace(message_id)[0].copies[0].remote_status


def count_undelivered_messages(client):
    from qmgr.api.operating import GetStatus

    status = client.call(GetStatus())
    return status.dead + status.gaps + status.depth


class SampleFleet(MixedVersionFleet):
    def send_samples(self, sender, receiver):
        expected = self.call(sender, put_samples, f"IN@{receiver}")
        expected.append(self.call(sender, fail_one_message))
        self.call(sender, move_message, expected[-1][0], f"IN@{receiver}")
        return expected

    def receive_samples(self, sender, receiver, expected):
        expiry_times = wait_until(lambda: self.call(receiver, list_expiry_times)[1:])
        remaining_time = datetime.fromisoformat(expiry_times[0]) - datetime.now(UTC)
        assert timedelta(minutes=57) < remaining_time < timedelta(minutes=61)
        assert self.call(receiver, consume_samples, len(expected)) == expected
        wait_until(lambda: self.call(sender, get_remote_status, expected[0][0]) == "processed")
        assert self.call(receiver, count_undelivered_messages) == 0


@pytest.fixture
def fleet(network, release_directory):
    return SampleFleet(network(NETWORK_FILE), release_directory)


@pytest.mark.parametrize(("sender", "receiver"), [("OLD", "NEW"), ("NEW", "OLD")])
def test_released_and_new_node_exchange_messages_and_receipts(fleet, sender, receiver):
    fleet.start("OLD", "NEW")
    fleet.receive_samples(sender, receiver, fleet.send_samples(sender, receiver))
    assert fleet.network["NEW"].get_status().problems == []
    assert_store_valid(fleet.network["NEW"])


def test_released_node_is_a_hop_between_new_nodes(fleet):
    fleet.start("OLD", "NEW", "FAR")
    for sender, receiver in [("FAR", "NEW"), ("NEW", "FAR")]:
        fleet.receive_samples(sender, receiver, fleet.send_samples(sender, receiver))
    assert_store_valid(fleet.network["NEW"], fleet.network["FAR"])


def test_released_node_is_upgraded_in_place_with_a_backlog(fleet):
    old_node, new_node = fleet.network["OLD"], fleet.network["NEW"]
    fleet.start("OLD", "NEW")
    expected_on_old = fleet.send_samples("NEW", "OLD")
    new_node.wait_for_depth("OLD", 0)
    new_node.kill()
    expected_on_new = fleet.send_samples("OLD", "NEW")
    fleet.upgrade()
    new_node.start()
    fleet.receive_samples("OLD", "NEW", expected_on_new)
    fleet.receive_samples("NEW", "OLD", expected_on_old)
    fields = {"dedupe_key": "order 17", "key": "customer 7", "headers": {"total": 5}}
    assert old_node.client.put("IN@NEW", b"keyed", **fields) == expected_on_new[0][0]
    wait_until(
        lambda: old_node.get_status().problems == new_node.get_status().problems == [],
        lambda: old_node.get_status().problems,
    )
    assert_store_valid(old_node, new_node)
