"""The handshake, heartbeats, channels, closing, and the errors that end a connection."""

import pytest
from pamqp import encode, frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Connection, Exchange, Queue
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from qmgr.api.tokens import RevokeToken, Scope
from qmgr.protocols.amqp091.frames import encode_frame
from tests.protocols.amqp091.frame_client import FrameClient, assert_closed, encode_publish, list_bodies, list_names

PUBLISH = frame.marshal(Basic.Publish(routing_key="ORDERS"), 1)
HEADER = frame.marshal(ContentHeader(0, 3, Basic.Properties()), 1)


def encode_nested_declare(depth):
    table = bytes(4)
    for _ in range(depth):
        table = (len(table) + 3).to_bytes(4) + b"\x01aF" + table
    return encode_frame(1, 1, Queue.Declare.index.to_bytes(4) + bytes(4) + table)


def test_start_names_the_product_and_its_capabilities(node):
    start = FrameClient(node).start
    assert (start.version_major, start.version_minor, start.mechanisms) == (0, 9, "PLAIN AMQPLAIN")
    assert start.server_properties["product"] == "qmgr"
    assert start.server_properties["capabilities"]["publisher_confirms"] is True


def test_amqplain_authenticates(node):
    client = FrameClient(node)
    response = encode.field_table({"LOGIN": client.token.name, "PASSWORD": client.token.token})[4:].decode("latin-1")
    assert client.call(Connection.StartOk(mechanism="AMQPLAIN", response=response), 0).name == "Connection.Tune"


@pytest.mark.parametrize(
    ("mechanism", "response"),
    [
        ("PLAIN", "\0{name}\0wrong"),
        ("PLAIN", "\0other\0{secret}"),
        ("PLAIN", "{secret}"),
        ("AMQPLAIN", "{secret}"),
        ("AMQPLAIN", ""),
        ("EXTERNAL", "\0{name}\0{secret}"),
    ],
)
def test_invalid_credentials_are_refused(node, mechanism, response):
    client = FrameClient(node)
    response = response.format(name=client.token.name, secret=client.token.token)
    replies = client.send(Connection.StartOk(mechanism=mechanism, response=response), 0)
    assert_closed(replies, Connection.Close, 403)
    assert client.token.token not in replies[0].reply_text
    assert client.transport.is_closed


def test_read_only_token_is_refused(node):
    client = FrameClient(node, node.create_token(Scope.READ))
    client.log_in()
    client.send(Connection.TuneOk(), 0)
    assert_closed(client.send(Connection.Open(), 0), Connection.Close, 403)


@pytest.mark.parametrize(("method", "channel_number"), [(Connection.Open(), 0), (Channel.Open(), 1)])
def test_handshake_cannot_be_skipped(node, method, channel_number):
    assert_closed(FrameClient(node).send(method, channel_number), Connection.Close, 503)


def test_frames_are_small_until_authentication(node):
    assert_closed(FrameClient(node).send_data(encode_frame(1, 0, bytes(9000))[:20]), Connection.Close, 501, "8,192")


@pytest.mark.parametrize("tuning", [{"frame_max": 100}, {"frame_max": 1 << 20}, {"channel_max": 5000}])
def test_tuning_outside_the_limits_is_refused(node, tuning):
    client = FrameClient(node)
    client.log_in()
    assert_closed(client.send(Connection.TuneOk(**tuning), 0), Connection.Close, 530, next(iter(tuning)))


def test_other_virtual_host_is_refused(node):
    client = FrameClient(node)
    client.log_in()
    client.send(Connection.TuneOk(), 0)
    assert_closed(client.send(Connection.Open("staging"), 0), Connection.Close, 530, "'staging'")


def test_client_properties_of_the_wrong_type_are_ignored(node):
    assert FrameClient(node).open(capabilities=5, product=[], connection_name={}).count_messages("ORDERS") == 0


