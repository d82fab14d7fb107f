"""The links on which a client receives: credit, windows, outcomes, browsing, filters and subscriptions."""

from itertools import pairwise

import pytest

from qmgr.api.objects import DeclareQueue, DeleteQueue, ListObjects
from qmgr.api.tokens import Scope
from qmgr.codecs.values import Described
from qmgr.protocols.amqp10.frames import encode_frame
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    SENDER,
    Accepted,
    Attach,
    Close,
    Detach,
    Disposition,
    End,
    Error,
    Modified,
    Received,
    Rejected,
    Released,
    SenderSettleMode,
    Source,
)
from qmgr.protocols.amqp10.sources import NO_LOCAL_FILTER, SELECTOR_FILTER
from qmgr.server.client_quotas import Resource
from tests.protocols.amqp10.fixtures import connect, list_bodies, put_bodies, take_bodies

DURABLE_TOPIC = Source("news", durable=2, capabilities=("topic",))


def get_copy(node, message_id):
    (trace,) = node.create_client().trace(message_id)
    return trace.copies[0]


def list_declared_queues(node):
    return [queue.name for queue in node.call(ListObjects()).queues]


def test_credit_is_relative_to_the_delivery_count(node, client):
    put_bodies(node, b"a", b"b", b"c", b"d")
    handle = client.open_receiver("ORDERS")
    assert list_bodies(client.send_flow(handle, 2)) == [b"a", b"b"]
    assert client.send_flow(handle, 1, delivery_count=0) == []
    assert list_bodies(client.send_flow(handle, 3, delivery_count=0)) == [b"c"]


def test_withdrawn_credit_stops_deliveries(node, client):
    handle = client.open_receiver("ORDERS")
    client.send_flow(handle, 5)
    (flow,) = client.send_flow(handle, 0, echo=True)
    put_bodies(node, b"a")
    assert (flow.link_credit, client.read_replies()) == (0, [])


def test_drain_delivers_what_is_available_and_uses_the_credit(node, client):
    put_bodies(node, b"a")
    delivery, flow = client.send_flow(client.open_receiver("ORDERS"), 5, drain=True)
    assert (delivery.body, flow.delivery_count, flow.link_credit, flow.drain) == (b"a", 5, 0, True)
    put_bodies(node, b"b")
    assert client.read_replies() == []


def test_session_window_limits_frames_and_delays_the_drain(node):
    bodies = [b"a", bytes(range(256)) * 5, b"c"]
    put_bodies(node, *bodies)
    client = connect(node, max_frame_size=512)
    replies = client.send_flow(client.open_receiver("ORDERS"), 10, window=2, drain=True)
    assert (list_bodies(replies), len(client.transfer_sizes)) == ([b"a"], 2)
    assert node.registry.quotas[Resource.BUFFERED_BYTES].total > len(bodies[1])
    assert client.send_flow(window=0) + client.send_flow(window=1) == []
    *deliveries, flow = client.send_flow(window=10)
    assert (list_bodies(deliveries), [delivery.delivery_id for delivery in deliveries]) == (bodies[1:], [1, 2])
    assert (flow.delivery_count, flow.next_outgoing_id) == (10, len(client.transfer_sizes))
    assert max(client.transfer_sizes) == 512
    assert node.registry.quotas[Resource.BUFFERED_BYTES].total == 0


def test_closed_window_leaves_the_messages_to_other_consumers(node, client):
    put_bodies(node, b"a", b"b")
    handle = client.open_receiver("ORDERS")
    assert client.send_flow(handle, 10, window=0) == []
    assert list_bodies(client.send_flow(window=1)) == [b"a"]
    assert client.send_flow(handle, 0, window=0) == []
    (message,) = node.create_client().get("ORDERS")
    assert (message.body, message.attempt) == (b"b", 1)


def test_detach_discards_a_partly_sent_message(node):
    put_bodies(node, bytes(2000))
    client = connect(node, max_frame_size=512)
    handle = client.open_receiver("ORDERS")
    client.send_flow(handle, 1, window=1)
    assert client.send(Detach(handle, closed=True)) == [Detach(handle, closed=True)]
    assert list_bodies(client.send_flow(client.open_receiver("ORDERS"), 1)) == [bytes(2000)]


def test_output_that_waits_for_the_window_is_limited_by_the_quota(node, client):
    put_bodies(node, b"a", b"b")
    handle = client.open_receiver("ORDERS")
    node.registry.quotas[Resource.BUFFERED_BYTES].capacity = 0
    _, detach = client.send_flow(handle, 10, window=1)
    assert detach.error.condition == "amqp:resource-limit-exceeded"
    assert take_bodies(node) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("state", "expected_count"),
    [(Released(), 0), (Modified(), 0), (Modified(delivery_failed=True), 1), (None, 1)],
)
def test_outcome_decides_the_delivery_count(node, client, state, expected_count):
    put_bodies(node, b"a")
    (delivery,) = client.send_flow(client.open_receiver("ORDERS"), 2)
    (redelivery,) = client.settle(delivery, state)
    assert (redelivery.body, redelivery.delivery_count) == (b"a", expected_count)


