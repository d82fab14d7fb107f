"""The lifecycle of declared queues."""

import pytest

from qmgr.api import objects
from qmgr.api.messaging import Get, Transaction, Verdict
from qmgr.api.objects import DeclareQueue, DeleteQueue, PurgeQueue, RemoveQueue
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.broker.objects.queue_limits import MAX_ENTRIES_PER_STEP
from qmgr.client.message import build_settlements
from qmgr.errors import BadRequest, Forbidden, NotFound, PreconditionFailed, QuotaExceeded, ResourceLocked
from tests.objects.node import CONFIG_TEXT


def put_single_messages(client, queue, count):
    return [client.put(queue, b"x") for _ in range(count)]


def test_any_name_works_for_puts_gets_listings_and_traces(node, client):
    names = ["celery@host.celery.pidbox", "a b/c%d[*]", "очередь", "и\u0306", "й", "@" * 255]
    for name in names:
        client.declare_queue(name, durable=True)
    message_ids = [client.publish_to("", name, name.encode())[0] for name in names]
    node.restart()
    for name, message_id in zip(names, message_ids, strict=True):
        info = node.get_queue_info(name)
        assert (info.depth, info.orphaned) == (1, False)
        assert [message.id for message in node.operator.call(ListMessages(name)).messages] == [message_id]
        assert node.operator.drain_bodies(name) == [name.encode()]
        assert node.trace_copies(message_id) == {f"{name}@HQ": ("processed", None)}
    assert node.list_problems() == []
    node.verify_store()


def test_invalid_and_reserved_names_are_refused(node, client):
    for name in "я" * 128, "a\nb", "\ud800":
        with pytest.raises(BadRequest):
            client.declare_queue(name)
    for name in "amq.mine", "QMGR.RECEIPTS", "SHOP":
        with pytest.raises(Forbidden):
            client.declare_queue(name)
    with pytest.raises(NotFound, match="There is no queue MISTYPED on SHOP"):
        client.declare_queue("MISTYPED@SHOP")
    assert node.list_declared_names() == []


def test_redeclaration_must_have_the_same_settings(client):
    client.declare_queue("q", {"x-max-length": 5}, durable=True)
    client.declare_queue("q", {"x-max-length": 5, "x-queue-type": "quorum"}, durable=True)
    with pytest.raises(PreconditionFailed, match="durable=True, and was declared with durable=False"):
        client.declare_queue("q", {"x-max-length": 5})
    with pytest.raises(PreconditionFailed, match="x-max-length=5, and was declared with x-max-length=None"):
        client.declare_queue("q", durable=True)
    with pytest.raises(ResourceLocked):
        client.declare_queue("q", {"x-max-length": 5}, durable=True, exclusive=True)


def test_passive_declaration_counts_ready_messages_and_consumers(client):
    with pytest.raises(NotFound):
        client.declare_queue("q", passive=True)
    client.declare_queue("q")
    client.put_many("q", [b"1", b"2", b"3"])
    client.put("q", b"scheduled", delay=60)
    client.get("q")
    client.add_consumer("q")
    reply = client.call(DeclareQueue("q", passive=True, durable=True, arguments={"x-unknown": 1}))
    assert (reply.message_count, reply.consumer_count) == (2, 1)


def test_declaring_a_queue_of_the_network_file_changes_nothing(node):
    client = node.connect(declare=(), put=("ORDERS@HQ", "PRICES@SHOP"))
    for name in "ORDERS", "TO_SHOP", "PRICES@SHOP", "erp":
        assert client.declare_queue(name, {"x-max-length": 0}, exclusive=True, auto_delete=True) == name
    client.put("ORDERS", b"kept")
    with pytest.raises(Forbidden, match="belongs to the network file"):
        client.call(DeleteQueue("ORDERS"))
    client.disconnect()
    assert node.list_declared_names() == []
    assert node.operator.drain_bodies("ORDERS") == [b"kept"]


def test_restart_keeps_durable_queues_and_explains_the_messages_of_the_others(node, client):
    client.declare_queue("durable", durable=True)
    client.declare_queue("transient")
    client.declare_queue("exclusive", durable=True, exclusive=True)
    message_ids = {name: client.put(name, b"x") for name in node.list_declared_names()}
    node.restart()
    assert node.list_declared_names() == ["durable"]
    assert node.operator.drain_bodies("durable") == [b"x"]
    assert node.trace_copies(message_ids["transient"]) == {
        "transient@HQ": ("cancelled", "discarded with its queue: it was not durable, and the node restarted")
    }
    assert node.get_queue_info("exclusive") is None
    node.verify_store()


