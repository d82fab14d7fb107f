"""The handshake, heartbeats, sessions, and the errors that end a connection or a session."""

import pytest

from qmgr.api.connections import ListConnections
from qmgr.api.tokens import RevokeToken, Scope
from qmgr.protocols.amqp10.composites import MAX_COMPOSITE_SIZE
from qmgr.protocols.amqp10.endpoint import CHANNEL_MAX, MAX_FRAME_SIZE, MAX_SASL_FRAME_SIZE, SOLE_CONNECTION
from qmgr.protocols.amqp10.frames import AMQP_HEADER, FRAME_HEADER, SASL_FRAME, SASL_HEADER, encode_frame
from qmgr.protocols.amqp10.heartbeats import IDLE_TIMEOUT
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    SENDER,
    Accepted,
    Attach,
    Begin,
    Close,
    Detach,
    Disposition,
    End,
    Flow,
    Open,
    SaslChallenge,
    SaslCode,
    SaslInit,
    SaslMechanisms,
    SaslOutcome,
    SaslResponse,
    Target,
    TransactionalState,
    Transfer,
)
from qmgr.protocols.amqp10.session import HANDLE_MAX, MAX_DETACHED_HANDLES
from qmgr.server.client_quotas import Resource
from tests.protocols.amqp10.fixtures import (
    FrameClient,
    connect,
    encode_login,
    encode_payload,
    encode_sasl_frame,
    put_bodies,
    take_bodies,
)

BEGIN = Begin(next_outgoing_id=0, incoming_window=1, outgoing_window=1)


def test_handshake_works_one_byte_at_a_time(node):
    client = FrameClient(node)
    data = encode_login(node.create_token()) + encode_frame(0, Open("till").encode())
    for index in range(len(data)):
        client.endpoint.receive_data(data[index : index + 1])
    *sasl_replies, reply = client.read_replies()
    assert sasl_replies == [SASL_HEADER, SaslMechanisms(("PLAIN",)), SaslOutcome(SaslCode.OK), AMQP_HEADER]
    assert (reply.container_id, reply.max_frame_size) == ("HQ", MAX_FRAME_SIZE)


def test_plain_without_an_initial_response_gets_a_challenge(node):
    client, token = FrameClient(node), node.create_token()
    client.send_bytes(SASL_HEADER)
    assert client.send_bytes(encode_sasl_frame(SaslInit("PLAIN"))) == [SaslChallenge(b"")]
    response = SaslResponse(f"{token.name}\0{token.name}\0{token.token}".encode())
    assert client.send_bytes(encode_sasl_frame(response)) == [SaslOutcome(SaslCode.OK)]


def test_client_that_skips_sasl_is_told_the_required_header(node):
    client = FrameClient(node)
    assert client.send_bytes(AMQP_HEADER + encode_frame(0, Open("till").encode())) == [SASL_HEADER]
    assert client.transport.is_closed


def test_invalid_sasl_frames_fail_authentication(node):
    token = node.create_token()
    for data in (
        encode_sasl_frame(SaslInit("PLAIN", f"\0{token.name}\0wrong".encode())),
        encode_sasl_frame(SaslInit("PLAIN", f"\0other\0{token.token}".encode())),
        encode_sasl_frame(SaslInit("PLAIN", f"other\0{token.name}\0{token.token}".encode())),
        encode_sasl_frame(SaslInit("PLAIN", b"no separators")),
        encode_sasl_frame(SaslInit("ANONYMOUS", b"anonymous")),
        encode_sasl_frame(SaslResponse(f"\0{token.name}\0{token.token}".encode())),
        encode_sasl_frame(SaslOutcome(SaslCode.OK)),
        encode_frame(0, b"", SASL_FRAME),
        encode_frame(0, Open("till").encode()),
        FRAME_HEADER.pack(MAX_SASL_FRAME_SIZE + 1, 2, SASL_FRAME, 0),
    ):
        client = FrameClient(node)
        client.send_bytes(SASL_HEADER)
        assert client.send_bytes(data) == [SaslOutcome(SaslCode.AUTHENTICATION_FAILED)]
        assert client.transport.is_closed


def test_refused_open_is_followed_by_the_reason(node):
    token = node.create_token()
    for login, fields, condition in (
        (token, {"max_frame_size": 511}, "amqp:invalid-field"),
        (token, {"idle_time_out": 1}, "amqp:invalid-field"),
        (token, {"container_id": "x" * 256}, "amqp:invalid-field"),
        (node.create_token(Scope.READ), {}, "amqp:unauthorized-access"),
    ):
        reply, close = FrameClient(node).open_connection(login, **fields)
        assert reply.properties["amqp:connection-establishment-failed"]
        assert close.error.condition == condition
    assert node.call(ListConnections()) == []


def test_client_id_is_unique_among_the_connections_of_a_token(node):
    token, fields = node.create_token(), {"container_id": "till", "desired_capabilities": (SOLE_CONNECTION,)}
    first_client = connect(node, token, **fields)
    _, close = FrameClient(node).open_connection(token, **fields)
    assert close.error.info == {"invalid-field": "container-id"}
    connect(node, node.create_token(), **fields)
    assert first_client.send(Close()) == [Close()]
    connect(node, token, **fields)


def test_heartbeats_are_sent_at_half_the_idle_timeout(node):
    client = connect(node, idle_time_out=2000)
    assert [client.read_replies(0.5) for _ in range(4)] == [[], [None], [], [None]]
    node.now += 1
    client.endpoint.send_keepalive()
    assert client.transport.data == encode_frame(0, b"")


