"""With corrupt records, a node keeps running, delivers no wrong body, and reports every lost message."""

import shutil
from random import Random

import pytest

from qmgr.api.incidents import ClearIncident, ListIncidents
from qmgr.api.operating import ListMessages
from qmgr.store.checksums import CHECKSUM_SIZE, append_checksum
from qmgr.store.files import DATA_FILE, open_lmdb
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.subqueues import decode_entry, encode_record
from qmgr.store.trees import TREES
from tests.harness import wait_until
from tests.harness.damage import damage_row, list_rows, overwrite_random_bytes
from tests.harness.files import TWO_NODES
from tests.harness.stores import assert_store_valid, flip_bit


def find_entry_row(node, message_id):
    prefix = bytes.fromhex(message_id.replace("-", ""))[:14]
    return next(row for row in list_rows(node.data, "entries") if prefix in row.stored)


def list_incidents(node):
    return node.client.call(ListIncidents())


def assert_no_traceback(*nodes):
    for node in nodes:
        assert "Traceback" not in node.log_path.read_text()


def test_flipped_bit_in_blob_number_is_corrected_and_reported(network):
    (shop,) = network(TWO_NODES).start("SHOP1")
    order_id, price_id = shop.client.put("ORDERS@HQ", b"order"), shop.client.put("PRICES", b"price")
    shop.stop()
    row = find_entry_row(shop, price_id)
    entry = decode_entry(row.stored[:-CHECKSUM_SIZE])
    entry.blob ^= 1
    offset = next(
        index
        for index, (new_byte, stored_byte) in enumerate(zip(encode_record(entry), row.stored, strict=False))
        if new_byte != stored_byte
    )
    damage_row(shop.data, row, len(row.key) + offset, b"\x01")
    assert "does not match its checksum" in shop.run_cli("verify", status=1).stdout
    _, hq = shop.network.start("SHOP1", "HQ")
    assert [(message.id, message.body) for message in shop.consume_messages("PRICES", 1)] == [(price_id, b"price")]
    assert [(message.id, message.body) for message in hq.consume_messages("ORDERS", 1)] == [(order_id, b"order")]
    (incident,) = list_incidents(shop)
    assert (incident.kind, incident.lost_count) == ("damage", 0)
    assert "No waiting message is lost" in shop.run_cli("status").stdout.replace("\n", " ").replace("  ", " ")
    assert_store_valid(shop)


@pytest.mark.parametrize("queue", ["PRICES", "ORDERS@HQ"])
def test_entry_with_valid_checksum_and_foreign_blob_is_never_delivered(network, queue):
    net = network(TWO_NODES)
    (shop,) = net.start("SHOP1")
    other_id, damaged_id = shop.client.put("PRICES", b"other"), shop.client.put(queue, b"right")
    shop.stop()
    other_row, row = find_entry_row(shop, other_id), find_entry_row(shop, damaged_id)
    entry = decode_entry(row.stored[:-CHECKSUM_SIZE])
    entry.blob = decode_entry(other_row.stored[:-CHECKSUM_SIZE]).blob
    with open_lmdb(shop.data) as env, env.begin(write=True) as txn:
        stored_value = append_checksum(TREES.index("entries"), row.key, encode_record(entry))
        txn.put(row.key, stored_value, db=env.open_db(b"entries", txn=txn))
    _, hq = net.start("SHOP1", "HQ")
    assert [(message.id, message.body) for message in shop.client.get("PRICES", 10)] == [(other_id, b"other")]
    shop.wait_for_depth("DEAD", 1)
    assert [message.id for incident in list_incidents(shop) for message in incident.messages] == [damaged_id]
    assert hq.client.get("ORDERS") == []


def test_unrecoverable_entry_loses_only_its_messages_and_is_reported_until_cleared(network):
    (shop,) = network(TWO_NODES).start("SHOP1")
    batches = [shop.client.put_many("PRICES", [b"%d-%d" % (batch, index) for index in range(2)]) for batch in range(3)]
    shop.stop()
    row = find_entry_row(shop, batches[1][0])
    damage_row(shop.data, row, len(row.key), b"\xff" * 8)
    shop.start()
    assert [message.id for message in shop.consume_messages("PRICES", 4)] == batches[0] + batches[2]
    assert shop.get_queue("PRICES").depth == 0
    (incident,) = list_incidents(shop)
    assert (incident.lost_count, [message.id for message in incident.messages]) == (2, batches[1])
    assert shop.read_log_events("incident")[0]["ids"] == batches[1]
    assert all(message_id in shop.get_status().problems[0].text for message_id in batches[1])
    assert shop.client.trace(batches[1][0])[0].copies[0].status == "error"
    assert batches[1][1] in shop.run_cli("incident", "list").stdout
    assert batches[1][1] in shop.run_cli("verify", status=1).stdout
    shop.stop()
    assert len(list_rows(shop.data, "quarantine")) == 1
    assert list_incidents(shop.start()) == [incident]
    shop.run_cli("incident", "clear", incident.number)
    assert shop.get_status().problems == []
    assert "has no incident" in shop.run_cli("incident", "clear", incident.number, status=1).stderr
    shop.stop()
    assert list_rows(shop.data, "quarantine") == []
    assert_store_valid(shop)
    assert_no_traceback(shop)


