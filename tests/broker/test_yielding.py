"""Invariants of a request or a disconnect that spans several loop iterations."""

import socket

import msgspec
import pytest

from benchmarks.interfaces.stalls.operations import create_single_message_batch
from qmgr.api.local_socket import open_socket_address
from qmgr.api.messaging import Get, Put, Settle, Target
from qmgr.api.request import NO_REPLY, RequestFrame
from qmgr.broker.session import Call, Session
from qmgr.client.message import build_releases
from qmgr.errors import LeaseLost
from qmgr.protocols.local.connection import ClientConnection
from qmgr_channels import framing
from tests.harness.in_process import InProcessNode

MESSAGE_COUNT = 20


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr("qmgr.handlers.settlement.SLICE_SIZE", 3)
    monkeypatch.setattr("qmgr.queues.leases._MAX_REVOCATIONS_PER_ITERATION", 3)
    node = InProcessNode(tmp_path, "[nodes.HQ]\nqueues = { Q = {}, OTHER = {} }\n")
    client = node.create_client()
    for number in range(MESSAGE_COUNT):
        client.put("Q", bytes([number]))
    yield node
    node.close()


class RecordingTransport:
    def __init__(self):
        self.frames = []

    def send(self, frames):
        self.frames += frames


def encode_request(request, number):
    return framing.encode_frame(
        RequestFrame(number, type(request).__name__, msgspec.Raw(msgspec.msgpack.encode(request)))
    )


def send_get(node, queue, max_count, session=None):
    replies = []
    node.broker.handle_request(Get(queue, max_count), Call(session or Session("a test"), replies.append))
    return replies


def test_later_request_of_a_connection_waits_for_its_large_settlement(node):
    replies, transport = send_get(node, "Q", MESSAGE_COUNT), RecordingTransport()
    node.run_until_idle()
    data = encode_request(Settle(build_releases(replies[0])), NO_REPLY) + encode_request(Get("Q", MESSAGE_COUNT), 1)
    ClientConnection(node.broker, transport, "a test").receive_data(bytes(data))
    node.run_until_idle()
    (frame,) = transport.frames
    assert len(msgspec.msgpack.decode(frame[4:])[2]) == MESSAGE_COUNT


def test_large_settlement_applies_every_slice_before_it_reports_a_lost_lease(node):
    first_client, second_client = node.create_client(), node.create_client()
    messages = first_client.get("Q", MESSAGE_COUNT, lease=1)
    node.run_until_idle(2)
    assert [message.body for message in second_client.get("Q")] == [b"\0"]
    with pytest.raises(LeaseLost, match=r"^1 of the messages"):
        first_client.ack(messages)
    assert node.broker.queues.counters.processed == MESSAGE_COUNT - 1


def test_lease_that_is_renewed_while_it_waits_for_revocation_continues(node):
    node.create_client().get("Q", MESSAGE_COUNT, lease=1)
    leases = node.broker.queues.local_queues["Q"].leases
    last_lease = list(leases.by_id.values())[-1]
    node.now += 2
    node.broker.run_iteration()
    assert len(leases.by_id) == MESSAGE_COUNT - 3
    leases.renew_lease(last_lease, 10)
    node.run_until_idle()
    assert list(leases.by_id.values()) == [last_lease]
    node.run_until_idle(11)
    assert not leases.by_id


def test_gets_beyond_the_lease_budget_are_served_next_and_other_queues_go_first(node, monkeypatch):
    monkeypatch.setattr("qmgr.broker.consumers.MAX_LEASES_PER_ITERATION", 1)
    node.create_client().put("OTHER", b"")
    replies = [send_get(node, queue, 1) for queue in ("Q", "Q", "OTHER")]
    for expected_counts in ([1, 0, 0], [1, 0, 1], [1, 1, 1]):
        node.broker.run_iteration()
        assert list(map(len, replies)) == expected_counts


@pytest.mark.slow
def test_pipelined_requests_are_all_handled_in_order_before_the_disconnect(network):
    hq = network("insecure = true\n[nodes.HQ]\nqueues = { Q = {} }\n")["HQ"]
    hq.start()
    keys = [f"key-{number}" for number in range(5000)]
    with open_socket_address(hq.data) as address, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        puts = [Put(Target("Q"), [create_single_message_batch(key)]) for key in keys]
        connection.sendall(b"".join(encode_request(put, NO_REPLY) for put in puts))
    assert [message.dedupe_key for message in hq.consume_messages("Q", len(keys))] == keys
