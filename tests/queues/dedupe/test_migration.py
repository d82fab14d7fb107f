"""The conversion of format 1's id index."""

from qmgr.api.reasons import POSSIBLE_DUPLICATE_TEXT
from qmgr.store import index_migration
from qmgr.store.index_migration import migrate_index
from qmgr.store.subqueues import encode_record


def convert_to_format_1(node):
    """Rewrite the rows of the unarchived batches in format 1."""
    db = node.store.db
    for batch, record in node.index.iter_unarchived_batches():
        if record.target_digest:
            db.open_table("dedupe").put(record.dedupe_keys[0].encode() + b"\xff" + record.target_digest, batch)
        record.dedupe_scope, record.body_hashes, record.stamp, record.priorities = None, b"", None, []
        db.open_table("ids").put(batch, encode_record(record))
    db.open_table("key_hashes").clear(b"")
    node.broker.write_checkpoint()


def test_migration_can_restart_after_any_slice_and_old_keys_match_any_body(network, monkeypatch):
    monkeypatch.setattr(index_migration, "_ROWS_PER_SLICE", 4)
    hq = network.hq
    ids = {key: hq.api.put("ORDERS", b"old", dedupe_key=key) for key in "abcdefghij"}
    convert_to_format_1(hq)
    for slice_count in range(1, 10):
        for _ in zip(range(slice_count), migrate_index(hq.store.db), strict=False):
            hq.broker.write_checkpoint()
        hq.restart()
    assert hq.count_rows("dedupe") == 0
    assert {key: hq.api.put("ORDERS", b"new", dedupe_key=key) for key in ids} == ids
    hq.assert_store_valid()


def test_replay_of_an_id_that_expired_in_format_1_is_dead_lettered(network):
    hq, shop = network.hq, network.shop
    expired_id, known_id, new_id = (bytes([number]) + bytes(15) for number in (1, 2, 3))
    shop.api.put("ORDERS@HQ", b"")
    transfers = network.send_to_hq(id=known_id, stamp=None)
    hq.consume_all("ORDERS")
    convert_to_format_1(hq)
    list(migrate_index(hq.store.db))
    for batch in (expired_id, known_id, new_id):
        network.deliver_transfers(transfers, replayed=True, id=batch, stamp=None)
    assert [message.received.delivery.envelope.id for message in hq.consume_all("ORDERS")] == [new_id]
    assert hq.list_dead_reasons() == [POSSIBLE_DUPLICATE_TEXT]