@pytest.mark.parametrize(
    ("state", "status", "reason"),
    [
        (Accepted(), "processed", None),
        (Rejected(Error("app:invalid", "no items")), "error", "no items"),
        (Rejected(), "error", "rejected by the client"),
        (Modified(True, undeliverable_here=True), "error", "the client settled it as undeliverable-here"),
    ],
)
def test_final_outcome_sets_the_status(node, client, state, status, reason):
    (message_id,) = put_bodies(node, b"a")
    (delivery,) = client.send_flow(client.open_receiver("ORDERS"), 2)
    assert client.settle(delivery, state) == []
    copy = get_copy(node, message_id)
    assert (copy.status, copy.reason) == (status, reason)


def test_default_outcome_applies_to_a_settlement_without_one(node, client):
    (message_id,) = put_bodies(node, b"a")
    (delivery,) = client.send_flow(client.open_receiver(Source("ORDERS", default_outcome=Accepted())), 1)
    client.settle(delivery, Received(0, 0), settled=False)
    assert get_copy(node, message_id).status != "processed"
    client.settle(delivery, None)
    assert get_copy(node, message_id).status == "processed"


def test_unsettled_outcome_is_settled_by_the_node(node, client):
    put_bodies(node, b"a")
    (delivery,) = client.send_flow(client.open_receiver("ORDERS", rcv_settle_mode=1), 1)
    assert client.settle(delivery, Accepted(), settled=False) == [Disposition(SENDER, 0, 0, True, Accepted())]


def test_disposition_covers_a_range_of_several_links(node, client):
    for queue in "ORDERS", "INVOICES":
        put_bodies(node, b"a", b"b", b"c", queue=queue)
        client.send_flow(client.open_receiver(queue), 3)
    client.send(Disposition(RECEIVER, 1, 3, True, Accepted()), Disposition(RECEIVER, 5, 1 << 30, True, Accepted()))
    client.send(Disposition(SENDER, 0, 10, True, Accepted()), Close())
    assert (take_bodies(node), take_bodies(node, "INVOICES")) == ([b"a"], [b"b"])


def test_settled_link_consumes_at_most_once(node, client):
    (message_id,) = put_bodies(node, b"a")
    (delivery,) = client.send_flow(client.open_receiver("ORDERS", snd_settle_mode=SenderSettleMode.SETTLED), 1)
    assert (delivery.is_settled, get_copy(node, message_id).status) == (True, "processed")


@pytest.mark.parametrize(
    ("product", "frame", "expected_attempt"),
    [
        ("other", Detach(0), 2),
        ("other", End(), 2),
        ("other", Close(), 2),
        ("QpidJMS", Detach(0), 1),
        ("QpidJMS", Close(), 1),
        ("QpidJMS", Close(Error("amqp:internal-error")), 2),
        ("QpidJMS", None, 2),
    ],
)
def test_unsettled_message_returns_when_its_link_ends(node, product, frame, expected_attempt):
    put_bodies(node, b"a")
    client = connect(node, properties={"product": product})
    client.send_flow(client.open_receiver(Source("ORDERS", default_outcome=Accepted())), 1)
    if frame is None:
        client.endpoint.handle_disconnect("the peer closed the connection")
    client.send(*[frame] * (frame is not None))
    assert [message.attempt for message in node.create_client().get("ORDERS")] == [expected_attempt]


def test_message_above_the_link_limit_stays_in_the_queue(node, client):
    _, message_id = put_bodies(node, b"a", bytes(2000))
    delivery, detach = client.send_flow(client.open_receiver("ORDERS", max_message_size=1000), 2)
    assert (delivery.body, detach.error.condition) == (b"a", "amqp:link:message-size-exceeded")
    assert message_id in detach.error.description
    assert take_bodies(node) == [b"a", bytes(2000)]


def test_browser_leaves_the_messages(node, client):
    put_bodies(node, b"a", b"b", b"c")
    handle = client.open_receiver(Source("ORDERS", distribution_mode="copy"))
    (delivery,) = client.send_flow(handle, 3, window=1)
    assert delivery.is_settled
    assert client.settle(delivery, Accepted()) + client.send_flow(handle, 0) == []
    assert list_bodies(client.send_flow(handle, 5)) == [b"b", b"c"]
    assert take_bodies(node) == [b"a", b"b", b"c"]


