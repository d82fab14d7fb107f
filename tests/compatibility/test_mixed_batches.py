"""A node of release 0.1.0 receives a mixed batch as runs: once, in order, with each class, source and expiry."""

import hashlib
import random
import time

import pytest

from qmgr.api import ids
from qmgr.api.messaging import Target
from qmgr.maintenance.salvage import salvage_store
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import wait_until
from tests.harness.fault_proxy import FaultProxy
from tests.harness.files import FAST_RETRIES
from tests.harness.stores import assert_store_valid
from tests.simulation.clients import create_put

pytestmark = pytest.mark.slow

NETWORK_FILE = f"""insecure = true
classes = {{ sale = {{}}, refund = {{}} }}
systems = {{ till = {{ node = "NEW" }}, web = {{ node = "NEW" }}, erp = {{ node = "RECEIVER" }} }}
routes = [
    {{ class = "sale", source = "till", destination = "erp" }},
    {{ class = "sale", source = "web", destination = "erp" }},
    {{ class = "refund", source = "till", destination = "erp" }},
]
{FAST_RETRIES}
[nodes.NEW]
address = "<NEW>"
[nodes.OLD]
address = "<PROXY>"
listen = "<OLD>"
[nodes.FAR]
via = "OLD"
[nodes.RECEIVER.queues.erp]
"""
HOUR = 3600
#: Each run is a target and a message count. Adjacent runs differ in class, source or expiry.
RUNS = [
    (Target(None, "sale", "till", expiry=HOUR), 3),
    (Target(None, "sale", "till", expiry=2 * HOUR), 1),
    (Target(None, "refund", "till", expiry=2 * HOUR), 2),
    (Target(None, "sale", "till"), 4),
    (Target(None, "sale", "web"), 1),
    (Target("erp@RECEIVER", expiry=3 * HOUR), 2),
]


# These functions run against either release, so they use only what 0.1.0 documents, and return JSON values.


def consume_messages(client, count):
    """Return the id, digest, class, source and remaining hours of each of `count` messages."""
    import time

    from qmgr.api.operating import ShowMessage

    consumed_rows = []
    while len(consumed_rows) < count:
        messages = client.get("erp", count - len(consumed_rows), wait=30)
        assert messages, f"received {len(consumed_rows)} of {count} messages"
        for message in messages:
            expires_at = client.call(ShowMessage(message.id))[0].expires_at
            remaining_hours = expires_at and round((expires_at.timestamp() - time.time()) / 3600, 1)
            digest = hashlib.sha256(message.body).hexdigest()
            assert not message.replayed
            consumed_rows.append([message.id, digest, message.message_class, message.source, remaining_hours])
        client.ack(messages)
    return consumed_rows


def count_remaining_messages(client):
    from qmgr.api.operating import GetStatus, ListQueues

    return client.call(ListQueues("erp"))[0].depth + client.call(GetStatus()).dead


class RunFleet(MixedVersionFleet):
    """NEW sends mixed batches through `proxy` to OLD, for the queue erp on the node `receiver`."""

    def __init__(self, network, release_directory, receiver, proxy):
        super().__init__(network, release_directory)
        self.receiver = receiver
        self.proxy = proxy

    def put_runs(self, runs=RUNS, body_size=100):
        """Put one batch, and return what `consume_messages` is expected to return for it."""
        targets = [
            Target(target.queue and f"erp@{self.receiver}", target.message_class, target.source, expiry=target.expiry)
            for target, length in runs
            for _ in range(length)
        ]
        bodies = [random.randbytes(body_size) for _ in targets]
        batch_id = ids.build_batch_id(int(time.time() * 1000), random.getrandbits(58))
        dedupe_keys = [f"{batch_id.hex()} {index}" for index in range(len(bodies))]
        assert not self.network["NEW"].client.call(create_put(batch_id, targets, bodies, dedupe_keys)).rejections
        return [
            [
                ids.format_message_id(batch_id, index),
                hashlib.sha256(body).hexdigest(),
                target.message_class,
                target.source,
                target.expiry and target.expiry / HOUR,
            ]
            for index, (target, body) in enumerate(zip(targets, bodies, strict=True))
        ]

    def assert_received_once(self, expected):
        new_node = self.network["NEW"]
        assert self.call(self.receiver, consume_messages, len(expected)) == expected
        wait_until(lambda: new_node.client.trace(expected[-1][0])[0].copies[0].remote_status == "processed")
        new_node.wait_for_depth("OLD", 0)
        assert self.call(self.receiver, count_remaining_messages) == 0
        assert_store_valid(new_node)


