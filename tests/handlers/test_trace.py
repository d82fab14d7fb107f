"""Traces show the state of each copy across nodes, and the messages that a registration published."""

import pytest

import qmgr
from qmgr.api.messaging import Verdict
from qmgr.api.operating import ChangeMessages, StartChannels, StopChannels
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import TargetOptions
from tests.handlers.bus import get_copies, wait_for_copy
from tests.harness import wait_until


def test_trace_by_dedupe_key_shows_each_copy_of_fan_out(nodes):
    hq, shop, shop2 = nodes
    message_id = hq.client.publish("price", b"", source="erp", dedupe_key="прайс 17")
    shop.consume_messages("till1", 1)
    shop2.client.retry(shop2.client.get("till2", wait=40), delay=3600, reason="no product yet")
    assert wait_for_copy(hq, "прайс 17", "till1", status="sent", remote_status="processed").sent_at
    wait_for_copy(hq, "прайс 17", "till2", status="sent", remote_status="awaiting_processing", reason="no product yet")
    wait_until(lambda: "HQ.TO.SHOP3 is retrying" in get_copies(hq, message_id)["till3"].reason)
    assert get_copies(hq, message_id)["till3"].status == "awaiting_send"
    assert hq.client.trace(message_id.upper())[0].dedupe_key == "прайс 17"


def test_trace_shows_message_at_hop_and_its_receipt(nodes):
    hq, shop, shop2 = nodes
    hq.client.call(StopChannels("HQ.TO.SHOP2", force=True))
    message_id = shop.client.publish("note", b"", source="till1", recipient="till2")
    wait_for_copy(shop, message_id, "till2", status="sent", remote_status=None)
    assert "HQ.TO.SHOP2 is stopped" in wait_for_copy(hq, message_id, "till2", status="awaiting_send").reason

    hq.client.call(StartChannels("HQ.TO.SHOP2"))
    shop2.client.fail(shop2.client.get("till2", wait=40), "нет товара")
    wait_for_copy(shop2, message_id, "till2", status="error", reason="нет товара")
    for node in (hq, shop):
        wait_for_copy(node, message_id, "till2", status="sent", remote_status="error", reason="нет товара")


def test_origin_receives_receipt_for_cancel_at_hop(nodes):
    hq, shop, _ = nodes
    hq.client.call(StopChannels("HQ.TO.SHOP2", force=True))
    message_id = shop.client.publish("note", b"", source="till1", recipient="till2")
    wait_for_copy(shop, message_id, "till2", status="sent")
    hq.client.call(ChangeMessages("cancel", ids=[message_id]))
    hq.client.call(StartChannels("HQ.TO.SHOP2"))
    assert wait_for_copy(shop, message_id, "till2", remote_status="cancelled").reason.startswith("cancelled by")


def test_trace_of_registration_includes_published_messages(nodes):
    hq, shop, _ = nodes
    earlier_id = shop.client.publish("order", b"old", source="till1", dedupe_key="shared-key")
    registration_id = shop.client.register("Order", b"4711", source="till1", dedupe_key="4711")
    assert [copy.status for copy in get_copies(shop, "4711").values()] == ["new"]

    (registration,) = shop.client.get("till1.OUTBOX")
    bodies = [b"new", qmgr.Outgoing(b"old", {"dedupe_key": "shared-key"})]
    put = prepare_messages(TargetOptions(None, "order", "till1", (), None, None), bodies, {}, 100)
    for _ in range(2):
        shop.client.settle(registration, Verdict.ACK, publishing=[put])
    assert [message.id for message in hq.consume_messages("erp", 2)] == [earlier_id, put.get_message_ids()[0]]
    registration_trace, *published_traces = shop.client.trace("4711")
    assert (registration_trace.id, registration_trace.published) == (
        registration_id,
        [put.get_message_ids()[0], earlier_id],
    )
    assert [trace.id for trace in published_traces] == registration_trace.published


def test_trace_truncates_long_list_of_published_messages(nodes):
    hq, _, _ = nodes
    registration_id = hq.client.register("Note", b"", source="erp")
    put = prepare_messages(TargetOptions(None, "note", "erp", (), None, None), [b""] * 500, {}, 100)
    hq.client.settle(hq.client.get("erp.OUTBOX"), Verdict.ACK, publishing=[put])
    output = hq.run_cli("trace", registration_id).stdout
    assert "490 more" in output
    assert put.get_message_ids()[-1] not in output


def test_rejected_publish_leaves_registration_unsettled(nodes):
    _, shop, _ = nodes
    registration_id = shop.client.register("Order", b"1", source="till1")
    (registration,) = shop.client.get("till1.OUTBOX")
    puts = [
        prepare_messages(TargetOptions(None, name, "till1", (), None, None), [b""], {}, 100)
        for name in ("order", "unknown_class")
    ]
    with pytest.raises(qmgr.UnknownClass):
        shop.client.settle(registration, Verdict.ACK, publishing=puts)
    assert [copy.status for copy in get_copies(shop, registration_id).values()] == ["processing"]
    with pytest.raises(qmgr.NotFound):
        shop.client.trace(puts[0].get_message_ids()[0])
    shop.client.ack(registration)