@pytest.mark.parametrize("target", ["entry", "content"])
def test_damaged_message_is_resent_by_the_peer_that_still_has_it(network, target):
    shop, hq = network(TWO_NODES).start("SHOP1", "HQ")
    bodies = [b"first", b"damaged in the store", b"third"]
    bodies_by_id = {shop.client.put("ORDERS@HQ", body): body for body in bodies}
    hq.wait_for_depth("ORDERS", 3)
    hq.stop()
    if target == "entry":
        overwrite_random_bytes(hq.data, find_entry_row(hq, list(bodies_by_id)[1]), Random(1))
    else:
        flip_bit(hq.data, bodies[1])
    messages = hq.start().consume_messages("ORDERS", 3)
    assert {message.id: message.body for message in messages} == bodies_by_id
    assert [message.body for message in messages if message.replayed] == [bodies[1]]
    (incident,) = list_incidents(hq)
    assert (incident.lost_count, incident.recovered_count, incident.messages) == (0, 1, [])
    assert hq.client.call(ListMessages("DEAD")).messages == hq.client.get("ORDERS") == []
    assert_store_valid(hq, shop)


def test_corrupt_subqueue_state_is_restored_from_its_mirror(network):
    net = network(TWO_NODES)
    (shop,) = net.start("SHOP1")
    sent_ids = [shop.client.put("ORDERS@HQ", b"%d" % number) for number in range(6)]
    shop.stop()
    for row in list_rows(shop.data, "state"):
        # The mirror's key has one more byte, so its row does not match.
        if row.key[:1] in (b"l", b"m"):
            damage_row(shop.data, row, len(row.key), b"\xff" * 8)
    _, hq = net.start("SHOP1", "HQ")
    assert [message.id for message in hq.consume_messages("ORDERS", 6)] == sent_ids
    assert [(incident.kind, incident.lost_count) for incident in list_incidents(shop)] == [("damage", 0)]
    assert_store_valid(shop)
    assert_no_traceback(shop)


def put_ten_batches_and_crash(node):
    """Return the message IDs of each batch. A checkpoint may have removed the first batches from the journal."""
    batches = [node.client.put_many("PRICES", [b"batch %d" % number] * 100) for number in range(10)]
    node.kill()
    return batches


def damage_journal(node, marker, xor_bytes):
    path = node.data / JOURNAL_FILE
    content = bytearray(path.read_bytes())
    for index, byte in enumerate(xor_bytes, content.index(marker)):
        content[index] ^= byte
    path.write_bytes(content)


@pytest.fixture
def crashed_node(network):
    """Return a crashed node whose journal holds ten puts, and the message IDs of each put."""
    shop = network(TWO_NODES)["SHOP1"]

    def crash_before_checkpoint():
        shutil.rmtree(shop.data.parent, ignore_errors=True)
        batches = put_ten_batches_and_crash(shop.start())
        return not list_rows(shop.data, "entries") and batches

    return shop, wait_until(crash_before_checkpoint)


def test_flipped_bit_in_the_journal_loses_nothing(crashed_node):
    shop, batches = crashed_node
    damage_journal(shop, b"batch 2", b"\x01")
    assert "flipped bit" in shop.run_cli("verify", status=1).stdout
    assert [message.id for message in shop.start().consume_messages("PRICES", 1000)] == [
        message_id for batch in batches for message_id in batch
    ]
    assert [(incident.kind, incident.lost_count) for incident in list_incidents(shop)] == [("damage", 0)]


def test_corrupt_journal_record_loses_only_its_commit_and_is_reported_with_time_range(crashed_node):
    shop, batches = crashed_node
    damage_journal(shop, b"batch 2", b"\xff" * 8)
    assert "Confirmed commits that cannot be read: 1, from " in shop.run_cli("verify", status=1).stdout
    expected_ids = [message_id for batch in batches[:2] + batches[3:] for message_id in batch]
    assert [message.id for message in shop.start().consume_messages("PRICES", 900)] == expected_ids
    (incident,) = list_incidents(shop)
    preceding_put_time, following_put_time = (shop.client.trace(batches[number][0])[0].accepted_at for number in (1, 3))
    assert (incident.kind, incident.lost_count) == ("journal_damage", 100)
    assert preceding_put_time <= incident.since <= incident.until <= following_put_time
    shop.run_cli("verify", status=1)
    shop.client.call(ClearIncident(incident.number))
    assert_store_valid(shop)


@pytest.mark.parametrize("is_idle", [False, True])
@pytest.mark.parametrize("names", [(DATA_FILE, JOURNAL_FILE), (JOURNAL_FILE,), (DATA_FILE,), ()])
@pytest.mark.slow
def test_files_deleted_under_a_running_node_are_written_back(network, names, is_idle):
    (shop,) = network(TWO_NODES).start("SHOP1")
    sent_ids = [shop.client.put("PRICES", b"before")]
    for name in names:
        (shop.data / name).unlink()
    if not names:
        shutil.rmtree(shop.data)
    if is_idle:
        wait_until(lambda: shop.read_log_events("reopening the store"))
    else:
        sent_ids += [shop.client.put("PRICES", b"after") for _ in range(20)]
    shop.kill()
    assert [message.id for message in shop.start().consume_messages("PRICES", len(sent_ids))] == sent_ids
    assert shop.client.get("PRICES") == []
    assert_store_valid(shop)
    assert_no_traceback(shop)
