"""A reply inherits the priority and the deadline of its request."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from random import Random

import pytest

from qmgr.api.messaging import Target
from qmgr.api.operating import ShowMessage, StartChannels, StopChannels
from qmgr.queues.replies import inherit_from_request
from tests.harness.in_process import InProcessNode
from tests.harness.links import start_proxied_network
from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode, assert_success, lease_messages

ROUTES = """
[systems.erp]
node = "HQ"
[systems.till]
node = "{till_node}"
[classes.query]
[classes.stock]
priority = {class_priority}
[[routes]]
class = "query"
source = "till"
destination = "erp"
[[routes]]
class = "stock"
source = "erp"
destination = "till"
"""


@pytest.mark.parametrize(
    ("request_priority", "class_priority", "reply_priority", "expected_priority"),
    [(9, 4, None, 9), (1, 4, None, 1), (4, 2, None, 2), (6, 8, None, 8), (9, 2, None, 9), (9, 4, 0, 0)],
)
def test_reply_priority(tmp_path, request_priority, class_priority, reply_priority, expected_priority):
    node = InProcessNode(tmp_path, "[nodes.HQ]" + ROUTES.format(till_node="HQ", class_priority=class_priority))
    client = node.create_client()
    client.publish("query", b"?", source="till", priority=request_priority, expiry=10)
    (request,) = client.get("erp")
    # A client of release 0.1.0 sends only the request's id.
    target = Target(message_class="stock", source="erp", answers=request.received.delivery.envelope.id)
    node.run_until_idle(4)
    inherited_target = inherit_from_request(node.broker.queues, target)
    assert (inherited_target.request_priority, inherited_target.expiry) == (request_priority, 6)

    client.reply(request, "stock", b"17", priority=reply_priority)
    # No requester waits for this reply, so it outlives the request.
    node.run_until_idle(60)
    assert [message.priority for message in client.get("till")] == [expected_priority]
    node.close()


@pytest.mark.slow
def test_reply_overtakes_a_large_message_and_expires_with_its_request(network):
    tables = ROUTES.format(till_node="SHOP1", class_priority=4)
    with start_proxied_network(network, extra_tables=tables) as (shop, hq, proxy), ThreadPoolExecutor() as pool:
        hq.wait_for_state("HQ.TO.SHOP1", "running")
        proxy.limit_rate(200 << 10)
        hq.client.put("till@SHOP1", Random(0).randbytes(20 << 20))
        reply_future = pool.submit(shop.connect().request, "query", b"?", source="till", priority=9, timeout=40)
        (request,) = hq.client.get("erp", wait=40)
        hq.client.reply(request, "stock", b"17")
        hq.client.ack(request)
        assert reply_future.result().body == b"17"
        assert shop.get_queue("till").depth == 0

        hq.client.call(StopChannels("HQ.TO.SHOP1", force=True))
        reply_future = pool.submit(shop.connect().request, "query", b"?", source="till", timeout=60)
        (request,) = hq.client.get("erp", wait=40)
        reply_id = hq.client.reply(request, "stock", b"18")
        (request_copy,), (reply_copy,) = (hq.client.call(ShowMessage(id)) for id in (request.id, reply_id))
        assert abs(reply_copy.expires_at - request_copy.expires_at) < timedelta(seconds=5)
        proxy.clear_faults()
        hq.client.call(StartChannels("HQ.TO.SHOP1"))
        assert reply_future.result().body == b"18"


@pytest.mark.slow
def test_reply_over_http_inherits_the_priority(network):
    with HttpNode(network(HTTP_NETWORK)) as server:
        assert_success(server.web.post("/v1/publish/order?recipient=erp&priority=8", content=b"?"))
        (request,) = lease_messages(server.erp, "erp")
        reply = assert_success(server.erp.post("/v1/reply/stock", params={"receipt": request["receipt"]}))
        assert server.node.client.call(ShowMessage(reply["id"]))[0].priority == 8
