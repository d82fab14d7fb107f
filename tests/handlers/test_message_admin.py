"""An operator lists, retries, cancels, deletes and moves messages on running nodes."""

import signal

import pytest

import qmgr
from qmgr.api.messaging import Verdict
from qmgr.api.operating import ListMessages, ShowMessage
from tests.handlers.bus import change_messages, get_copies, get_statuses, list_queue_messages, wait_for_copy
from tests.harness import wait_until


def test_failed_messages_do_not_block_queue_and_can_be_retried(nodes):
    hq, shop, _ = nodes
    order_id = shop.client.publish("order", b"", source="till1")
    hq.client.fail(hq.client.get("erp", wait=40), "no such product")
    note_id, last_id = shop.client.publish_many("note", [b"", b""], source="till1", recipient="erp")
    hq.client.settle(hq.client.get("erp", wait=40), Verdict.NO_HANDLER)
    assert hq.consume_messages("erp", 1)[0].id == last_id
    assert get_statuses(hq, "erp") == {order_id: "error", note_id: "no_handler"}
    wait_for_copy(shop, order_id, "erp", remote_status="error", reason="no such product")
    wait_for_copy(shop, note_id, "erp", remote_status="no_handler")

    assert change_messages(hq, "retry", "erp", status="error", message_class="note").count == 0
    assert change_messages(hq, "retry", ids=[order_id, note_id], status="no_handler").count == 1
    assert hq.consume_messages("erp", 1)[0].id == note_id
    assert change_messages(hq, "retry", "erp", message_class="order").count == 1
    assert hq.consume_messages("erp", 1)[0].attempt == 2
    wait_for_copy(shop, order_id, "erp", remote_status="processed", reason=None)


def test_cancel_keeps_message_delete_removes_it_and_leased_message_is_skipped(nodes):
    hq, shop, _ = nodes
    leased_id, cancelled_id, deleted_id = shop.client.put_many("A@HQ", [b"1", b"2", b"3"])
    (delivery,) = hq.client.get("A", wait=40)
    change_result = change_messages(hq, "cancel", ids=[leased_id, cancelled_id])
    assert (change_result.count, change_result.too_late) == (1, 1)
    change_messages(hq, "delete", ids=[deleted_id])
    assert get_statuses(hq, "A") == {leased_id: "processing", cancelled_id: "cancelled"}
    assert hq.client.call(ShowMessage(cancelled_id))[0].body == b"2"
    with pytest.raises(qmgr.NotFound, match="qmgr trace"):
        hq.client.call(ShowMessage(deleted_id))
    assert wait_for_copy(shop, deleted_id, "A@HQ", remote_status="cancelled").reason.startswith("deleted by")
    hq.client.ack(delivery)


def test_class_filter_matches_with_or_without_company(nodes):
    hq, shop, _ = nodes
    sent_ids = [shop.client.publish(name, b"", source="acme_till") for name in ("order", "acme/order")]
    hq.wait_for_depth("acme_erp", 2)
    for name, expected in [("order", sent_ids), ("acme/order", sent_ids), ("other/order", []), ("price", [])]:
        assert [message.id for message in list_queue_messages(hq, "acme_erp", message_class=name)] == expected


def test_cancel_stops_unsent_copies_and_counts_sent_copies(nodes):
    hq, _, _ = nodes
    sent_id = hq.client.publish("price", b"", source="erp")
    for till in ("till1", "till2"):
        wait_for_copy(hq, sent_id, till, status="sent")
    change_result = change_messages(hq, "cancel", ids=[sent_id])
    assert (change_result.count + change_result.pending, change_result.too_late) == (1, 2)
    assert get_copies(hq, sent_id)["till3"].reason.startswith("cancelled by")
    assert get_statuses(hq, "SHOP3") == {}


