"""HTTP load delays neither channels nor the requests of other tokens."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from itertools import pairwise

import pytest

from qmgr.protocols.http import limits
from tests.harness.fault_proxy import FaultProxy
from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode, assert_success

HEARTBEAT = 1.0


@pytest.mark.slow
def test_http_load_does_not_delay_channel_heartbeats(network):
    text = HTTP_NETWORK.replace('address = "<HQ>"', 'address = "<proxy>"\nlisten = "<HQ>"').replace(
        'address = "<SHOP1>"', ""
    )
    test_network = network(text.replace("[defaults.channel]", f'[defaults.channel]\nheartbeat = "{HEARTBEAT}s"'))
    batch = json.dumps({"messages": [{"body": "", "headers": {"n": 1}}] * 6000}).encode()
    assert len(batch) < limits.LARGE_BODY_THRESHOLD
    with (
        FaultProxy(test_network.get_address("proxy"), test_network.get_address("HQ")) as proxy,
        HttpNode(test_network) as server,
        ThreadPoolExecutor() as pool,
    ):
        (shop,) = test_network.start("SHOP1")
        initial_channel, connection_count = shop.wait_for_state("HQ.TO.SHOP1", "running"), proxy.connection_count
        request = server.build_request_head("POST /v1/queues/ORDERS/batch", f"Content-Length: {len(batch)}") + batch

        def send_batches():
            """Complete 150 batch requests simultaneously, which take the node several seconds to process."""
            connections = [server.open_connection(request[:-1]) for _ in range(150)]
            for client in connections:
                client.sendall(request[-1:])
            for client in connections:
                client.settimeout(300)
                (response := HTTPResponse(client)).begin()
                assert response.status == 200 and response.read()

        load_future = pool.submit(send_batches)
        arrival_times = {}
        while not load_future.done():
            arrival_times.setdefault(proxy.forwarded_bytes["downstream"], time.monotonic())
            time.sleep(0.01)
        load_future.result()
        intervals = [
            next_time - previous_time
            for previous_time, next_time in pairwise([*arrival_times.values(), time.monotonic()])
        ]
        assert max(intervals) < 2 * HEARTBEAT, intervals
        assert (shop.get_channel("HQ.TO.SHOP1").state, proxy.connection_count) == (
            initial_channel.state,
            connection_count,
        )
        assert server.node.get_queue("ORDERS").depth == 150 * 6000


@pytest.mark.slow
def test_stalled_uploads_do_not_block_another_system(server):
    size = 2 * limits.LARGE_BODY_THRESHOLD
    head = server.build_request_head("POST /v1/queues/ORDERS/messages", f"Content-Length: {size}", client=server.crm)
    stalled_connections = [
        server.open_connection(head + bytes(limits.LARGE_BODY_THRESHOLD + 1)) for _ in range(limits.LARGE_BODY_PERMITS)
    ]
    for _ in range(3):
        assert_success(server.erp.post("/v1/queues/ORDERS/messages", content=bytes(size), timeout=30))
    for connection in stalled_connections:
        connection.close()
