"""A search covers queues and history, and says which bodies are gone."""

from datetime import timedelta

import pytest
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr import Outgoing
from qmgr.api.message_body import ReadMessageBody
from qmgr.api.operating import ShowMessage
from qmgr.api.search import SearchMessages
from qmgr.api.status import Status
from qmgr.errors import BadRequest, NotFound, UnknownNode, UnknownQueue
from tests.queues.dedupe.network import DAY
from tests.search.requests import call_node, list_pages, search_ids, search_messages


def return_receipts(pair):
    pair.hq.run_until_idle(1)
    transfers = pair.take_transfers(pair.hq, pair.shop)
    pair.shop.broker.inbound_stores.get_peer_store("HQ").accept_transfers(transfers)
    pair.shop.run_until_idle()


def test_history_has_status_of_latest_receipt(pair):
    hq, shop = pair.hq, pair.shop
    orders = [Outgoing(b"order %d" % n, {"headers": {"n": n}, "dedupe_key": f"k{n}"}) for n in range(3)]
    message_ids = shop.api.put_many("ORDERS@HQ", orders)
    pair.send_to_hq()
    message_ids.append(shop.api.put("ORDERS@HQ", b"order 3", headers={"n": 3}))
    first_message, second_message = hq.api.get("ORDERS", 2)
    hq.api.ack(first_message)
    hq.api.fail(second_message, "no stock")
    return_receipts(pair)

    for _ in ("recent", "archived"):
        messages = search_messages(shop, selector="n >= 0")
        assert [(item.id, item.status, item.reason, bool(item.sent_at)) for item in messages] == [
            (message_ids[0], "processed", None, True),
            (message_ids[1], "error", "no stock", True),
            (message_ids[2], "sent", None, True),
            (message_ids[3], "awaiting_send", None, False),
        ]
        for message in messages:
            assert search_ids(shop, status=message.status) == [message.id]
        shop.advance_time(60)
    assert [message.dedupe_key for message in search_messages(shop, contains="order 1")] == ["k1"]
    assert search_ids(hq, contains="order") == [message_ids[2], message_ids[1]]


def test_processed_body_is_readable_until_history_drops_it(pair):
    hq, shop = pair.hq, pair.shop
    message_id = shop.api.put("ORDERS@HQ", b"order 4711")
    pair.send_to_hq()
    assert call_node(hq, SearchMessages()).gone == []
    hq.consume_all("ORDERS")
    return_receipts(pair)

    (copy,) = call_node(shop, ShowMessage(message_id))
    assert (copy.status, copy.body) == (Status.PROCESSED, b"order 4711")
    assert call_node(shop, ReadMessageBody(message_id, 6)).data == b"4711"
    assert call_node(shop, SearchMessages()).gone == []
    with pytest.raises(NotFound, match=r"body is gone.*--on SHOP"):
        call_node(hq, ShowMessage(message_id))
    page = call_node(hq, SearchMessages(contains="4711"))
    assert (page.messages, [(item.queue, item.until) for item in page.gone]) == ([], [("ORDERS", None)])

    shop.advance_time(8 * DAY)
    page = call_node(shop, SearchMessages(contains="4711"))
    assert (page.messages, [(item.queue, item.until) for item in page.gone]) == ([], [("ORDERS@HQ", copy.sent_at)])


def test_conditions_narrow_search(pair):
    shop = pair.shop
    order_id = shop.api.put("ORDERS@HQ", b"")
    shop.run_until_idle(100)
    sale_id = shop.api.publish("sale", b"", source="till")
    local_id = shop.api.put("till", b"")
    boundary = search_messages(shop)[0].stored_at + timedelta(seconds=50)

    assert search_ids(shop, queue="ORDERS") == search_ids(shop, until=boundary) == [order_id]
    assert search_ids(shop, message_class="sale") == [sale_id, sale_id]
    assert search_ids(shop, queue="HQ") == search_ids(shop, destination="HQ") == [order_id, sale_id, sale_id]
    assert search_ids(shop, since=boundary, destination="SHOP") == [local_id]
    for conditions, error_type in [
        ({"queue": "ORDRES"}, UnknownQueue),
        ({"destination": "HO"}, UnknownNode),
        ({"selector": "n ="}, BadRequest),
        ({"since": boundary, "until": boundary}, BadRequest),
        ({"after": "x"}, BadRequest),
    ]:
        with pytest.raises(error_type):
            search_ids(shop, **conditions)


def test_long_search_is_split_into_pages_that_report_progress(pair, monkeypatch):
    monkeypatch.setattr("qmgr.handlers.message_scan.SLICE_SIZE", 4)
    monkeypatch.setattr("qmgr.handlers.message_scan.MAX_PAGE_COST", 100)
    message_ids = [pair.shop.api.put("ORDERS@HQ", b"", headers={"n": number}) for number in range(40)]
    pair.send_to_hq()
    pages = list_pages(pair.shop, SearchMessages(selector="n = 39"))
    assert [message.id for page in pages for message in page.messages] == message_ids[-1:]
    assert len(pages) > 3
    assert sum(page.scanned for page in pages) == pages[0].total == 40


def test_header_name_need_not_be_ascii(pair):
    all_headers = [{"заказ": 1}, {"заказ": 2}, {"": 1}, {"заказ": 1, "строки": [1]}]
    message_ids = [pair.hq.api.put("ORDERS", b"", headers=headers) for headers in all_headers]
    assert search_ids(pair.hq, selector="заказ = 1") == [message_ids[0], message_ids[3]]
    assert search_ids(pair.hq, selector="заказ IS NULL") == [message_ids[2]]


def test_batch_that_arrived_in_chunks_is_searched_without_decoding_its_bodies(pair, monkeypatch):
    messages = [Outgoing(bytes(100), {"headers": {"n": number}}) for number in range(20)]
    message_ids = pair.shop.api.put_many("ORDERS@HQ", messages)
    (transfer,) = pair.take_transfers(pair.shop, pair.hq)
    chunks = {offset: transfer.data[offset : offset + 1000] for offset in range(0, len(transfer.data), 1000)}
    transfers = [
        replace(transfer, offset=offset, data=chunk, checksum=xxh3_64_digest(chunk)) for offset, chunk in chunks.items()
    ]
    assert pair.deliver_transfers(transfers) == [None] * 3
    monkeypatch.setattr("qmgr.handlers.message_scan.match_entry", lambda *_: pytest.fail("The slow path was used."))
    assert search_ids(pair.hq, selector="n = 19") == message_ids[-1:]