def test_cancel_between_arrival_and_confirmation_is_too_late(nodes):
    hq, shop, _ = nodes
    wait_for_copy(shop, shop.client.put("B@HQ", b"the channel runs"), "B@HQ", status="sent")
    hq.process.send_signal(signal.SIGSTOP)
    arrived_id = shop.client.put("A@HQ", b"")
    # Once the node has replied to this, the loop iteration in which it wrote the transfer has ended.
    shop.get_status()
    shop.process.send_signal(signal.SIGSTOP)
    hq.process.send_signal(signal.SIGCONT)
    assert hq.consume_messages("A", 1)[0].id == arrived_id
    shop.kill()
    hq.kill()

    shop.start()
    unsent_id = shop.client.put("A@HQ", b"")
    change_result = change_messages(shop, "cancel", ids=[arrived_id, unsent_id])
    assert (change_result.count, change_result.pending) == (1, 1)
    assert get_copies(shop, arrived_id)["A@HQ"].status == "awaiting_send"
    hq.start()
    assert "too late" in wait_for_copy(shop, arrived_id, "A@HQ", status="sent", remote_status="processed").reason
    last_id = shop.client.put("A@HQ", b"")
    assert hq.consume_messages("A", 1)[0].id == last_id
    assert get_copies(shop, unsent_id)["A@HQ"].status == "cancelled"


def test_pagination_lists_each_message_once_in_delivery_order(nodes):
    hq, _, _ = nodes
    failed_ids = hq.client.put_many("A", [b""] * 3)
    hq.client.fail(hq.client.get("A", 3), "test failure")
    low_priority_ids, high_priority_ids = (
        hq.client.put_many("A", [b""] * 10),
        hq.client.put_many("A", [b""] * 5, priority=9),
    )
    for limit in (1, 4, 18):
        pages = [hq.client.call(ListMessages("A", limit=limit))]
        while pages[-1].next:
            pages.append(hq.client.call(ListMessages("A", limit=limit, after=pages[-1].next)))
        assert [
            message.id for page in pages for message in page.messages
        ] == high_priority_ids + low_priority_ids + failed_ids
        assert len(pages) == -(-18 // limit)

    page = hq.client.call(ListMessages("A", limit=2))
    hq.consume_messages("A", 7)
    assert [message.id for message in list_queue_messages(hq, "A", after=page.next)] == low_priority_ids[
        2:
    ] + failed_ids
    assert [message.id for message in list_queue_messages(hq, "A", status="error")] == failed_ids
    for invalid_filter in ({"after": "nonsense"}, {"status": "processed"}):
        with pytest.raises(qmgr.BadRequest):
            list_queue_messages(hq, "A", **invalid_filter)


def test_move_preserves_ids_and_order_locally_and_across_nodes(nodes):
    hq, shop, _ = nodes
    sent_ids = shop.client.put_many("A@HQ", [b"1", b"2", b"3"])
    hq.client.fail(hq.client.get("A", wait=40), "test failure")
    with pytest.raises(qmgr.PutInhibited):
        change_messages(hq, "move", "A", to="closed")
    assert change_messages(hq, "move", "A", to="B").count == 3
    assert change_messages(hq, "move", "B", to="till1@SHOP1").count == 3
    moved_messages = [(message.id, message.body) for message in shop.consume_messages("till1", 3)]
    assert moved_messages == [(sent_ids[1], b"2"), (sent_ids[2], b"3"), (sent_ids[0], b"1")]
    assert get_statuses(hq, "A") == get_statuses(hq, "B") == {}
    assert get_copies(hq, sent_ids[0])["A@HQ"].reason.startswith("moved to B@HQ")
    wait_for_copy(hq, sent_ids[0], "till1@SHOP1", remote_status="processed")


def test_dead_letter_has_reason_and_can_be_resent(nodes):
    hq, shop, _ = nodes
    sent_id = shop.client.put("A@HQ", bytes(2 << 20))
    (dead_letter,) = wait_until(lambda: list_queue_messages(shop, "DEAD"))
    assert (dead_letter.id, dead_letter.destination) == (sent_id, "A@HQ")
    assert dead_letter.reason.startswith("too large")
    assert get_copies(shop, sent_id)["A@HQ"].status == "error"

    config_text = hq.network.text
    hq.network.write(config_text.replace('"1MiB"', '"4MiB"'))
    hq.stop()
    hq.start()
    hq.network.write(config_text)
    assert change_messages(shop, "move", "DEAD").count == 1
    assert [(message.id, message.size) for message in hq.consume_messages("A", 1)] == [(sent_id, 2 << 20)]
    wait_for_copy(shop, sent_id, "A@HQ", status="sent", remote_status="processed")
    hq.stop()
    hq.start()
