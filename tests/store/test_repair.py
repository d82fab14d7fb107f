"""Tests the repair of a store after damage to each kind of row, and at random offsets of the journal."""

import shutil
from collections import defaultdict
from random import Random

import pytest

from qmgr.api.operating import ChangeMessages, GetStatus
from qmgr.maintenance.verify import verify_database
from qmgr.store.errors import ReopenRequired
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.trees import TREES
from tests.harness.damage import flip_random_bit, list_rows, overwrite_random_bytes
from tests.harness.in_process import InProcessNode

NETWORK = """
insecure = true
[nodes.HQ]
address = "127.0.0.1:1"
max_bytes = "8MiB"
queues = { ORDERS = {}, RETRIED = {} }
[nodes.SHOP1]
queues = { till = {} }
[systems.erp]
node = "HQ"
"""


def fill_store(node):
    """Write rows of every kind. Return the body of each message that must still be delivered, by id."""
    client, bodies = node.create_client(), {}
    for number in range(40):
        client.put("ORDERS", b"processed", dedupe_key=f"processed {number}")
    client.ack(client.get("ORDERS", 40))
    node.run_until_idle(30)
    node.run_until_idle(30)
    for number in range(3):
        bodies[client.put("RETRIED", b"retried %d" % number)] = b"retried %d" % number
    batch = [b"retried in a batch %d" % number for number in range(4)]
    bodies |= zip(client.put_many("RETRIED", batch), batch, strict=True)
    for message in client.get("RETRIED", 5):
        client.retry(message, delay=1)
    for number in range(3):
        bodies[client.put("ORDERS", b"delayed %d" % number, delay=20 + number)] = b"delayed %d" % number
    client.put("till@SHOP1", b"waits for its peer", expiry=100)
    client.call(ChangeMessages("delete", ids=[client.put("ORDERS", b"deleted")]))
    client.map_id("erp", "Order", "A-17", "4711")
    return bodies | put_orders(client, 40)


def put_orders(client, count):
    bodies = {}
    for number in range(count):
        batch = [b"order %d-%d" % (number, index) for index in range(1 + number % 3)]
        bodies |= zip(client.put_many("ORDERS", batch, expiry=86400, key=f"key {number}"), batch, strict=True)
    return bodies


def drain_after_repair(directory):
    """Start the node until its repair succeeds, and drain its queues. Return the bodies by id, and the incidents."""
    delivered_bodies = {}
    for _ in range(3):
        node = None
        try:
            node = InProcessNode(directory, NETWORK)
            for _ in range(10):
                node.run_until_idle(10)
            client = node.create_client()
            for queue in ("ORDERS", "RETRIED"):
                while messages := client.get(queue, 1000):
                    client.ack(messages)
                    assert not delivered_bodies.keys() & {message.id for message in messages}
                    delivered_bodies |= {message.id: message.body for message in messages}
            status = client.call(GetStatus())
            incidents = list(node.broker.store.incidents.by_number.values())
            assert status.depth == 0
            assert len(status.problems) >= len(incidents)
            node.broker.write_checkpoint()
            findings = verify_database(node.broker.store.db).findings
            assert [finding for finding in findings if finding.kind != "content"] == []
            return delivered_bodies, incidents
        except ReopenRequired:
            continue
        finally:
            if node:
                node.close()
    raise AssertionError("The store still raised ReopenRequired after 3 attempts to open it.")


def copy_store(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target) / "var" / "HQ"


def get_row_kind(row):
    prefix = row.key.partition(b"\0")[0] if row.tree == "notes" else row.key[:1]
    return row.tree, prefix if row.tree in ("state", "notes", "id_hashes", "key_hashes") else b""


@pytest.fixture(scope="module")
def checkpointed_store(tmp_path_factory):
    """The directory of a filled store, its expected bodies by id, and its rows by kind."""
    directory = tmp_path_factory.mktemp("checkpointed")
    node = InProcessNode(directory, NETWORK)
    bodies = fill_store(node)
    node.broker.write_checkpoint()
    node.close()
    rows_by_kind = defaultdict(list)
    for row in list_rows(directory / "var" / "HQ"):
        rows_by_kind[get_row_kind(row)].append(row)
    return directory, bodies, rows_by_kind


def test_sample_store_has_rows_in_every_tree_that_holds_data(checkpointed_store):
    assert {tree for tree, _ in checkpointed_store[2]} == set(TREES) - {"dedupe", "quarantine", "scratch"}


@pytest.mark.parametrize("damage", [flip_random_bit, overwrite_random_bytes])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_row_damage_loses_only_reported_messages(checkpointed_store, tmp_path, damage, seed):
    source, bodies, rows_by_kind = checkpointed_store
    random = Random(seed)
    for kind, rows in rows_by_kind.items():
        damage(copy_store(source, tmp_path / "copy"), random.choice(rows), random)
        delivered_bodies, incidents = drain_after_repair(tmp_path / "copy")
        reported_ids = {
            message_id
            for incident in incidents
            for lost_batch in incident.messages
            for message_id in lost_batch.get_ids()
        }
        lost_ids = bodies.keys() - delivered_bodies.keys()
        assert delivered_bodies.items() <= bodies.items(), kind
        assert lost_ids == reported_ids & bodies.keys(), kind
        assert len({message_id[:-4] for message_id in reported_ids}) <= 1, kind
        assert not lost_ids or kind[0] == "blobs" or (kind[0], damage) == ("entries", overwrite_random_bytes)


@pytest.mark.parametrize("damage_size", [0, 4])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_journal_damage_loses_at_most_two_reported_commits(tmp_path, damage_size, seed):
    """A `damage_size` of 0 flips one bit. Longer damage can span two records."""
    random, node = Random(seed), InProcessNode(tmp_path / "source", NETWORK)
    node.broker.write_checkpoint()
    bodies = put_orders(node.create_client(), 10)
    journal_path = node.broker.store.db.directory / JOURNAL_FILE
    # Damage to the last record is reported by the daemon, which has the commit file.
    damageable_size = journal_path.stat().st_size - damage_size
    bodies |= put_orders(node.create_client(), 1)
    node.close()
    for _ in range(15):
        data_directory = copy_store(tmp_path / "source", tmp_path / "copy")
        journal, offset = bytearray(journal_path.read_bytes()), random.randrange(damageable_size)
        journal[offset] ^= 1 << random.randrange(8)
        for index in range(offset + 1, offset + damage_size):
            journal[index] ^= 0xFF
        (data_directory / JOURNAL_FILE).write_bytes(journal)
        delivered_bodies, (incident,) = drain_after_repair(tmp_path / "copy")
        lost_ids = bodies.keys() - delivered_bodies.keys()
        assert delivered_bodies.items() <= bodies.items(), offset
        assert len({message_id[:-4] for message_id in lost_ids}) <= (2 if damage_size else 0), offset
        assert incident.count == len(lost_ids), offset
        assert not lost_ids or 0 < incident.since <= incident.until, offset
