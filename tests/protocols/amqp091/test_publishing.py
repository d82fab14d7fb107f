"""Publishes, confirms, returns, transactions and direct reply-to."""

import pytest
from pamqp import frame
from pamqp.commands import Basic, Channel, Confirm, Exchange, Queue, Tx
from pamqp.header import ContentHeader

from qmgr.protocols.amqp091.frames import encode_frame
from qmgr.protocols.amqp091.methods import encode_method
from tests.protocols.amqp091.frame_client import FrameClient, assert_closed, encode_publish, list_bodies, list_names

REPLY_TO = "amq.rabbitmq.reply-to"


def list_confirms(methods):
    """Return True or False for each sequence number from 1: whether it is acked. Each must be confirmed once."""
    confirms = []
    for method in methods:
        count = method.delivery_tag - len(confirms)
        assert count == 1 or (count > 1 and method.multiple)
        confirms += [isinstance(method, Basic.Ack)] * count
    return confirms


def test_confirms_of_one_read_are_coalesced(client):
    client.call(Confirm.Select())
    confirms = client.publish("ORDERS", *[b"x"] * 100)
    assert list_confirms(confirms) == [True] * 100
    assert len(confirms) < 5


def test_sequence_numbers_start_at_confirm_select(client):
    select = frame.marshal(Confirm.Select(nowait=True), 1)
    confirms = client.send_data(encode_publish("ORDERS", b"1") * 3 + select + encode_publish("ORDERS", b"2"))
    assert list_confirms(confirms) == [True]


def test_no_confirm_leaves_before_the_commit(client):
    client.call(Confirm.Select())
    client.endpoint.receive_data(encode_publish("ORDERS", b"x") + frame.marshal(Channel.Close(200, "", 0, 0), 1))
    assert not client.transport.data
    assert list_names(client.receive()) == ["Basic.Ack", "Channel.CloseOk"]


def test_only_messages_for_a_full_queue_are_nacked(client):
    client.call(Confirm.Select())
    queues = ["SMALL", "SMALL", "SMALL", "ORDERS", "SMALL"]
    confirms = client.send_data(b"".join(encode_publish(queue, b"x") for queue in queues))
    assert list_confirms(confirms) == [True, True, False, True, False]


def test_failed_publish_without_confirms_closes_the_channel(client):
    assert_closed(client.publish("SMALL", b"1", b"2", b"3"), Channel.Close, 406, "SMALL")


def test_consumer_does_not_start_after_a_publish_has_closed_its_channel(node, client):
    consume = frame.marshal(Basic.Consume(queue="SMALL", no_ack=True), 1)
    assert_closed(client.send_data(encode_publish("SMALL", b"x") * 3 + consume), Channel.Close, 406)
    assert FrameClient(node).open().count_messages("SMALL") == 2


def test_earlier_publishes_are_confirmed_before_a_channel_error(client):
    client.call(Confirm.Select())
    ack, *replies = client.send_data(encode_publish("ORDERS", b"1") + encode_publish("", b"2", exchange="missing"))
    assert list_confirms([ack]) == [True]
    assert_closed(replies, Channel.Close, 404, "missing")


def test_unroutable_mandatory_message_is_returned_before_its_confirm(client):
    client.call(Confirm.Select())
    returned, ack = client.publish("nobody", b"x" * 9000, exchange="amq.direct", mandatory=True, headers={"n": 1})
    assert (returned.name, returned.reply_code, returned.reply_text) == ("Basic.Return", 312, "NO_ROUTE")
    assert (returned.exchange, returned.routing_key) == ("amq.direct", "nobody")
    assert (returned.body, returned.properties.headers, ack.name) == (b"x" * 9000, {"n": 1}, "Basic.Ack")
    assert (
        list_names(client.publish("ORDERS", b"x", mandatory=True) + client.publish("nobody", b"x")) == ["Basic.Ack"] * 2
    )


@pytest.mark.parametrize("size", [0, 1, 4088, 4089, 300_000, 1 << 20])
def test_body_is_split_at_the_negotiated_frame_size(node, size):
    client, body = FrameClient(node).open(frame_max=4096), (bytes(range(251)) * 5000)[:size]
    client.publish("ORDERS", body)
    assert list_bodies(client.consume("ORDERS")) == [body]
    assert client.max_frame_size <= 4096


def test_content_frames_of_two_channels_may_interleave(client):
    client.call(Channel.Open(), 2)
    first_message = encode_publish("ORDERS", b"a" * 5000)
    client.send_data(first_message[:-1008] + encode_publish("ORDERS", b"b" * 5000, 2) + first_message[-1008:])
    assert list_bodies(client.consume("ORDERS")) == [b"b" * 5000, b"a" * 5000]


def test_oversized_body_is_refused_at_its_header(client):
    client.send(Basic.Publish(routing_key="ORDERS"))
    assert_closed(client.send(ContentHeader(0, 1 << 60, Basic.Properties())), Channel.Close, 406, "max_message_size")
    assert client.send_data(encode_frame(3, 1, b"discarded")) == []


@pytest.mark.parametrize("property_list", [b"\x80\x00\x09ab", b"\x20\x00\x00\x00\x00\x03\x01a?", b"\x01\x00\x02-1"])
def test_invalid_properties_close_the_channel(client, property_list):
    client.send(Basic.Publish(routing_key="ORDERS"))
    assert_closed(client.send_data(encode_frame(2, 1, b"\0\x3c" + bytes(10) + property_list)), Channel.Close, 406)


