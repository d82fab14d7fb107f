"""Tests that patch the HTTP server's limits or endpoints, and so run the node in the test's process."""

import json
import time
from itertools import groupby

import pytest
import trio

from qmgr import config
from qmgr.api.operating import ListQueues
from qmgr.api.tokens import CreateToken, Scope
from qmgr.broker.session import Session
from qmgr.daemon import lifecycle
from qmgr.protocols.http import limits, monitoring, routes
from qmgr.protocols.http.endpoint import Forwarder, make_static_endpoint
from qmgr.protocols.http.scheduler import RequestScheduler
from tests.harness.commits import block_commits
from tests.protocols.http.fixtures import HTTP_NETWORK


@pytest.fixture
def start_node(network, nursery):
    async def start_node():
        test_network = network(HTTP_NETWORK)
        runtime = await nursery.start(lifecycle.serve_node, config.load_network(test_network.path), "HQ", trio.Event())
        token = (await runtime.driver.call_handler(CreateToken("t", Scope.OPERATE), Session("test"))).token
        host, port = test_network.get_address("http").split(":")

        async def send_request(request_line, trailing_text="Connection: close\r\n\r\n"):
            stream = await trio.open_tcp_stream(host, int(port))
            await stream.send_all(
                f"{request_line} HTTP/1.1\r\nHost: hq\r\nAuthorization: Bearer {token}\r\n{trailing_text}".encode()
            )
            return stream

        return runtime, send_request

    return start_node


async def read_until_closed(stream):
    with trio.fail_after(15):
        async with stream:
            return b"".join([chunk async for chunk in stream])


@pytest.mark.parametrize(
    ("timeout_name", "request_line", "trailing_text"),
    [
        ("HEADER_TIMEOUT", "GET /healthz", "X: "),
        ("IDLE_TIMEOUT", "GET /healthz", "\r\n"),
        ("STALL_TIMEOUT", "POST /v1/queues/ORDERS/messages", "Content-Length: 9\r\n\r\n"),
    ],
)
async def test_inactive_client_is_disconnected(start_node, monkeypatch, timeout_name, request_line, trailing_text):
    _, send_request = await start_node()
    monkeypatch.setattr(limits, timeout_name, 0.05)
    assert (await read_until_closed(await send_request(request_line, trailing_text)))[:12] == (
        b"HTTP/1.1 200" if timeout_name == "IDLE_TIMEOUT" else b""
    )


async def test_body_below_minimum_rate_is_disconnected(start_node, monkeypatch):
    _, send_request = await start_node()
    monkeypatch.setattr(limits, "STALL_TIMEOUT", 0.1)
    async with await send_request("POST /v1/queues/ORDERS/messages", "Content-Length: 9999\r\n\r\n") as stream:
        with pytest.raises(trio.BrokenResourceError), trio.fail_after(15):
            while True:
                await stream.send_all(b"x")
                await trio.sleep(0.02)


async def test_health_check_passes_during_checkpoint_and_fails_once_it_hangs(start_node, monkeypatch):
    runtime, send_request = await start_node()
    with block_commits() as blocked_event:
        runtime.broker.store.begin_commit(checkpoint=True)
        await blocked_event.wait()
        assert (await read_until_closed(await send_request("GET /healthz"))).startswith(b"HTTP/1.1 200")
        with monkeypatch.context() as patch:
            patch.setattr(monitoring, "MAX_COMMIT_DURATION", 1e-6)
            assert (await read_until_closed(await send_request("GET /healthz"))).startswith(b"HTTP/1.1 503")
    await runtime.driver.wait_for_commit()
    assert (await read_until_closed(await send_request("GET /healthz"))).startswith(b"HTTP/1.1 200")


async def test_static_endpoint_and_forwarder_are_served_and_documented(start_node, monkeypatch, tmp_path):
    async def forward_request(context, node, request):
        return [node, request == ListQueues("A*")]

    page = tmp_path / "index.html"
    page.write_text("<p>hello")
    monkeypatch.setattr(routes, "_ADMIN_ENDPOINTS", [*routes._ADMIN_ENDPOINTS, make_static_endpoint("/", page)])
    monkeypatch.setattr(routes, "FORWARDERS", [Forwarder("at", "Another node.", forward_request)])
    _, send_request = await start_node()
    response = await read_until_closed(await send_request("GET /"))
    assert response.endswith(b"<p>hello") and b"text/html" in response and b"Content-Security-Policy" in response
    assert (await read_until_closed(await send_request("GET /v1/queues?at=SHOP1&pattern=A*"))).endswith(
        b'["SHOP1",true]'
    )
    document = json.loads((await read_until_closed(await send_request("GET /openapi.json"))).partition(b"\r\n\r\n")[2])
    assert [item["name"] for item in document["paths"]["/v1/queues"]["get"]["parameters"]] == ["pattern", "at"]


async def test_other_tasks_run_between_slow_requests(nursery):
    scheduler, events = RequestScheduler(nursery), []

    async def run_slow_request():
        await scheduler.acquire_time_slice()
        time.sleep(limits.TIME_SLICE * 1.1)
        events.append("request")

    for _ in range(8):
        nursery.start_soon(run_slow_request)
    while events.count("request") < 8:
        events.append("heartbeat")
        await trio.lowlevel.checkpoint()
    assert max(len(list(run)) for task_name, run in groupby(events) if task_name == "request") <= 2


async def test_full_server_evicts_idle_connection_before_long_poll(start_node, monkeypatch):
    runtime, send_request = await start_node()
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    poll_stream = await send_request("POST /v1/queues/ORDERS/get?wait=30")
    while not (await runtime.driver.call_handler(ListQueues("ORDERS"), Session("test")))[0].consumers:
        await trio.sleep(0.01)
    idle_stream = await send_request("GET /healthz", "\r\n")
    assert (await idle_stream.receive_some()).startswith(b"HTTP/1.1 200")
    assert b'"id"' in await read_until_closed(await send_request("POST /v1/queues/ORDERS/messages"))
    assert await read_until_closed(idle_stream) == b""
    assert b'"receipt"' in await read_until_closed(poll_stream)
