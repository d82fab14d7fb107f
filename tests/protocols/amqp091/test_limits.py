"""A client's incomplete messages, channels and unread output cost bounded memory."""

import pytest
from pamqp import frame
from pamqp.commands import Basic, Channel, Connection, Tx

from qmgr.protocols.amqp import output_window
from qmgr.server.client_quotas import Resource
from qmgr.server.quotas import Quota
from tests.protocols.amqp091.frame_client import FrameClient, assert_closed, encode_publish, list_bodies, list_names

CLOSE = Channel.Close(200, "", 0, 0)


def set_quota(node, resource, amount):
    """Let each token hold `amount` of `resource`, and return the quota."""
    quota = node.registry.quotas[resource] = Quota(resource, 10 * amount, reserved=10 * amount, guaranteed=amount)
    return quota


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(encode_publish("ORDERS", bytes(8001))[:-9], id="body"),
        pytest.param(encode_publish("ORDERS", b"x", headers={"large": "x" * 8000})[:-9], id="header"),
    ],
)
def test_incomplete_messages_count_against_the_quota_until_their_channel_closes(node, data):
    quota = set_quota(node, Resource.BUFFERED_BYTES, 10_000)
    client = FrameClient(node).open()
    assert client.send_data(data) == []
    assert_closed(FrameClient(node, client.token).open().send_data(data), Channel.Close, 406, "buffered bytes")
    assert FrameClient(node).open().publish("ORDERS", bytes(9000), headers={"large": "x" * 500}) == []
    client.call(CLOSE)
    assert quota.total == 0


def test_returns_that_await_a_commit_count_against_the_quota(node):
    quota = set_quota(node, Resource.BUFFERED_BYTES, 10_000)
    client = FrameClient(node).open()
    client.call(Tx.Select())
    assert_closed(client.publish("nobody", *[bytes(3000)] * 4, mandatory=True), Channel.Close, 406, "buffered bytes")
    assert quota.total == 0


def test_channels_are_limited_for_each_token(node):
    quota = set_quota(node, Resource.CHANNELS, 2)
    client = FrameClient(node).open()
    for _ in range(3):
        assert list_names(client.send(Channel.Open(), 2) + client.send(CLOSE, 2)) == [
            "Channel.OpenOk",
            "Channel.CloseOk",
        ]
    client.call(Channel.Open(), 2)
    assert_closed(client.send(Channel.Open(), 3), Connection.Close, 530, "AMQP channels")
    assert quota.total == 0


@pytest.fixture
def stalled_client(node, monkeypatch):
    """A client that has not read its first message, which fills its output window. ORDERS has three more."""
    monkeypatch.setattr(output_window, "MAX_UNSENT_BYTES", 1000)
    client = FrameClient(node).open(heartbeat=10)
    client.publish("ORDERS", *(bytes([number]) * 2000 for number in range(4)))
    for channel_number in 2, 3:
        client.call(Channel.Open(), channel_number)
    client.transport.is_stalled = True
    assert client.call(Basic.Get(queue="ORDERS")).body[0] == 0
    return client


def test_gets_wait_until_the_client_reads_and_block_nothing_else(stalled_client):
    client = stalled_client
    assert client.send(Basic.Get(queue="ORDERS"), 2) + client.send(Basic.Get(queue="ORDERS"), 3) == []
    assert client.send(Basic.Ack(1)) == []
    assert client.count_messages("ORDERS") == 3
    for number in 1, 2:
        client.transport.resume_reading()
        client.transport.is_stalled = True
        assert list_bodies(client.receive()) == [bytes([number]) * 2000]


def test_pipelined_get_of_a_client_that_does_not_read_closes_the_channel(node, stalled_client):
    replies = stalled_client.send_data(frame.marshal(Basic.Get(queue="ORDERS", no_ack=True), 2) * 100)
    assert_closed(replies, Channel.Close, 406, "basic.get waits")
    stalled_client.transport.resume_reading()
    assert stalled_client.receive() == []
    assert stalled_client.count_messages("ORDERS") == 3


def test_heartbeat_timeout_ends_a_connection_with_a_waiting_get(node, stalled_client):
    stalled_client.send(Basic.Get(queue="ORDERS", no_ack=True), 2)
    assert_closed([reply for _ in range(5) for reply in stalled_client.receive(5)], Connection.Close, 320)
    stalled_client.transport.resume_reading()
    assert FrameClient(node).open().count_messages("ORDERS") == 4