def test_selector_is_applied_and_reported(node, client):
    for shop in 1, 2:
        put_bodies(node, str(shop).encode(), headers={"shop": shop})
    source = Source("ORDERS", filter={"any-name": Described("apache.org:selector-filter:string", "shop = 2")})
    handle, (reply,) = client.attach(RECEIVER, source=source)
    assert (reply.source, list_bodies(client.send_flow(handle, 2))) == (source, [b"2"])


def test_source_that_cannot_be_honoured_is_refused(node, client):
    invalid_selector = {"jms-selector": Described(SELECTOR_FILTER, "shop =")}
    for source, condition in (
        (None, "amqp:not-found"),
        (Source(), "amqp:invalid-field"),
        (Source("MISSING"), "amqp:not-found"),
        (Source("/exchanges/missing"), "amqp:not-found"),
        (Source("ORDERS", filter=invalid_selector), "amqp:invalid-field"),
        (Source("topic://news", filter=invalid_selector), "amqp:invalid-field"),
        (Source(dynamic=True, filter=invalid_selector), "amqp:invalid-field"),
        (Source("ORDERS", filter={"offset": Described("rabbitmq:stream-offset-spec", 1)}), "amqp:not-implemented"),
        (Source("ORDERS", filter={"jms-selector": "shop = 2"}), "amqp:not-implemented"),
        (Source("ORDERS", filter={"no-local": Described(NO_LOCAL_FILTER, [])}), "amqp:not-implemented"),
        (Source("ORDERS", distribution_mode="shuffle"), "amqp:not-implemented"),
        (Source("/exchanges/amq.direct/key"), "amqp:not-implemented"),
    ):
        assert client.get_attach_error(RECEIVER, source=source).condition == condition, source
    assert list_declared_queues(node) == []


def test_attach_reply_above_the_frame_size_is_refused(node):
    client = connect(node, max_frame_size=512)
    source = Source("topic://news", capabilities=("x" * 255, "y" * 255))
    assert client.get_attach_error(RECEIVER, source=source).condition == "amqp:frame-size-too-small"
    assert list_declared_queues(node) == []


def test_deleting_the_queue_detaches_its_receiver(node, client):
    node.call(DeclareQueue("deleted"))
    client.open_receiver("deleted")
    node.call(DeleteQueue("deleted"))
    (detach,) = client.read_replies()
    assert detach.error.condition == "amqp:resource-deleted"


@pytest.mark.parametrize("source", [Source(dynamic=True), Source("topic://news")])
@pytest.mark.parametrize("frame", [Detach(0), End(), Close()])
def test_temporary_queue_ends_with_its_link(node, client, source, frame):
    client.open_receiver(source)
    assert len(list_declared_queues(node)) == 1
    client.send(frame)
    assert list_declared_queues(node) == []


def test_subscription_may_have_wildcards(client):
    handle = client.open_receiver("topic://shops.*.orders.#")
    for topic in "shops.7.orders.new.paid", "shops.7.prices":
        client.publish(client.open_sender(f"topic://{topic}"), topic.encode())
    assert list_bodies(client.send_flow(handle, 2)) == [b"shops.7.orders.new.paid"]


def test_subscription_to_a_class_sees_what_is_routed_to_its_system(node):
    erp, tills = (connect(node, node.create_token(Scope.SYSTEM, system=system)) for system in ("erp", "tills"))
    erp_handle, tills_handle = erp.open_receiver("topic://price"), tills.open_receiver("topic://price")
    erp.publish(erp.open_sender("topic://price"), b"9.99")
    assert (erp.send_flow(erp_handle, 1), list_bodies(tills.send_flow(tills_handle, 1))) == ([], [b"9.99"])


def test_many_links_are_stopped_in_several_steps(node, client):
    client.send(*(Attach(f"link{handle}", handle, RECEIVER, source=Source("ORDERS")) for handle in range(200)))
    quota = node.registry.quotas[Resource.CONSUMERS]
    consumer_counts = [200] + [quota.total for _ in client.endpoint._iter_steps(encode_frame(0, End().encode()))]
    assert max(before - after for before, after in pairwise(consumer_counts)) <= 64
    assert (consumer_counts[-1], client.read_replies()) == (0, [End()])


def test_durable_subscription_survives_a_restart_until_its_link_is_closed(node):
    token = node.create_token()
    connect(node, token, container_id="till").open_receiver(DURABLE_TOPIC, name="audit")
    node.restart()
    client = connect(node, token, container_id="till")
    client.publish(client.open_sender("topic://news"), b"a")
    handle, (reply,) = client.attach(RECEIVER, name="audit")
    assert (reply.source.address, list_bodies(client.send_flow(handle, 1))) == ("news", [b"a"])
    assert client.get_attach_error(RECEIVER, name="audit", source=DURABLE_TOPIC).condition == "amqp:resource-locked"
    assert client.send(Detach(handle, closed=True)) == [Detach(handle, closed=True)]
    assert list_declared_queues(node) == []