@pytest.fixture
def create_fleet(network, release_directory):
    proxies = []

    def start_fleet(receiver="OLD", queue_settings=""):
        test_network = network(NETWORK_FILE.replace("RECEIVER", receiver) + queue_settings)
        proxies.append(FaultProxy(test_network.get_address("PROXY"), test_network.get_address("OLD")))
        fleet = RunFleet(test_network, release_directory, receiver, proxies[-1])
        fleet.start(*dict.fromkeys(["OLD", "NEW", receiver]))
        return fleet

    yield start_fleet
    for proxy in proxies:
        proxy.stop_listening()


def test_released_node_receives_each_message_with_its_class_source_and_expiry(create_fleet):
    fleet = create_fleet()
    fleet.assert_received_once(fleet.put_runs() + fleet.put_runs(RUNS[:2]))


def test_messages_that_expire_at_the_sender_are_skipped(create_fleet):
    fleet = create_fleet()
    fleet.proxy.stop_listening()
    short_run = Target(None, "sale", "till", expiry=0.001), 2
    expected = fleet.put_runs([short_run, RUNS[0], short_run, RUNS[3], short_run])
    fleet.network["NEW"].wait_for_depth("OLD", 7)
    fleet.proxy.clear_faults()
    fleet.assert_received_once(expected[2:5] + expected[7:11])


def test_runs_that_are_larger_than_a_connection_carries_are_resumed(create_fleet):
    fleet = create_fleet()
    fleet.proxy.cut_after(70_000)
    fleet.assert_received_once(fleet.put_runs(body_size=35_000))
    assert fleet.proxy.connection_count > 6


def test_full_queue_on_the_released_node_splits_a_run(create_fleet):
    fleet = create_fleet(queue_settings="max_depth = 2\n")
    fleet.assert_received_once(fleet.put_runs())


def test_released_hop_forwards_the_runs_to_a_new_node(create_fleet):
    fleet = create_fleet("FAR")
    expected = fleet.put_runs()
    fleet.assert_received_once(expected)
    far_node = fleet.network["FAR"]
    assert [far_node.client.trace(message[0])[0].message_class for message in expected] == [row[2] for row in expected]
    assert_store_valid(far_node)


def test_runs_are_salvaged_from_the_store_of_a_released_node(create_fleet):
    fleet = create_fleet()
    expected, old_node = fleet.put_runs(body_size=35_000), fleet.network["OLD"]
    fleet.network["NEW"].wait_for_depth("OLD", 0)
    fleet.network["NEW"].kill()
    old_node.kill()
    retired_directory = old_node.data.rename(fleet.network.directory / "retired")
    fleet.upgrade()
    result = salvage_store(old_node.client, retired_directory)
    assert (result.salvaged, result.findings) == (len(expected), [])
    messages = old_node.consume_messages("erp", len(expected))
    assert [[message.id, hashlib.sha256(message.body).hexdigest(), message.message_class] for message in messages] == [
        row[:3] for row in expected
    ]


def test_peer_is_upgraded_between_two_messages_of_a_run(create_fleet):
    fleet = create_fleet(queue_settings="max_depth = 7\n")
    expected = fleet.put_runs()
    fleet.network["NEW"].wait_for_depth("OLD", len(expected) - 7)
    fleet.upgrade()
    fleet.assert_received_once(expected)
    assert_store_valid(fleet.network["OLD"])


def test_peer_is_upgraded_while_it_has_part_of_a_run(create_fleet):
    fleet = create_fleet()
    fleet.proxy.limit_rate(100_000)
    expected = fleet.put_runs([RUNS[1], RUNS[3]], body_size=100_000)
    wait_until(lambda: fleet.proxy.forwarded_bytes["upstream"] > 220_000)
    fleet.proxy.stop_listening()
    assert fleet.network["NEW"].get_queue("OLD").depth == 4
    fleet.upgrade()
    fleet.proxy.clear_faults()
    fleet.assert_received_once(expected)
    assert_store_valid(fleet.network["OLD"])
