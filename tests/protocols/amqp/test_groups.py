"""A held group keeps its order, and does not stall, across lost connections, restarts and unusual messages."""

import random

import pytest

from qmgr.api.limits import MAX_BATCHED
from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp.queue_consumer import MAX_ISOLATION_TIMEOUT
from tests.harness.gateway import create_bodies


@pytest.mark.parametrize("loss_count", [1, 2, 3])
def test_lost_connections_redeliver_the_group_in_order_to_one_consumer(node, client, loss_count):
    client.publish("ORDERS", *create_bodies(4), key="x")
    for _ in range(loss_count):
        lost_client = node.connect()
        sink = lost_client.consume("ORDERS")
        node.run_until_idle(MAX_ISOLATION_TIMEOUT)
        assert sink.bodies == create_bodies(4)
        lost_client.close(is_clean=False)
    sink, other_sink = client.consume("ORDERS"), node.connect().consume("ORDERS")
    node.run_until_idle(MAX_ISOLATION_TIMEOUT)
    assert (sink.bodies, other_sink.bodies) == (create_bodies(4), [])
    assert {message.attempt for message in sink.messages} == {loss_count + 1}


def test_requeued_group_keeps_its_order_after_a_restart(node, client):
    client.publish("ORDERS", *create_bodies(3), key="x")
    client.settle(client.consume("ORDERS", credit=3).messages, Outcome.REQUEUE)
    client.settle(client.consume("ORDERS", credit=1).messages, Outcome.REQUEUE)
    node.restart()
    sink = node.connect().consume("ORDERS")
    assert sink.bodies == create_bodies(3)
    assert [message.attempt for message in sink.messages] == [3, 2, 2]


def test_large_expired_and_higher_priority_messages_do_not_stall_the_group(node, client):
    large_body = bytes(MAX_BATCHED + 1)
    client.publish("ORDERS", b"first", key="x")
    sink = client.consume("ORDERS", credit=1)
    node.connect().consume("ORDERS")
    producer = node.create_client()
    producer.put("ORDERS", b"expired", key="x", expiry=1)
    producer.put("ORDERS", large_body, key="x")
    producer.put("ORDERS", b"last", key="x")
    producer.put("ORDERS", b"urgent", key="x", priority=9)
    node.run_until_idle(2)
    sink.consumer.set_credit(10)
    node.run_until_idle()
    assert sink.bodies == [b"first", b"urgent", large_body, b"last"]


def test_message_that_does_not_match_the_selector_pauses_the_group(node, client):
    for body, color in [(b"1", "red"), (b"2", "red"), (b"3", "blue"), (b"4", "red")]:
        node.create_client().put("ORDERS", body, key="x", headers={"color": color})
    red_sink = client.consume("ORDERS", selector="color = 'red'")
    blue_sink = client.consume("ORDERS", selector="color = 'blue'")
    assert (red_sink.bodies, blue_sink.bodies) == ([b"1", b"2"], [])
    client.settle(red_sink.take_messages(), Outcome.ACCEPT)
    assert (red_sink.bodies, blue_sink.bodies) == ([], [b"3"])
    client.settle(blue_sink.take_messages(), Outcome.ACCEPT)
    assert red_sink.bodies == [b"4"]


def test_interleaved_groups_with_a_long_backlog_arrive_in_order(node, client):
    for number in range(600):
        client.publish("ORDERS", b"%d" % number, key=f"group{number % 2}")
    numbers = [int(body) for body in client.consume("ORDERS").bodies]
    assert numbers == list(range(600))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_each_consumer_holds_a_prefix_of_its_groups_under_random_operations(node, client, seed):
    generator = random.Random(seed)
    #: By key: the bodies that have not been accepted. By sink: its client, and its unsettled messages by body.
    remaining_bodies, consumers = {key: [] for key in "xyz"}, {}

    def check_deliveries():
        node.run_until_idle(generator.choice([0, 0, 1]))
        for sink, (_, unsettled) in consumers.items():
            for body, message in zip(sink.bodies, sink.take_messages(), strict=True):
                group_bodies = remaining_bodies[chr(body[0])]
                assert [other for other in unsettled if other[0] == body[0]] == group_bodies[: group_bodies.index(body)]
                unsettled[body] = message

    for number in range(400):
        if len(consumers) < 3:
            consumer_client = node.connect()
            consumers[consumer_client.consume("ORDERS", credit=0)] = consumer_client, {}
        sink = generator.choice(list(consumers))
        consumer_client, unsettled = consumers[sink]
        (operation,) = generator.choices(["publish", "credit", "settle", "disconnect"], [8, 6, 6, 1])
        if operation == "publish":
            key = generator.choice("xyz")
            remaining_bodies[key].append(f"{key}{number}".encode())
            client.publish("ORDERS", remaining_bodies[key][-1], key=key)
        elif operation == "credit":
            sink.consumer.set_credit(generator.randint(1, 8))
        elif operation == "disconnect":
            del consumers[sink]
            consumer_client.close(is_clean=generator.random() < 0.5)
        else:
            for body in generator.sample(list(unsettled), generator.randint(0, len(unsettled))):
                outcome = generator.choice([Outcome.ACCEPT, Outcome.REQUEUE, Outcome.RELEASE])
                consumer_client.session.settle_messages([unsettled.pop(body)], outcome)
                if outcome is Outcome.ACCEPT:
                    remaining_bodies[chr(body[0])].remove(body)
        check_deliveries()
    for consumer_client, _ in consumers.values():
        consumer_client.session.close(is_clean=True)
    sink = client.consume("ORDERS")
    # Each suspected poison message can take one isolation timeout.
    for _ in range(sum(map(len, remaining_bodies.values()))):
        node.run_until_idle(MAX_ISOLATION_TIMEOUT)
    assert {key: [body for body in sink.bodies if chr(body[0]) == key] for key in "xyz"} == remaining_bodies
