"""Declared objects through crashes, damage, a full store and a salvage."""

from collections import Counter
from contextlib import closing, suppress
from random import Random

import pytest

from qmgr.api.messaging import Get, Settle, Verdict
from qmgr.api.objects import DeclareQueue, DeleteQueue, Subscribe
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.broker.objects import dead_letter_exchange
from qmgr.client.message import build_settlements
from qmgr.client.prepared import prepare_messages
from qmgr.errors import NoSpace
from qmgr.handlers import salvage
from qmgr.maintenance.salvage import salvage_store
from qmgr.store.database import REPAIR_FILE
from tests.harness.damage import list_rows, overwrite_random_bytes
from tests.objects.node import CONFIG_TEXT, ObjectNode

DEAD_LETTER_ARGUMENTS = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def declare_topology(client):
    client.declare_exchange("e", "topic", durable=True)
    client.declare_queue("a@b", {"x-max-length": 10}, durable=True)
    client.bind("e", "a@b", "key.#")


def test_damaged_definitions_are_restored_from_their_mirror(node, client):
    declare_topology(client)
    expected_objects, data_directory = node.list_objects(), node.network.nodes["HQ"].data
    node.broker.write_checkpoint()
    node.close()
    rows = [row for row in list_rows(data_directory, "notes") if row.key.startswith(b"objects\0")]
    assert len(rows) == 3
    for row in rows:
        overwrite_random_bytes(data_directory, row, Random(0))
    (data_directory / REPAIR_FILE).touch()
    node.start()
    assert node.list_objects() == expected_objects
    client.publish_to("e", "key.1", b"x")
    assert client.drain_bodies("a@b") == [b"x"]


def test_repair_reports_no_loss_for_a_deleted_queue_whose_subqueue_was_reused(node, client):
    for name in "deleted", "successor":
        client.declare_queue(name, durable=True)
    client.put("deleted", b"discarded")
    client.call(DeleteQueue("deleted"))
    lost_id = client.put("successor", b"lost")
    client.put("successor", b"intact")
    data_directory = node.network.nodes["HQ"].data
    node.broker.write_checkpoint()
    node.close()
    overwrite_random_bytes(data_directory, list_rows(data_directory, "entries")[0], Random(0))
    (data_directory / REPAIR_FILE).touch()
    node.start()
    (incident,) = node.broker.store.incidents.by_number.values()
    assert [message_id for loss in incident.messages for message_id in loss.get_ids()] == [lost_id]
    assert client.drain_bodies("successor") == [b"intact"]


def register_salvage_handlers(node):
    node.broker.register_handlers(
        {
            BeginSalvage: salvage.begin_salvage,
            SalvageEntries: salvage.store_entries,
            FinishSalvage: salvage.finish_salvage,
        }
    )


def test_salvage_declares_the_durable_queues_of_its_messages(node, client, directory):
    with closing(ObjectNode(directory / "old")) as old_node:
        old_client = old_node.connect()
        declare_topology(old_client)
        subscription_queue = old_client.call(Subscribe("news", "s", durable=True)).name
        old_client.declare_queue("transient")
        old_client.declare_queue("empty", durable=True)
        message_ids = [old_node.operator.put(name, b"x") for name in ("a@b", subscription_queue, "transient")]
        expected_queues = [queue for queue in old_node.list_objects().queues if queue.message_count and queue.durable]
    register_salvage_handlers(node)
    result = salvage_store(node.operator, old_node.network.nodes["HQ"].data)
    assert (result.salvaged, result.findings) == (2, [])
    assert node.list_objects().queues == expected_queues
    assert client.call(Subscribe("news", "s", durable=True)).message_count == 1
    assert [message.id for message in client.get("a@b")] == message_ids[:1]
    node.verify_store()


def test_salvage_of_an_earlier_copy_does_not_revive_a_deleted_queue(node, client, directory):
    declare_topology(client)
    client.put("a@b", b"x")
    node.broker.write_checkpoint()
    earlier_copy = node.copy_store(directory / "copy")
    client.call(DeleteQueue("a@b"))
    register_salvage_handlers(node)
    result = salvage_store(node.operator, earlier_copy)
    assert (result.salvaged, result.duplicates, node.list_declared_names()) == (0, 1, [])


def test_consumer_can_declare_drain_and_delete_on_a_full_store(directory):
    text = CONFIG_TEXT.replace("[nodes.HQ]", '[nodes.HQ]\nmax_bytes = "4MiB"')
    with closing(ObjectNode(directory, text)) as node:
        client = node.connect()
        client.declare_queue("dead", durable=True)
        client.declare_queue("q", DEAD_LETTER_ARGUMENTS, durable=True)
        body, count = bytes(200_000), 0
        with suppress(NoSpace):
            for queue in ["q"] * 2 + ["dead"] * 100:
                client.put(queue, body)
                count += 1
        client.fail(client.get("q", max_count=2), "invalid")
        assert any("cannot be published to its dead-letter exchange" in text for text in node.list_problems())
        client.call(DeleteQueue(client.declare_queue(exclusive=True)))
        bodies = client.drain_bodies("dead")
        node.run_until_idle(2)
        assert bodies + client.drain_bodies("dead") == [body] * count


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_crash_in_any_iteration_loses_and_repeats_no_message(node, client, monkeypatch, seed):
    """Each message reaches a subscription, and is then acked or dead-lettered by a rejection, an expiry or a limit."""
    monkeypatch.setattr(dead_letter_exchange, "_MAX_MESSAGES_PER_STEP", 2)
    client.declare_queue("dead", durable=True)
    client.declare_queue("q", DEAD_LETTER_ARGUMENTS | {"x-max-length": 5, "x-message-ttl": 3000}, durable=True)
    client.bind("sale", "q")
    random, published_bodies, settled_bodies = Random(seed), [], []
    for step in range(150):
        action = random.choice(["publish", "publish", "settle", "churn", "wait"])
        if action == "publish":
            bodies = [b"%d-%d" % (step, index) for index in range(random.randrange(1, 9))]
            target = None, "sale", "till", ("erp",), random.choice([None, 7]), random.choice([None, 1])
            client.submit_request(prepare_messages(target, bodies, {}, 100).request)
            published_bodies += bodies
        elif action == "settle":
            messages = client.get("q", max_count=3)
            verdict = random.choice([Verdict.ACK, Verdict.FAIL, Verdict.RETRY])
            client.submit_request(Settle(build_settlements(messages, verdict)))
            settled_bodies += [message.body for message in messages if verdict is Verdict.ACK]
        elif action == "churn":
            name = client.call(DeclareQueue(exclusive=True)).name
            client.put(name, b"temporary")
            client.submit_request(Get(name))
            client.submit_request(DeleteQueue(name))
        else:
            # A message that expired in the inbox would not reach the queue.
            node.run_until_idle()
            node.now += 2
        node.broker.commit()
        for _ in range(random.randrange(3)):
            node.broker.run_iteration()
        if random.random() < 0.2:
            node.restart()
    node.run_until_idle(10)
    node.run_until_idle(10)
    assert Counter(settled_bodies + client.drain_bodies("dead")) == Counter(published_bodies)
    assert node.list_declared_names() == ["dead", "q"]
    node.verify_store()
