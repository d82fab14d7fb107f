"""The index after rows of its trees have been lost."""

import pytest

from qmgr.api.reasons import POSSIBLE_DUPLICATE_TEXT
from qmgr.store.batch_index import INDEX_TREES
from tests.queues.dedupe.network import DAY


@pytest.mark.parametrize("tree", INDEX_TREES)
def test_repair_restores_consistency_and_no_replay_is_delivered_again(network, tree):
    hq, shop = network.hq, network.shop
    archived_id = hq.api.put("ORDERS", b"archived", dedupe_key="archived")
    shop.api.put("ORDERS@HQ", b"archived")
    transfers = network.send_to_hq()
    hq.consume_all("ORDERS")
    shop.api.put("OTHER@HQ", b"waiting")
    transfers += network.send_to_hq()
    failed_id = hq.api.put("SMALL", b"failed")
    hq.api.fail(hq.api.get("SMALL"), "bad")
    hq.advance_time(DAY)

    assert hq.count_rows(tree)
    hq.store.db.open_table(tree).clear(b"")
    hq.broker.write_checkpoint()
    hq.restart()
    are_ids_lost = tree in ("ids", "archive")
    assert hq.index.repair_trees({tree}) is are_ids_lost
    hq.assert_store_valid()

    network.deliver_transfers(transfers, replayed=True)
    assert hq.consume_all("ORDERS") == []
    assert [message.body for message in hq.consume_all("OTHER")] == [b"waiting"]
    assert hq.list_dead_reasons() == [POSSIBLE_DUPLICATE_TEXT] * are_ids_lost
    assert hq.api.trace(failed_id)[0].copies[0].status == "error"
    if tree != "archive":
        assert hq.api.put("ORDERS", b"archived", dedupe_key="archived") == archived_id
