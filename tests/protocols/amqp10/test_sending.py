"""The links on which a client sends: addresses, outcomes, credit and messages of several frames."""

import pytest

from qmgr.api.objects import Bind, DeclareExchange, DeclareQueue, DeleteQueue
from qmgr.api.tokens import Scope
from qmgr.protocols.amqp10.frames import encode_frame
from qmgr.protocols.amqp10.incoming_link import LINK_CREDIT
from qmgr.protocols.amqp10.performatives import (
    MAX_UINT,
    RECEIVER,
    SENDER,
    Accepted,
    Detach,
    Disposition,
    Flow,
    Released,
    Target,
    Transfer,
)
from qmgr.server.client_quotas import Resource
from tests.protocols.amqp10.fixtures import connect, encode_payload, take_bodies


def test_consecutive_messages_are_accepted_in_one_frame(node, client):
    replies = client.publish(client.open_sender("ORDERS"), b"a", b"b", b"c")
    assert replies == [Disposition(RECEIVER, 0, 2, True, Accepted())]
    assert take_bodies(node) == [b"a", b"b", b"c"]


def test_delivery_ids_wrap_around(client):
    client.next_delivery_id = MAX_UINT - 1
    replies = client.publish(client.open_sender("ORDERS"), b"a", b"b", b"c")
    assert [(reply.first, reply.last) for reply in replies] == [(MAX_UINT - 1, MAX_UINT), (0, 0)]


def test_interleaved_links_settle_only_their_own_deliveries(node, client):
    handles = [client.open_sender("ORDERS"), client.open_sender("DEPTH_1")] * 2
    replies = client.send_bytes(b"".join(client.encode_transfer(handle, encode_payload(b"a")) for handle in handles))
    states = {index: reply.state for reply in replies for index in range(reply.first, reply.last + 1)}
    assert states.pop(3).error.condition == "amqp:resource-limit-exceeded"
    assert states == dict.fromkeys(range(3), Accepted())


