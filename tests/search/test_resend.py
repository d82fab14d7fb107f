"""A resend copies each match once, under a new id, and can be continued after any failure."""

import pytest
from msgspec.structs import replace

from qmgr import Outgoing
from qmgr.api.operating import ListMessages, Trace
from qmgr.api.search import ResendMessages
from qmgr.errors import BadRequest, Forbidden, NotFound
from tests.harness.steps import limit_steps
from tests.search.requests import call_node, list_pages, resend_messages, search_ids


def list_bodies(node, queue):
    return [message.body for message in call_node(node, ListMessages(queue, limit=1000, body_bytes=100)).messages]


def test_copy_from_history_has_new_id_and_no_dedupe_key(pair):
    hq, shop = pair.hq, pair.shop
    fields = {"headers": {"n": 1}, "key": "k", "correlation_id": "c", "properties": {"type": "t"}}
    large_body = bytes(range(256)) * 3000
    original_ids = [
        shop.api.publish("sale", body, source="till", dedupe_key=str(len(body)), priority=7, expiry=60, **fields)
        for body in (b"sale", large_body)
    ]
    pair.send_to_hq()
    hq.consume_all("erp")

    assert resend_messages(shop, "erp@HQ", selector="n = 1", dry_run=True) == 2
    assert len(search_ids(shop)) == 4
    with limit_steps(2):
        assert resend_messages(shop, "erp@HQ", selector="n = 1") == 2
    pair.send_to_hq()

    assert [item.expires_at for item in call_node(hq, ListMessages("erp")).messages] == [None, None]
    copies = hq.consume_all("erp")
    assert [copy.body for copy in copies] == [b"sale", large_body]
    for copy in copies:
        assert copy.id not in original_ids
        assert (copy.dedupe_key, copy.message_class, copy.source, copy.priority) == (None, "sale", "till", 7)
        assert (copy.headers, copy.key, copy.correlation_id, copy.properties.type) == ({"n": 1}, "k", "c", "t")
    assert ["resend" in record.action for record in call_node(shop, Trace(original_ids[0]))[0].audit] == [True]
    for node in (hq, shop):
        node.assert_store_valid()


def test_resend_to_searched_queue_never_finds_its_copies(pair, monkeypatch):
    hq = pair.hq
    monkeypatch.setattr("qmgr.handlers.message_scan.MAX_PAGE_COST", 1)
    bodies = [b"%d" % number for number in range(10)]
    hq.api.put_many("ORDERS", [Outgoing(body, {"headers": {"n": int(body)}}) for body in bodies[:6]])
    for body in bodies[6:]:
        hq.api.put("ORDERS", body, headers={"n": int(body)})
    with limit_steps(1):
        assert resend_messages(hq, "ORDERS", selector="n <> 3") == 9
    assert list_bodies(hq, "ORDERS") == [*bodies, *bodies[:3], *bodies[4:]]
    assert resend_messages(hq, "OTHER", all=True) == 19
    hq.assert_store_valid()


def test_repeated_page_copies_nothing_twice_even_after_restart(pair):
    hq = pair.hq
    hq.api.put_many("ORDERS", [b"a", b"b", b"c"])
    request = ResendMessages("OTHER", queue="ORDERS")
    first_page = call_node(hq, request)
    assert (first_page.count, first_page.total, list_bodies(hq, "OTHER")) == (0, 3, [])
    request.after = first_page.next
    assert call_node(hq, request).count == 3
    hq.api.ack(hq.api.get("ORDERS"))
    assert len(hq.consume_all("OTHER")) == 3
    hq.advance_time(60)
    hq.restart()
    page = call_node(hq, request)
    assert (page.count, page.skipped, list_bodies(hq, "OTHER")) == (0, 2, [])
    with pytest.raises(BadRequest, match="another node, target or conditions"):
        call_node(hq, replace(request, to="SMALL"))


def test_full_target_stops_resend_with_exact_count_and_cursor(pair):
    hq = pair.hq
    bodies = [b"%d" % number for number in range(5)]
    hq.api.put_many("ORDERS", bodies)
    request, received_bodies, results = ResendMessages("SMALL", queue="ORDERS"), [], []
    while request.after or not results:
        page = list_pages(hq, request)[-1]
        results.append((page.count, page.error_code))
        received_bodies += [message.body for message in hq.consume_all("SMALL")]
        request.after = page.next
    assert results == [(2, "queue_full"), (2, "queue_full"), (1, None)]
    assert received_bodies == bodies


def test_delayed_message_is_resent_by_id_with_no_delay(pair):
    hq = pair.hq
    processed_id = hq.api.put("ORDERS", b"gone")
    hq.consume_all("ORDERS")
    message_ids = hq.api.put_many("ORDERS", [b"a", b"b"], delay=3600)
    with pytest.raises(NotFound, match="body is gone"):
        resend_messages(hq, "OTHER", ids=[message_ids[0], processed_id])
    assert resend_messages(hq, "OTHER", ids=[message_ids[1], message_ids[1], message_ids[0]]) == 2
    assert [message.body for message in hq.consume_all("OTHER")] == [b"b", b"a"]
    hq.assert_store_valid()


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"to": "OTHER"}, BadRequest),
        ({"to": "OTHER", "all": True, "after": "1-1"}, BadRequest),
        ({"to": "OTHER", "selector": "n ="}, BadRequest),
        ({"to": "NOWHERE", "all": True}, NotFound),
        ({"to": "QMGR.RECEIPTS@SHOP", "all": True}, Forbidden),
    ],
)
def test_invalid_resend_is_rejected_at_first_request(pair, options, error_type):
    with pytest.raises(error_type):
        call_node(pair.hq, ResendMessages(**options))
