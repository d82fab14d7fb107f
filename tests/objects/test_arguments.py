"""The arguments of declared queues: TTL, limits of length, priorities and dead-letter exchanges."""

from decimal import Decimal
from random import Random

import pytest

from qmgr.api.limits import MAX_BATCHED
from qmgr.api.messaging import Get, Settle, Verdict
from qmgr.api.objects import DeleteQueue
from qmgr.broker import consumers
from qmgr.broker.objects import queue_limits
from qmgr.broker.objects.dead_letter_exchange import RETRY_DELAY
from qmgr.client.message import build_settlements
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import TargetOptions
from qmgr.errors import BadRequest, QueueFull


def declare_with_dead_letters(client, arguments=None, **flags):
    """Declare the queue "q", whose dead letters go to the queue "dead"."""
    client.declare_queue("dead", **flags)
    dead_letter_arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client.declare_queue("q", dead_letter_arguments | (arguments or {}), **flags)


def put_mixed_batch(client, queue, messages):
    """Put one batch of `messages`, each a body, a priority and a TTL in milliseconds."""
    builder = MixedBatchBuilder()
    for body, priority, ttl in messages:
        builder.add_targeted_message(TargetOptions(queue, None, None, (), priority, None), ttl, body, {})
    client.send(builder.seal_put())


def test_invalid_and_unimplemented_arguments_are_refused(node, client):
    nested_value = []
    for _ in range(100):
        nested_value = [nested_value]
    for arguments in [
        {"x-message-ttl": -1},
        {"x-message-ttl": "100"},
        {"x-max-length": True},
        {"x-expires": 0},
        {"x-max-priority": 256},
        {"x-overflow": "reject-publish-dlx"},
        {"x-overflow": ["drop-head"]},
        {"x-queue-type": "stream"},
        {"x-single-active-consumer": True},
        {"x-delivery-limit": 3},
        {"x-dead-letter-exchange": 1},
        {"x-dead-letter-routing-key": "key"},
        {"note": "x" * 20_000},
        {"note": nested_value},
    ]:
        with pytest.raises(BadRequest):
            client.declare_queue("q", arguments)
    assert node.list_declared_names() == []


def test_harmless_arguments_are_stored(node, client):
    arguments = {"x-queue-type": b"quorum", "x-queue-mode": "lazy", "x-single-active-consumer": False}
    client.declare_queue("q", arguments | {"price": Decimal("1.5"), "size": 1 << 70}, durable=True)
    node.restart()
    assert node.list_objects().queues[0].arguments == arguments | {
        "x-queue-type": "quorum",
        "price": "1.5",
        "size": str(1 << 70),
    }


def test_message_ttl_limits_only_the_copy_in_its_queue(node, client):
    client.declare_queue("limited", {"x-message-ttl": 10_000}, durable=True)
    client.declare_queue("unlimited", durable=True)
    for name in "limited", "unlimited":
        client.bind("amq.fanout", name)
    (message_id,) = client.publish_to("amq.fanout", "", b"x")
    node.restart()
    node.run_until_idle(9)
    assert client.count_ready("limited") == 1
    node.run_until_idle(2)
    assert node.trace_copies(message_id)["limited@HQ"] == ("cancelled", "expired")
    assert client.drain_bodies("unlimited") == [b"x"]
    node.verify_store()


def test_shorter_of_the_two_ttls_applies_also_to_a_retry(node, client):
    client.declare_queue("q", {"x-message-ttl": 10_000})
    put_mixed_batch(client, "q", [(b"retried", None, 60_000), (b"short", None, 2000), (b"none", None, None)])
    client.put("q", b"long", expiry=60)
    client.retry(client.get("q"))
    node.run_until_idle(3)
    assert client.count_ready("q") == 3
    node.run_until_idle(8)
    assert node.get_queue_info("q").depth == 0
    node.verify_store()


def test_zero_ttl_delivers_only_to_a_waiting_consumer(node, client):
    client.declare_queue("q", {"x-message-ttl": 0})
    client.put("q", b"expired")
    assert client.get("q") == []
    replies = client.submit_request(Get("q", wait=10))
    client.put("q", b"delivered")
    assert len(replies[0]) == 1


def test_max_length_drops_the_oldest_ready_messages(node, client):
    client.declare_queue("q", {"x-max-length": 2})
    client.put("q", b"leased")
    (leased_message,) = client.get("q")
    message_ids = client.put_many("q", [b"1", b"2", b"3"])
    client.put("q", b"4")
    assert client.drain_bodies("q") == [b"3", b"4"]
    assert node.trace_copies(message_ids[0]) == {
        "q@HQ": ("cancelled", "dropped as the oldest message of a full queue (x-max-length is 2)")
    }
    client.ack(leased_message)
    assert node.broker.queues.counters.overflowed == 2