def test_credit_is_renewed_when_half_is_used(client):
    replies = client.publish(client.open_sender("ORDERS"), *[b""] * (LINK_CREDIT // 2), settled=True)
    (flow,) = replies
    assert (flow.delivery_count, flow.link_credit) == (LINK_CREDIT // 2, LINK_CREDIT)
    assert flow.next_incoming_id == LINK_CREDIT // 2


def test_credit_is_renewed_when_the_sender_discards_it(client):
    (flow,) = client.send_flow(client.open_sender("ORDERS"), 0, delivery_count=LINK_CREDIT)
    assert (flow.delivery_count, flow.link_credit) == (LINK_CREDIT, LINK_CREDIT)


def test_failure_of_a_settled_message_detaches_the_link(node, client):
    (detach,) = client.publish(client.open_sender("DEPTH_1"), b"a", b"b", settled=True)
    assert detach.error.condition == "amqp:resource-limit-exceeded"
    assert client.publish(detach.handle, b"c") == []
    assert take_bodies(node, "DEPTH_1") == [b"a"]


def test_invalid_message_is_rejected_and_the_link_continues(node, client):
    handle = client.open_sender("ORDERS")
    for payload, condition in (
        (b"\x00\x53\x75\xa0\x09short", "amqp:decode-error"),
        (b"", "amqp:decode-error"),
        (encode_payload(bytes(110_000)), "amqp:link:message-size-exceeded"),
    ):
        (reply,) = client.send_bytes(client.encode_transfer(handle, payload))
        assert reply.state.error.condition == condition
    client.publish(handle, b"a")
    assert take_bodies(node) == [b"a"]


def test_frames_of_two_messages_may_interleave(node, client):
    handles, payload = [client.open_sender("ORDERS"), client.open_sender("INVOICES")], encode_payload(b"abcdef")
    for handle in handles:
        assert client.send_bytes(client.encode_transfer(handle, payload[:4], more=True)) == []
    assert node.registry.quotas[Resource.BUFFERED_BYTES].total > 0
    client.send_bytes(encode_frame(0, Transfer(handles[0], more=True).encode() + payload[4:6]))
    assert client.send(Transfer(handles[1], aborted=True)) == []
    replies = client.send_bytes(encode_frame(0, Transfer(handles[0]).encode() + payload[6:]))
    assert replies == [Disposition(RECEIVER, 0, 0, True, Accepted())]
    assert (take_bodies(node), take_bodies(node, "INVOICES")) == ([b"abcdef"], [])
    assert node.registry.quotas[Resource.BUFFERED_BYTES].total == 0


def test_endless_message_detaches_its_link(node, client):
    handle, chunk = client.open_sender("ORDERS"), bytes(100_000)
    client.send_bytes(client.encode_transfer(handle, chunk, more=True))
    (detach,) = client.send_bytes(encode_frame(0, Transfer(handle, more=True).encode() + chunk) * 12)
    assert detach.error.condition == "amqp:link:message-size-exceeded"
    assert node.registry.quotas[Resource.BUFFERED_BYTES].total == 0


def test_invalid_transfer_detaches_its_link(client):
    for create_transfers, condition in (
        (lambda handle: [Transfer(handle)], "amqp:invalid-field"),
        (lambda handle: [Transfer(handle, 0, b"", more=True), Transfer(handle, 1, b"")], "amqp:invalid-field"),
        (lambda handle: [Transfer(handle, 0, b"", message_format=1)], "amqp:not-implemented"),
        (lambda handle: [Transfer(handle, 0, b"", resume=True)], "amqp:not-implemented"),
    ):
        (detach,) = client.send(*create_transfers(client.open_sender("ORDERS")))
        assert (type(detach), detach.error.condition) == (Detach, condition)


@pytest.mark.parametrize("is_relayed", [False, True])
def test_each_address_form_reaches_its_queue(node, client, is_relayed):
    node.call(DeclareExchange("заказы/1"))
    node.call(Bind("заказы/1", "ORDERS", "north east"))
    node.call(Bind("amq.topic", "ORDERS", "shops.*"))
    exchange = "/exchanges/заказы%2F1"
    addresses = ["ORDERS", "ORDERS@HQ", "queue://ORDERS", "/queues/ORDERS", "topic://shops.7", exchange]
    for address in [*addresses, f"{exchange}/north%20east"]:
        handle = client.open_sender(None if is_relayed else address)
        (reply,) = client.publish(handle, b"a", to=address if is_relayed else "ignored", subject="north east")
        assert (reply.state, take_bodies(node)) == (Accepted(), [b"a"]), address


def test_outcome_of_an_unroutable_message_depends_on_the_destination(node, client):
    node.call(DeclareQueue("deleted"))
    queue_handle, relay_handle = client.open_sender("deleted"), client.open_sender(None)
    node.call(DeleteQueue("deleted"))
    assert client.publish(queue_handle, b"a")[0].state.error.condition == "amqp:not-found"
    assert client.publish(relay_handle, b"a")[0].state.error.condition == "amqp:precondition-failed"
    assert client.publish(relay_handle, b"a", to="/exchanges/missing/key")[0].state.error.condition == "amqp:not-found"
    assert client.publish(relay_handle, b"a", to="/exchanges/amq.direct/key")[0].state == Released()
    assert client.publish(relay_handle, b"a", to="topic://no.subscribers")[0].state == Accepted()


def test_invalid_target_is_refused(client):
    for target, condition in (
        (None, "amqp:invalid-field"),
        (Target("MISSING"), "amqp:not-found"),
        (Target("ORDERS@MISSING"), "amqp:not-found"),
        (Target("/exchanges/missing"), "amqp:not-found"),
        (Target("/exchanges//ORDERS"), "amqp:invalid-field"),
        (Target("x" * 2000), "amqp:invalid-field"),
        (Target("ORDERS", dynamic=True), "amqp:invalid-field"),
        (Target(dynamic=True, dynamic_node_properties={"lifetime-policy": 1}), "amqp:not-implemented"),
    ):
        assert client.get_attach_error(SENDER, target=target).condition == condition, target


def test_system_sends_only_where_its_token_allows(node):
    client = connect(node, node.create_token(Scope.SYSTEM, system="erp", put=("ORDERS",)))
    assert client.get_attach_error(SENDER, target=Target("INVOICES")).condition == "amqp:unauthorized-access"
    handle = client.open_sender(None)
    assert client.publish(handle, b"a", to="INVOICES")[0].state.error.condition == "amqp:unauthorized-access"
    client.publish(handle, b"b", to="ORDERS")
    client.publish(client.open_sender(Target("price", capabilities=("topic",))), b"c")
    assert [take_bodies(node, queue) for queue in ("INVOICES", "ORDERS", "tills")] == [[], [b"b"], [b"c"]]


def test_resent_message_with_a_dedupe_key_is_stored_once(node, client):
    handle = client.open_sender("ORDERS")
    for _ in range(2):
        assert client.publish(handle, b"a", properties={"qmgr_dedupe_key": "order-1"})[0].state == Accepted()
    assert take_bodies(node) == [b"a"]


def test_flow_with_echo_is_answered(client):
    handle = client.open_sender("ORDERS")
    assert [(type(reply), reply.handle) for reply in client.send_flow(echo=True)] == [(Flow, None)]
    assert [(type(reply), reply.handle) for reply in client.send_flow(handle, 1, echo=True)] == [(Flow, handle)]