def test_exclusive_queue_is_locked_and_ends_with_its_session(node, client):
    name, other_client = client.declare_queue(exclusive=True), node.connect()
    assert name.startswith("amq.gen-")
    for request in Get(name), DeclareQueue(name, passive=True), DeleteQueue(name), PurgeQueue(name):
        with pytest.raises(ResourceLocked):
            other_client.call(request)
    with pytest.raises(ResourceLocked):
        other_client.add_consumer(name)
    other_client.publish_to("", name, b"reply")
    assert [message.body for message in client.get(name)] == [b"reply"]
    client.disconnect()
    assert other_client.publish_to("", name, b"late") is None
    assert name not in node.broker.queues.local_queues


def test_auto_delete_queue_ends_with_its_last_consumer(node, client):
    client.declare_queue("q", auto_delete=True)
    first_consumer, second_consumer = client.add_consumer("q"), client.add_consumer("q")
    first_consumer.remove()
    first_consumer.remove()
    assert node.list_declared_names() == ["q"]
    second_consumer.remove()
    assert node.list_declared_names() == []


def test_exclusive_consumer_must_be_alone(client):
    client.declare_queue("q")
    consumer = client.add_consumer("q", is_exclusive=True)
    with pytest.raises(Forbidden):
        client.add_consumer("q")
    consumer.remove()
    client.add_consumer("q")
    with pytest.raises(Forbidden):
        client.add_consumer("q", is_exclusive=True)


def test_unused_queue_expires(node, client):
    client.declare_queue("q", {"x-expires": 10_000})
    node.run_until_idle(9)
    client.get("q")
    node.run_until_idle(9)
    consumer = client.add_consumer("q")
    node.run_until_idle(100)
    consumer.remove()
    node.run_until_idle(9)
    client.put("q", b"a put is not a use")
    assert node.list_declared_names() == ["q"]
    node.run_until_idle(2)
    assert node.list_declared_names() == []


def test_deletion_checks_its_conditions(client):
    client.declare_queue("q")
    client.put_many("q", [b"1", b"2"])
    client.add_consumer("q")
    for request in DeleteQueue("q", if_empty=True), DeleteQueue("q", if_unused=True):
        with pytest.raises(PreconditionFailed):
            client.call(request)
    assert client.call(DeleteQueue("q")) == 2
    assert client.call(DeleteQueue("q")) == 0
    with pytest.raises(NotFound):
        client.call(RemoveQueue("q"))


def test_deletion_cancels_consumers_and_ignores_their_settlements(node, client):
    client.declare_queue("q")
    client.put_many("q", [b"leased", b"failed", b"retried"])
    client.put("q", b"scheduled", delay=60)
    leased_message, failed_message, retried_message = client.get("q", max_count=3)
    client.fail(failed_message, "invalid")
    client.retry(retried_message, delay=60)
    notifications = []
    client.add_consumer("q", lambda: notifications.append("deleted"))
    get_replies = client.submit_request(Get("q", wait=100))
    client.call(DeleteQueue("q"))
    assert (notifications, get_replies) == (["deleted"], [[]])
    client.ack(leased_message)
    client.declare_queue("q")
    client.call(Transaction(build_settlements(leased_message, Verdict.ACK), []))
    node.run_until_idle(100)
    assert client.drain_bodies("q") == []
    assert node.trace_copies(leased_message.id) == {
        "q@HQ": ("cancelled", "discarded with its queue: a test deleted it")
    }
    node.verify_store()


def test_large_queue_is_deleted_in_steps_before_its_name_is_reused(node, client):
    client.declare_queue("q", durable=True)
    put_single_messages(client, "q", MAX_ENTRIES_PER_STEP + 1)
    client.submit_request(DeleteQueue("q"))
    declare_replies = client.submit_request(DeclareQueue("q"))
    node.broker.run_iteration()
    assert declare_replies == []
    assert isinstance(node.operator.submit_request(Get("q"))[0], NotFound)
    node.run_until_idle()
    assert declare_replies[0].message_count == 0