def test_cc_and_bcc_add_routing_keys(client):
    for name in "to", "cc", "bcc":
        client.declare_queue(name)
    client.publish("to", b"x", headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
    for name in "to", "cc", "bcc":
        (delivery,) = client.consume(name)
        assert delivery.properties.headers == {"CC": ["cc", "to"]}


def test_names_may_have_any_characters(client):
    name = "Заказы 100%/a@b"
    assert client.send_data(encode_method(1, Queue.Declare, queue=name))[0].queue == name
    client.publish(name, b"x")
    (message,) = client.send_data(encode_method(1, Basic.Get, queue=name))
    assert (message.routing_key, message.body) == (name, b"x")


def test_no_wait_methods_take_effect_in_order_and_an_empty_name_is_the_last_queue(client):
    methods = [
        Exchange.Declare(exchange="events", nowait=True),
        Queue.Declare(queue="audit", nowait=True),
        Queue.Bind(exchange="events", nowait=True),
        Basic.Consume(consumer_tag="tag", nowait=True),
    ]
    data = b"".join(frame.marshal(method, 1) for method in methods) + encode_publish("audit", b"x", exchange="events")
    assert list_bodies(client.send_data(data)) == [b"x"]


def test_empty_name_needs_an_earlier_declaration(client):
    assert_closed(client.send(Queue.Purge()), Channel.Close, 404, "empty")


def test_transaction_applies_publishes_and_acks_at_the_commit(node, client):
    observer = FrameClient(node).open()
    client.publish("ORDERS", b"order")
    client.call(Tx.Select())
    client.send(Basic.Ack(client.call(Basic.Get(queue="ORDERS")).delivery_tag))
    assert client.publish("INVOICES", b"invoice") + client.publish("nobody", b"returned", mandatory=True) == []
    assert observer.count_messages("INVOICES") == 0
    assert list_names(client.send(Tx.Commit())) == ["Basic.Return", "Tx.CommitOk"]
    client.disconnect()
    assert (observer.count_messages("ORDERS"), observer.count_messages("INVOICES")) == (0, 1)


def test_rollback_discards_publishes_and_keeps_deliveries_unacked(client):
    client.publish("ORDERS", b"1", b"2", b"3")
    client.call(Tx.Select())
    assert len(client.consume("ORDERS")) == 3
    client.send(Basic.Ack(1))
    client.publish("INVOICES", b"invoice")
    client.publish("nobody", b"returned", mandatory=True)
    assert list_names(client.send(Tx.Rollback())) == ["Tx.RollbackOk"]
    assert client.send(Basic.Nack(2, multiple=True, requeue=True)) == []
    replies = client.send(Tx.Commit())
    assert list_bodies(reply for reply in replies if reply.name != "Tx.CommitOk") == [b"1", b"2"]
    assert client.count_messages("INVOICES") == 0


def test_failed_commit_applies_nothing_and_closes_the_channel(node, client):
    client.publish("ORDERS", b"order")
    client.call(Tx.Select())
    client.send(Basic.Ack(client.call(Basic.Get(queue="ORDERS")).delivery_tag))
    client.publish("INVOICES", b"invoice")
    client.publish("SMALL", b"1", b"2", b"3")
    assert_closed(client.send(Tx.Commit()), Channel.Close, 406, "SMALL")
    observer = FrameClient(node).open()
    assert [observer.count_messages(queue) for queue in ("ORDERS", "INVOICES", "SMALL")] == [1, 0, 0]


def test_empty_transaction_commits(client):
    client.call(Tx.Select())
    assert client.call(Tx.Commit()).name == "Tx.CommitOk"


@pytest.mark.parametrize(
    "methods", [[Tx.Commit()], [Tx.Rollback()], [Tx.Select(), Confirm.Select()], [Confirm.Select(), Tx.Select()]]
)
def test_transaction_methods_need_the_right_mode(client, methods):
    replies = [client.call(method) for method in methods]
    assert_closed(replies[-1:], Channel.Close, 406, "tx")


def test_direct_reply_reaches_the_requesting_channel(node, client):
    server = FrameClient(node).open()
    assert client.declare_queue(REPLY_TO, passive=True) == REPLY_TO
    client.consume(REPLY_TO, no_ack=True, consumer_tag="replies")
    client.publish("ORDERS", b"request", reply_to=REPLY_TO, correlation_id="7")
    (request,) = server.consume("ORDERS")
    address = request.properties.reply_to
    assert address.startswith(REPLY_TO + ".")
    assert server.declare_queue(address, passive=True) == address
    server.publish(address, b"reply", correlation_id="7")
    (reply,) = client.receive()
    assert (reply.body, reply.consumer_tag, reply.properties.correlation_id) == (b"reply", "replies", "7")
    client.call(Basic.Cancel("replies"))
    assert list_names(server.publish(address, b"late", mandatory=True)) == ["Basic.Return"]
    assert_closed(client.publish("ORDERS", b"request", reply_to=REPLY_TO), Channel.Close, 406, "consumer")


def test_direct_reply_consumer_must_be_no_ack(client):
    assert_closed(client.send(Basic.Consume(queue=REPLY_TO)), Channel.Close, 406, "no_ack")
