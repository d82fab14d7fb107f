"""Request and reply across running nodes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import qmgr
from tests.handlers.bus import get_copies, get_statuses, wait_for_copy


@pytest.fixture
def submit_request():
    def submit(node, source, body=b"", timeout=40):
        return executor.submit(node.connect().request, "query", body, source=source, timeout=timeout)

    with ThreadPoolExecutor() as executor:
        yield submit


def test_each_requester_receives_only_its_first_reply(nodes, submit_request):
    hq, shop, shop2 = nodes
    futures = {
        b"1": submit_request(shop, "till1", b"1"),
        b"2": submit_request(shop, "till1", b"2"),
        b"3": submit_request(shop2, "till2", b"3"),
    }
    requests = hq.consume_messages("erp", 3)
    for request in reversed(requests):
        hq.client.reply(request, "stock", request.body * 2)
    second_reply_id = hq.client.reply(requests[0], "stock", b"again")
    for request in requests:
        reply = futures[request.body].result()
        assert (reply.body, reply.correlation_id, reply.source) == (request.body * 2, request.id, "erp")
    wait_for_copy(hq, second_reply_id, requests[0].source, remote_status="cancelled")
    assert get_statuses(shop, "till1") == get_statuses(shop2, "till2") == {}


def test_late_reply_is_dropped(nodes, submit_request):
    hq, shop, _ = nodes
    future = submit_request(hq, "crm", timeout=0.01)
    assert isinstance(future.exception(), qmgr.TimedOut)
    wait_for_copy(hq, str(future.exception()).split()[-1], "erp", status="cancelled", reason="expired")

    # The request must reach HQ within its timeout. A busy machine may need a longer one, so double it until then.
    timeout, requests = 0.1, []
    while not requests:
        timeout *= 2
        future = submit_request(shop, "till1", timeout=timeout)
        requests = hq.client.get("erp", wait=timeout)
        assert isinstance(future.exception(), qmgr.TimedOut)
    # Before the ack, the reply would inherit the request's deadline, and might expire on its way.
    hq.client.ack(requests)
    late_reply_id = hq.client.reply(requests[0], "stock", b"")
    wait_for_copy(
        hq, late_reply_id, "till1", remote_status="cancelled", reason="no requester was waiting for this reply"
    )
    assert get_statuses(shop, "till1") == {}


def test_reply_requires_its_own_route(nodes, submit_request):
    hq, _, _ = nodes
    future = submit_request(hq, "crm", timeout=3600)
    (request,) = hq.consume_messages("erp", 1)
    assert get_copies(hq, hq.client.reply(request, "stock", b"lost")) == {}
    hq.client.reply(request, "note", b"routed")
    assert future.result().body == b"routed"


def test_unroutable_request_is_rejected_immediately(nodes):
    hq, _, _ = nodes
    with pytest.raises(qmgr.Unreachable):
        hq.client.request("query", b"", source="erp", timeout=3600)


def test_request_survives_restart_of_requester_node(nodes, submit_request):
    hq, shop, _ = nodes
    future = submit_request(shop, "till1")
    (request,) = hq.consume_messages("erp", 1)
    shop.kill()
    hq.client.reply(request, "stock", b"7")
    shop.start()
    assert future.result().body == b"7"