def test_max_length_drops_nothing_that_a_waiting_consumer_takes(node, client):
    client.declare_queue("q", {"x-max-length": 1})
    client.submit_request(Get("q", max_count=3, wait=10))
    client.put_many("q", [b"1", b"2", b"3", b"4"])
    assert (node.get_queue_info("q").processing, client.drain_bodies("q")) == (3, [b"4"])


@pytest.mark.parametrize("max_rescanned_leases", [0, 200])
def test_limits_hold_through_random_puts_settlements_and_restarts(node, client, monkeypatch, max_rescanned_leases):
    monkeypatch.setattr(queue_limits, "_MAX_RESCANNED_LEASES", max_rescanned_leases)
    client.declare_queue("q", {"x-max-length": 6, "x-max-length-bytes": 30}, durable=True)
    random, leased_messages = Random(1), []
    for step in range(60):
        if step % 20 == 19:
            node.restart()
            leased_messages = []
        elif step % 3 == 0:
            client.put_many("q", [bytes(random.randrange(10)) for _ in range(random.randrange(1, 6))])
        elif leased_messages and random.random() < 0.6:
            random.choice([client.ack, client.retry])(leased_messages.pop(random.randrange(len(leased_messages))))
        else:
            leased_messages += client.get("q", max_count=3)
        sizes = node.list_ready_sizes("q")
        assert len(sizes) <= 6 and sum(sizes) <= 30
    client.ack(leased_messages)
    client.drain_messages("q")
    client.put_many("q", [b"a" * 10, b"b" * 10, b"c" * 10, b"d" * 10])
    assert client.drain_bodies("q") == [b"b" * 10, b"c" * 10, b"d" * 10]


def test_reject_publish_counts_ready_messages_and_their_bytes(client):
    client.declare_queue("q", {"x-max-length": 2, "x-max-length-bytes": 10, "x-overflow": "reject-publish"})
    client.put("q", b"123456")
    with pytest.raises(QueueFull, match="4 more bytes, and the put has 5"):
        client.put("q", b"12345")
    client.put("q", b"1")
    with pytest.raises(QueueFull, match="x-max-length is 2"):
        client.put("q", b"1")
    client.get("q")
    client.put("q", b"123456789")
    assert client.drain_bodies("q") == [b"1", b"123456789"]


def test_max_priority_caps_priorities_and_keeps_their_order(client):
    client.declare_queue("q", {"x-max-priority": 3})
    client.put("q", b"none")
    client.put("q", b"first", priority=8)
    put_mixed_batch(client, "q", [(b"a", 9, None), (b"low", 1, None), (b"b", 3, None), (b"c", 9, None)])
    messages = client.drain_messages("q")
    assert [message.body for message in messages] == [b"first", b"a", b"b", b"c", b"low", b"none"]
    assert [message.priority for message in messages] == [3, 3, 3, 3, 1, 0]


def test_rejected_message_is_published_to_the_dead_letter_exchange(node, client):
    client.declare_exchange("dlx", "topic")
    client.declare_queue("dead")
    client.bind("dlx", "dead", "orders.*")
    client.declare_queue("q", {"x-dead-letter-exchange": "dlx"})
    options = {"headers": {"shop": 7}, "properties": {"routing_key": "orders.new"}, "key": "k", "dedupe_key": "d"}
    message_id = client.put("q", b"x", priority=7, **options)
    client.fail(client.get("q"), "invalid order")
    (copy,) = client.get("dead")
    assert (copy.body, copy.priority, copy.key, copy.dedupe_key, copy.headers["shop"]) == (b"x", 7, "k", None, 7)
    (death,) = copy.headers["x-death"]
    assert (death["queue"], death["reason"], death["count"]) == ("q", "rejected", 1)
    assert node.trace_copies(message_id) == {
        "q@HQ": ("cancelled", "published to the dead-letter exchange 'dlx'; before that: invalid order")
    }
    assert [trace.id for trace in client.trace(message_id)] == [message_id, copy.id]
    assert (node.get_queue_info("q").failed, node.list_problems()) == (0, [])
    node.verify_store()


def test_expiry_and_overflow_are_dead_lettered_in_order(node, client):
    declare_with_dead_letters(client, {"x-max-length": 120, "x-message-ttl": 1000})
    bodies = [b"%d" % index for index in range(150)]
    message_ids = client.put_many("q", bodies)
    node.run_until_idle(2)
    node.run_until_idle(1000)
    copies = client.drain_messages("dead")
    assert [copy.body for copy in copies] == bodies
    assert [copy.headers["x-death"][0]["reason"] for copy in copies] == ["maxlen"] * 30 + ["expired"] * 120
    assert client.trace(message_ids[77])[0].published == [copies[77].id]