def test_silent_client_is_closed_and_its_messages_are_requeued(node, client):
    put_bodies(node, b"a")
    client.send_flow(client.open_receiver("ORDERS"), 1)
    for _ in range(8):
        assert client.read_replies(IDLE_TIMEOUT / 2) + client.send_bytes(encode_frame(0, b"")) == []
    (close,) = [reply for _ in range(5) for reply in client.read_replies(IDLE_TIMEOUT / 4)]
    assert "has sent nothing for 60 s" in close.error.description
    assert take_bodies(node) == [b"a"]


def test_revoking_the_token_closes_the_connection(node):
    token = node.create_token()
    client = connect(node, token)
    node.call(RevokeToken(token.name))
    (close,) = client.read_replies()
    assert (close.error.condition, client.transport.is_closed) == ("amqp:unauthorized-access", True)


def test_pipelined_messages_are_accepted_before_the_close(node, client):
    attach = encode_frame(0, Attach("link", 0, SENDER, target=Target("ORDERS")).encode())
    data = attach + client.encode_transfer(0, encode_payload(b"a")) + encode_frame(0, Close().encode())
    assert list(map(type, client.send_bytes(data))) == [Attach, Flow, Disposition, Close]
    assert take_bodies(node) == [b"a"]


def test_protocol_errors_close_only_their_connection(node, client):
    deeply_nested = b"\x00\x53\x13" * 100 + b"\x45"
    oversized = Open("x" * MAX_COMPOSITE_SIZE).encode()
    for data, condition in (
        (FRAME_HEADER.pack(MAX_FRAME_SIZE + 1, 2, 0, 0), "amqp:connection:framing-error"),
        (FRAME_HEADER.pack(7, 2, 0, 0), "amqp:connection:framing-error"),
        (FRAME_HEADER.pack(8, 1, 0, 0), "amqp:connection:framing-error"),
        (FRAME_HEADER.pack(8, 3, 0, 0), "amqp:connection:framing-error"),
        (encode_frame(0, b"", SASL_FRAME), "amqp:connection:framing-error"),
        (encode_frame(CHANNEL_MAX + 1, BEGIN.encode()), "amqp:connection:framing-error"),
        (encode_frame(0, Attach("link", HANDLE_MAX + 1, SENDER).encode()), "amqp:connection:framing-error"),
        (encode_frame(0, b"\xff"), "amqp:decode-error"),
        (encode_frame(0, b"\x00\x53\x14\x45"), "amqp:decode-error"),
        (encode_frame(0, Transfer(0, 0, b"tag").encode()[:-1]), "amqp:decode-error"),
        (encode_frame(0, Accepted().encode()), "amqp:decode-error"),
        (encode_frame(0, deeply_nested), "amqp:decode-error"),
        (encode_frame(0, oversized), "amqp:decode-error"),
        (encode_frame(0, Open("again").encode()), "amqp:illegal-state"),
        (encode_frame(0, BEGIN.encode()), "amqp:illegal-state"),
        (encode_frame(1, End().encode()), "amqp:illegal-state"),
    ):
        failing_client = connect(node)
        (close,) = failing_client.send_bytes(data)
        assert (type(close), close.error.condition) == (Close, condition), data
        assert failing_client.transport.is_closed
    assert client.publish(client.open_sender("ORDERS"), b"a")[0].state == Accepted()
    assert len(node.call(ListConnections())) == 1


@pytest.mark.parametrize(
    ("frame", "condition"),
    [
        (Attach("link", 0, SENDER), "amqp:session:handle-in-use"),
        (Detach(7), "amqp:session:unattached-handle"),
        (Transfer(7, 0, b"tag"), "amqp:session:unattached-handle"),
        (Transfer(0, 0, b"tag"), "amqp:not-allowed"),
        (Disposition(RECEIVER, 5, 4, True, Accepted()), "amqp:invalid-field"),
        (Disposition(RECEIVER, 0, 0, True, TransactionalState(b"x", Accepted())), "amqp:transaction:unknown-id"),
    ],
)
def test_session_error_ends_only_its_session(node, client, frame, condition):
    put_bodies(node, b"a")
    client.send_flow(client.open_receiver("ORDERS"), 1)
    (end,) = client.send(frame, Disposition(RECEIVER, 0, 0, True, Accepted()), Detach(0))
    assert (type(end), end.error.condition) == (End, condition)
    assert take_bodies(node) == [b"a"]
    assert client.send(End()) == []
    assert client.begin_session()[0].remote_channel == 0


def test_sessions_and_links_count_against_the_quota_until_they_end(node, client):
    quota = node.registry.quotas[Resource.CHANNELS]
    client.open_sender("ORDERS")
    client.get_attach_error(SENDER, target=Target("MISSING"))
    assert quota.total == 2
    quota.capacity = quota.total
    assert client.get_attach_error(SENDER, target=Target("ORDERS")).condition == "amqp:resource-limit-exceeded"
    assert client.begin_session(channel=1)[1].error.condition == "amqp:resource-limit-exceeded"
    assert client.send(End(), channel=1) + client.send(End()) == [End()]
    assert quota.total == 0


def test_client_must_free_the_handles_of_refused_links(client):
    replies = client.send(*(Attach("link", handle, SENDER) for handle in range(MAX_DETACHED_HANDLES + 1)))
    assert (type(replies[-1]), replies[-1].error.condition) == (End, "amqp:resource-limit-exceeded")
