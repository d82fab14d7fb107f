"""Unfinished uploads count against the space limit, show in `status`, and time out."""

import os
from contextlib import closing

import pytest
import trio

from qmgr import config
from qmgr.api.messaging import Upload
from qmgr.api.tokens import CreateToken, Scope
from qmgr.broker import upload_tracker
from qmgr.broker.session import Call, Session
from qmgr.broker.upload_tracker import UPLOAD_TIMEOUT
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import build_queue_target
from qmgr.config.units import split_address
from qmgr.daemon import lifecycle
from qmgr.errors import NoSpace
from tests.harness.in_process import InProcessNode

MAX_BYTES = 16 << 20
CHUNK = memoryview(bytes(200 << 10))
CONFIG = f'insecure = true\n[nodes.HQ]\nmax_bytes = "{MAX_BYTES >> 20}MiB"\n[nodes.HQ.queues.ORDERS]\n'


@pytest.fixture
def node(tmp_path):
    with closing(InProcessNode(tmp_path, CONFIG)) as running_node:
        yield running_node


def call_node(node, session, request):
    replies = []
    node.broker.handle_request(request, Call(session, replies.append))
    node.run_until_idle()
    return replies[0]


def upload_until_rejected(node, session):
    """Return the number of accepted bytes. Each chunk is a separate upload, so the rejection discards no other."""
    size_bytes = 0
    while not isinstance(call_node(node, session, Upload(os.urandom(16), 0, CHUNK)), NoSpace):
        size_bytes += len(CHUNK)
    return size_bytes


def get_problems(broker):
    return [problem.text for problem in broker.uploads.get_problems()]


def test_three_stalled_clients_leave_space_and_time_out(node):
    sessions = [Session("erp", process_name=f"process {pid}") for pid in range(3)]
    sizes = [upload_until_rejected(node, session) for session in sessions]
    assert MAX_BYTES * 0.6 < sizes[0] < MAX_BYTES * 0.82 and sizes[1] and sum(sizes) < MAX_BYTES * 0.92
    node.create_client().put("ORDERS", bytes(200 << 10))

    node.run_until_idle(UPLOAD_TIMEOUT / 2)
    assert "process 0" in get_problems(node.broker)[0] and "stalled" in get_problems(node.broker)[0]
    node.run_until_idle(UPLOAD_TIMEOUT / 2)
    assert (get_problems(node.broker), node.broker.uploads.total_bytes) == ([], 0)
    assert upload_until_rejected(node, Session("next")) > MAX_BYTES * 0.6


def test_connections_of_one_process_share_one_quota(node):
    upload_until_rejected(node, Session("erp", process_name="process 1"))
    assert upload_until_rejected(node, Session("erp", process_name="process 1")) == 0
    assert upload_until_rejected(node, Session("erp", process_name="process 2")) > 0


def test_put_reports_timeout_and_can_be_repeated(node):
    session = Session("erp")
    put = prepare_messages(build_queue_target("ORDERS", {}), [bytes(4 << 20)], {}, MAX_BYTES)
    first_upload, *remaining_uploads = put.iter_uploads()
    call_node(node, session, first_upload)
    node.run_until_idle(UPLOAD_TIMEOUT)
    for upload in remaining_uploads:
        call_node(node, session, upload)
    error = call_node(node, session, put.request)
    assert isinstance(error, NoSpace) and "stalled for 60 s" in str(error)

    # A slow upload that makes progress does not time out.
    for upload in put.iter_uploads():
        call_node(node, session, upload)
        node.run_until_idle(UPLOAD_TIMEOUT * 0.9 if len(upload.data) > 1 << 16 else 0)
    assert not isinstance(call_node(node, session, put.request), Exception)
    assert (node.broker.uploads.total_bytes, node.broker.uploads.pending_uploads) == (0, set())


def test_upload_below_minimum_rate_times_out(node):
    session = Session("erp")
    for offset in range(4):
        reply = call_node(node, session, Upload(bytes(16), offset, CHUNK[:1]))
        node.run_until_idle(UPLOAD_TIMEOUT * 0.4)
    assert isinstance(reply, NoSpace) and node.broker.uploads.timeout_count == 1


async def test_http_upload_counts_as_space_until_it_times_out(network, nursery, monkeypatch):
    net = network(CONFIG.replace("[nodes.HQ]", '[nodes.HQ]\nhttp = "<http>"'))
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(net.path), "HQ", trio.Event())
    token = (await runtime.driver.call_handler(CreateToken("erp", Scope.OPERATE), Session("test"))).token
    broker = runtime.broker

    async def send_partial_body(size_bytes):
        stream = await trio.open_tcp_stream(*split_address(net.get_address("http")))
        request_head = f"POST /v1/queues/ORDERS/messages HTTP/1.1\r\nHost: hq\r\nAuthorization: Bearer {token}\r\n"
        await stream.send_all(f"{request_head}Content-Length: {2 * MAX_BYTES}\r\n\r\n".encode() + bytes(size_bytes))
        return stream

    with trio.fail_after(30):
        async with await send_partial_body(MAX_BYTES) as stream:
            assert (await stream.receive_some()).startswith(f"HTTP/1.1 {NoSpace.http_status}".encode())
        assert broker.store.capacity.reserved_bytes == 0

        monkeypatch.setattr(upload_tracker, "UPLOAD_TIMEOUT", 0.5)
        async with await send_partial_body(300 << 10) as stream:
            while not get_problems(broker):
                await trio.sleep(0.01)
            assert "token erp" in get_problems(broker)[0] and broker.store.capacity.reserved_bytes > 256 << 10
            assert await stream.receive_some() == b""
    assert (broker.store.capacity.reserved_bytes, broker.uploads.total_bytes, broker.uploads.timeout_count) == (0, 0, 1)