@pytest.mark.parametrize(
    ("data", "reply_code"),
    [
        pytest.param(PUBLISH[:-1] + b"\0", 501, id="frame end"),
        pytest.param(b"\x03\x00\x01\xff\xff\xff\xff\0", 501, id="frame size"),
        pytest.param(encode_frame(9, 1, b""), 501, id="frame type"),
        pytest.param(encode_frame(1, 1, b""), 503, id="empty method"),
        pytest.param(encode_frame(1, 1, bytes(8)), 503, id="unknown method"),
        pytest.param(frame.marshal(Basic.QosOk(), 1), 503, id="method of the server"),
        pytest.param(frame.marshal(Basic.Qos(), 0), 503, id="channel method on channel 0"),
        pytest.param(frame.marshal(Channel.CloseOk(), 1), 503, id="close-ok without close"),
        pytest.param(frame.marshal(Exchange.Declare(exchange="e", exchange_type="x-hash"), 1), 503, id="exchange type"),
        pytest.param(encode_frame(1, 1, PUBLISH[7:-3]), 502, id="truncated publish"),
        pytest.param(encode_frame(1, 1, PUBLISH[7:-1].replace(b"OR", b"\xff\xff")), 502, id="not UTF-8"),
        pytest.param(encode_nested_declare(1000), 502, id="nested table"),
        pytest.param(frame.marshal(Basic.Qos(), 2), 504, id="unopened channel"),
        pytest.param(frame.marshal(Channel.Open(), 1), 504, id="second open"),
        pytest.param(HEADER, 505, id="header without publish"),
        pytest.param(PUBLISH + PUBLISH, 505, id="method within content"),
        pytest.param(PUBLISH + frame.marshal(ContentBody(b"abc"), 1), 505, id="body without header"),
        pytest.param(PUBLISH + encode_frame(2, 1, bytes(14)), 505, id="content class"),
        pytest.param(PUBLISH + encode_frame(2, 1, bytes(5)), 501, id="truncated header"),
        pytest.param(PUBLISH + HEADER + frame.marshal(ContentBody(b"abcd"), 1), 501, id="excess body"),
        pytest.param(encode_frame(8, 1, b""), 505, id="heartbeat on a channel"),
        pytest.param(encode_frame(3, 0, b"x"), 505, id="body on channel 0"),
        pytest.param(frame.marshal(Channel.Open(), 2048), 530, id="channel number"),
        pytest.param(frame.marshal(Basic.Publish(immediate=True), 1), 540, id="immediate"),
        pytest.param(frame.marshal(Basic.Qos(prefetch_size=1), 1), 540, id="prefetch size"),
        pytest.param(frame.marshal(Basic.Recover(requeue=False), 1), 540, id="recover without requeue"),
        pytest.param(frame.marshal(Channel.Flow(active=False), 1), 540, id="flow"),
        pytest.param(frame.marshal(Connection.UpdateSecret("a", "b"), 0), 540, id="update-secret"),
    ],
)
def test_protocol_error_ends_only_its_connection_after_the_frames_before_it(node, client, data, reply_code):
    other_client = FrameClient(node, client.token).open()
    replies = client.send_data(encode_publish("ORDERS", b"before") + data + encode_publish("ORDERS", b"after"))
    assert_closed(replies, Connection.Close, reply_code)
    assert client.transport.is_closed
    assert list_bodies(other_client.consume("ORDERS")) == [b"before"]


def test_channel_error_names_the_method_and_leaves_other_channels_open(client):
    client.call(Channel.Open(), 2)
    (close,) = client.send(Basic.Get(queue="MISSING"))
    assert (close.name, close.reply_code, close.class_id, close.method_id) == ("Channel.Close", 404, 60, 70)
    assert close.reply_text.startswith("NOT_FOUND - ")
    assert client.publish("ORDERS", b"discarded") == []
    assert client.call(Basic.Get(queue="ORDERS"), 2).name == "Basic.GetEmpty"
    assert client.send(Channel.CloseOk()) == []
    assert client.call(Channel.Open()).name == "Channel.OpenOk"


def test_simultaneous_channel_close_completes(client):
    assert_closed(client.send(Basic.Get(queue="MISSING")), Channel.Close, 404)
    assert client.call(Channel.Close(200, "", 0, 0)).name == "Channel.CloseOk"
    assert client.send(Channel.CloseOk()) == []
    assert client.call(Channel.Open()).name == "Channel.OpenOk"


def test_close_stores_earlier_publishes_and_deletes_exclusive_queues(node, client):
    queue = client.declare_queue(exclusive=True)
    close = frame.marshal(Connection.Close(200, "", 0, 0), 0)
    assert list_names(client.send_data(encode_publish("ORDERS", b"last") + close)) == ["Connection.CloseOk"]
    assert client.transport.is_closed
    other_client = FrameClient(node).open()
    assert other_client.count_messages("ORDERS") == 1
    assert_closed(other_client.send(Queue.Declare(queue=queue, passive=True)), Channel.Close, 404)


def test_revoking_the_token_closes_the_connection(node, client):
    node.call(RevokeToken(client.token.name))
    assert_closed(client.receive(), Connection.Close, 320, "revoked")
    assert client.transport.is_closed


def test_heartbeats_keep_a_connection_open_and_their_absence_closes_it(node):
    client = FrameClient(node).open(heartbeat=10)
    for _ in range(10):
        assert client.receive(5) + client.send(Heartbeat(), 0) == []
    assert client.heartbeat_count == 10
    for _ in range(4):
        assert client.receive(5) == []
    assert_closed(client.receive(5), Connection.Close, 320, "heartbeat")


def test_stall_of_the_node_is_no_heartbeat_timeout(node):
    client = FrameClient(node).open(heartbeat=1)
    assert client.receive(600) + client.receive(600) == []


def test_heartbeats_can_be_disabled(client):
    for _ in range(10):
        assert client.receive(600) == []
    assert client.heartbeat_count == 0


def test_blocked_is_sent_only_to_clients_that_accept_it(node, client):
    legacy_client = FrameClient(node).open(capabilities={})
    for reason in "no space", None:
        client.endpoint.set_blocked(reason)
        legacy_client.endpoint.set_blocked(reason)
    assert list_names(client.receive()) == ["Connection.Blocked", "Connection.Unblocked"]
    assert legacy_client.receive() == []
