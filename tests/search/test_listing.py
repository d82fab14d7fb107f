"""A listing has totals, pages both ways, and filters by body."""

import gzip

import pytest
from msgspec.structs import replace

from qmgr import Outgoing
from qmgr.api.operating import ListMessages
from qmgr.api.status import Status
from qmgr.errors import BadRequest
from tests.harness.steps import limit_steps
from tests.search.requests import call_node, list_pages, start_request


def fill_queue(node):
    """Give ORDERS batches, single messages, two priorities, and acked, leased and failed messages."""
    numbered_messages = [Outgoing(b"order %d" % number, {"headers": {"n": number}}) for number in range(30)]
    node.api.put_many("ORDERS", numbered_messages[:11])
    node.api.put_many("ORDERS", numbered_messages[11:17], priority=7)
    for message in numbered_messages[17:]:
        node.api.put_many("ORDERS", [message])
    leased_messages = node.api.get("ORDERS", 20)
    node.api.ack(leased_messages[1:3] + leased_messages[18:19])
    node.api.fail(leased_messages[7:10], "failed")


@pytest.mark.parametrize(
    ("conditions", "count", "total"),
    [
        ({}, 27, 27),
        ({"status": Status.PROCESSING}, 14, 14),
        ({"status": Status.AWAITING_PROCESSING}, 10, 10),
        ({"status": Status.ERROR}, 3, 3),
        ({"selector": "n >= 20"}, 10, 27),
        ({"selector": "n >= 20 AND JMSPriority = 4"}, 10, 27),
        ({"contains": "order 2"}, 11, 27),
    ],
)
def test_pages_cover_same_messages_in_both_directions(pair, monkeypatch, conditions, count, total):
    fill_queue(pair.hq)
    expected_ids = [item.id for item in call_node(pair.hq, ListMessages("ORDERS", **conditions)).messages]
    assert len(expected_ids) == count
    monkeypatch.setattr("qmgr.handlers.message_scan.MAX_PAGE_COST", 50)
    request = ListMessages("ORDERS", limit=4, **conditions)
    with limit_steps(2):
        forward_pages = list_pages(pair.hq, request)
        backward_pages = [call_node(pair.hq, replace(request, before="end"))]
        while backward_pages[0].previous:
            backward_pages.insert(0, call_node(pair.hq, replace(request, before=backward_pages[0].previous)))
    for pages in (forward_pages, backward_pages):
        assert [message.id for page in pages for message in page.messages] == expected_ids
        assert {page.total for page in pages} == {sum(page.scanned for page in pages)} == {total}
        assert (pages[0].previous, pages[-1].next) == (None, None)


def test_previous_cursor_returns_previous_page(pair):
    fill_queue(pair.hq)
    request = ListMessages("ORDERS", limit=5)
    first_page, second_page, third_page, *_ = list_pages(pair.hq, request)
    page = call_node(pair.hq, replace(request, before=third_page.previous))
    assert page.messages == second_page.messages
    assert call_node(pair.hq, replace(request, after=page.next)).messages == third_page.messages
    page = call_node(pair.hq, replace(request, before=page.previous))
    assert (page.messages, page.previous) == (first_page.messages, None)


@pytest.mark.parametrize("cursors", [{"after": "x"}, {"before": "999-1"}, {"after": "1-0", "before": "end"}])
def test_invalid_cursor_is_rejected(pair, cursors):
    with pytest.raises(BadRequest):
        call_node(pair.hq, ListMessages("ORDERS", **cursors))


def test_large_and_compressed_bodies_are_searched_in_steps(pair):
    hq = pair.hq
    body = bytes(range(128)) * 6000 + "заказ 4711".encode()
    expected_ids = [hq.api.put("ORDERS", body), hq.api.put("ORDERS", gzip.compress(body))]
    hq.api.put("ORDERS", body[:-1])
    hq.api.put("ORDERS", gzip.compress(body)[:-100])
    with limit_steps(2):
        replies = start_request(hq, ListMessages("ORDERS", contains="заказ 4711"))
        iteration_count = 0
        while not replies:
            hq.broker.run_iteration()
            iteration_count += 1
    assert ([message.id for message in replies[0].messages], replies[0].unreadable) == (expected_ids, 1)
    assert iteration_count > 6


def test_message_that_is_acked_during_scan_is_not_listed(pair):
    hq = pair.hq
    hq.api.put("ORDERS", bytes(900_000) + b"4711")
    later_id = hq.api.put("ORDERS", b"4711")
    (message,) = hq.api.get("ORDERS")
    with limit_steps(2):
        replies = start_request(hq, ListMessages("ORDERS", contains="4711"))
        assert not replies
        hq.api.ack(message)
    assert [message.id for message in replies[0].messages] == [later_id]