def test_large_message_is_dead_lettered(client):
    declare_with_dead_letters(client)
    body = Random(0).randbytes(MAX_BATCHED + 1)
    client.put("q", body)
    client.fail(client.get("q"), "invalid")
    assert client.drain_bodies("dead") == [body]


def test_retry_loop_through_a_delay_queue_counts_its_deaths(node, client):
    client.declare_queue("work", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "wait"})
    client.declare_queue(
        "wait", {"x-message-ttl": 5000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work"}
    )
    client.put("work", b"x")
    for _ in range(3):
        client.fail(client.get("work"), "later")
        assert client.get("work") == []
        node.run_until_idle(6)
    (message,) = client.get("work")
    assert [(death["queue"], death["count"]) for death in message.headers["x-death"]] == [("wait", 3), ("work", 3)]


def test_cycle_without_a_rejection_ends(node, client):
    client.declare_queue("q", {"x-max-length": 0, "x-dead-letter-exchange": "amq.fanout"})
    client.bind("amq.fanout", "q")
    message_id = client.put("q", b"x")
    assert "would repeat a cycle" in node.trace_copies(message_id)["q@HQ"][1]
    assert (node.get_queue_info("q").depth, node.get_queue_info("q").failed) == (0, 0)


def test_dead_letter_with_no_route_is_kept_and_reported_until_it_has_one(node, client):
    declare_with_dead_letters(client, {"x-message-ttl": 1000}, durable=True)
    client.call(DeleteQueue("dead"))
    message_id = client.put("q", b"x")
    node.run_until_idle(2)
    node.restart()
    assert node.trace_copies(message_id) == {"q@HQ": ("error", "expired")}
    assert any("routes the key 'dead' to no queue" in problem for problem in node.list_problems())
    node.run_until_idle(10 * RETRY_DELAY)
    client.declare_queue("dead")
    node.run_until_idle(RETRY_DELAY)
    assert (client.drain_bodies("dead"), node.list_problems()) == ([b"x"], [])


def test_dead_letter_waits_for_a_full_destination(node, client):
    client.declare_queue("dead", {"x-max-length": 1, "x-overflow": "reject-publish"})
    client.declare_queue("q", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
    client.put_many("q", [b"1", b"2", b"3"])
    client.fail(client.get("q", max_count=3), "invalid")
    bodies = []
    for _ in range(3):
        bodies += client.drain_bodies("dead")
        node.run_until_idle(RETRY_DELAY)
    assert bodies == [b"1", b"2", b"3"]


def test_dead_letter_uses_the_current_rights_of_the_queues_token(node, client):
    client.declare_queue("q", {"x-dead-letter-exchange": ""})
    client.put("q", b"x", properties={"routing_key": "PRIVATE"})
    client.fail(client.get("q"), "invalid")
    assert any("without --put PRIVATE@HQ" in problem for problem in node.list_problems())
    node.revoke_token("app")
    node.run_until_idle(RETRY_DELAY)
    assert any("has been revoked" in problem for problem in node.list_problems())
    node.connect("successor", put=("PRIVATE@HQ",)).declare_queue("q", {"x-dead-letter-exchange": ""})
    node.run_until_idle(RETRY_DELAY)
    assert node.operator.drain_bodies("PRIVATE") == [b"x"]


def test_dead_letter_exchange_may_be_a_class(node):
    till = node.connect("till", "till")
    till.declare_queue("q", {"x-dead-letter-exchange": "note"})
    till.put("q", b"x")
    till.fail(till.get("q"), "invalid")
    assert [(message.message_class, message.source) for message in node.operator.get("erp")] == [("note", "till")]


def test_message_that_is_rejected_just_before_its_queue_is_deleted_is_dead_lettered(client):
    declare_with_dead_letters(client)
    client.put_many("q", [b"rejected", b"discarded"])
    client.submit_request(Settle(build_settlements(client.get("q"), Verdict.FAIL)))
    client.call(DeleteQueue("q"))
    assert client.drain_bodies("dead") == [b"rejected"]


def test_dead_lettering_of_many_queues_shares_one_budget_and_delays_no_delivery(node, client, monkeypatch):
    monkeypatch.setattr(consumers, "MAX_POLICY_COST_PER_ITERATION", 1)
    client.declare_queue("dead")
    for name in "abc":
        client.declare_queue(
            name, {"x-max-length": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        )
        client.bind("amq.fanout", name)
    target = node.broker.objects.router.route_message(client.session, "amq.fanout", "")
    client.submit_request(prepare_messages(target, [b"x"], {}, 100).request)
    get_replies = node.operator.submit_request(Get("ORDERS"))
    node.broker.run_iteration()
    assert (node.broker.queues.counters.dead_lettered, get_replies) == (1, [[]])
    assert client.drain_bodies("dead") == [b"x"] * 3