def test_interrupted_deletion_resumes_after_a_restart(node, client):
    client.declare_queue("q", durable=True)
    message_ids = put_single_messages(client, "q", MAX_ENTRIES_PER_STEP + 1)
    client.submit_request(DeleteQueue("q"))
    node.broker.run_iteration()
    node.restart()
    assert "q" not in node.broker.queues.local_queues
    assert "resumed after a restart" in node.trace_copies(message_ids[-1])["q@HQ"][1]
    node.verify_store()


def test_temporary_queues_reuse_subqueues_and_keep_their_traces(node, client):
    messages_by_queue = {}
    for index in range(6):
        name = client.declare_queue(exclusive=True)
        client.put(name, b"x", priority=index)
        (messages_by_queue[name],) = client.drain_messages(name)
        client.call(DeleteQueue(name))
        if index == 2:
            node.restart()
    assert len(node.broker.store.subqueues.by_number) == 1
    node.operator.put("ORDERS", b"unrelated")
    for name, message in messages_by_queue.items():
        assert message.attempt == 1
        assert node.trace_copies(message.id) == {f"{name}@HQ": ("processed", None)}
    node.verify_store()


def test_purge_leaves_leased_and_failed_messages(node, client):
    client.declare_queue("q")
    client.put_many("q", [b"leased", b"failed"])
    leased_message, failed_message = client.get("q", max_count=2)
    client.fail(failed_message, "invalid")
    message_ids = put_single_messages(client, "q", MAX_ENTRIES_PER_STEP + 1)
    client.put("q", b"scheduled", delay=60)
    assert client.call(PurgeQueue("q")) == len(message_ids) + 1
    assert node.trace_copies(message_ids[-1]) == {"q@HQ": ("cancelled", "purged by a test")}
    client.retry(leased_message)
    assert client.drain_bodies("q") == [b"leased"]
    assert node.get_queue_info("q").failed == 1


def test_operator_moves_messages_into_and_out_of_a_declared_queue(node, client):
    client.declare_queue("a@b")
    node.operator.put("ORDERS", b"x")
    assert node.operator.call(ChangeMessages("move", "ORDERS", to="a@b")).count == 1
    assert node.operator.call(ChangeMessages("move", "a@b", to="PRIVATE")).count == 1
    assert node.operator.drain_bodies("PRIVATE") == [b"x"]


def test_network_file_takes_over_a_declared_queue_with_its_messages(node, client):
    client.declare_queue("q", {"x-max-length": 1}, durable=True)
    client.put("q", b"1")
    node.reconfigure(CONFIG_TEXT + "q = {}\n")
    node.operator.put("q", b"2")
    assert node.list_declared_names() == []
    with pytest.raises(Forbidden, match="without --put q@HQ"):
        client.publish_to("", "q", b"3")
    node.reconfigure(CONFIG_TEXT)
    with pytest.raises(Forbidden, match="still holds messages"):
        client.declare_queue("q")
    assert [message.body for message in node.operator.get("q", max_count=5)] == [b"1", b"2"]


def test_each_token_has_its_own_limits(node, client, monkeypatch):
    monkeypatch.setattr(objects, "MAX_QUEUES_PER_TOKEN", 2)
    monkeypatch.setattr(objects, "MAX_EXCHANGES_PER_TOKEN", 1)
    monkeypatch.setattr(objects, "MAX_BINDINGS_PER_TOKEN", 1)
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES_PER_TOKEN", 1000)
    for _ in range(2):
        client.declare_queue("a", durable=True)
        client.declare_queue("b", durable=True)
        client.declare_exchange("e", durable=True)
        client.bind("e", "a")
    node.restart()
    with pytest.raises(QuotaExceeded, match="2 declared queues"):
        client.declare_queue("c")
    with pytest.raises(QuotaExceeded, match="1 declared exchanges"):
        client.declare_exchange("f")
    with pytest.raises(QuotaExceeded, match="1 declared bindings"):
        client.bind("e", "b")
    node.connect("other").declare_queue("c")
    client.call(DeleteQueue("a"))
    client.bind("e", "b")
    with pytest.raises(QuotaExceeded, match="1,000 bytes"):
        client.declare_queue("a", {"note": "x" * 1000})
    client.declare_queue("a")
