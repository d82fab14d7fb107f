"""Neither a token nor an unauthenticated client can exhaust the resources that other clients need."""

import resource
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from qmgr.api.tokens import RevokeToken, Scope
from qmgr.protocols.http import limits
from tests.harness import wait_until
from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode, assert_success, lease_messages, parse_problem

pytestmark = pytest.mark.slow


@pytest.fixture
def server(network):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with HttpNode(network(HTTP_NETWORK)) as http_node:
        yield http_node


def read_status(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def wait_until_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


def get_problems(server, subject):
    return [problem.text for problem in server.node.get_status().problems if problem.subject == subject]


def get_metric(server, name):
    lines = server.anonymous.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


def revoke_token(server, client):
    server.node.client.call(RevokeToken(assert_success(client.get("/v1/token"))["name"]))


def test_2100_long_polls_block_no_client_and_end_on_revocation(server):
    request = server.build_request_head("POST /v1/queues/SMALL/get?wait=300", client=server.crm)
    polls = [server.open_connection(request) for _ in range(2100)]
    wait_until(lambda: get_metric(server, "qmgr_quota_rejections_total") > 900)
    assert "token crm" in get_problems(server, "quota")[0]
    assert parse_problem(server.crm.post("/v1/queues/SMALL/get?wait=1")) == (429, "quota_exceeded")
    assert assert_success(server.anonymous.get("/healthz"))["status"] == "ok"
    assert_success(server.crm.post("/v1/queues/ORDERS/messages", content=b"its puts still work"))
    assert len(lease_messages(server.erp, "ORDERS")) == 1

    revoke_token(server, server.crm)
    assert read_status(polls[0]) == 401
    wait_until_closed(polls[0])
    assert server.node.get_queue("SMALL").consumers == 0


def test_2100_stalled_requests_block_no_client(server):
    request = server.build_request_head("POST /v1/queues/ORDERS/messages", "Content-Length: 9", client=server.crm)
    for _ in range(2100):
        server.open_connection(request)
    wait_until(lambda: get_problems(server, "quota"))
    assert assert_success(server.anonymous.get("/healthz"))["status"] == "ok"
    assert_success(server.erp.post("/v1/queues/ORDERS/messages", content=b"x"))


def test_revocation_closes_connections_and_releases_leases(server):
    server.node.client.put("ORDERS", b"leased")
    assert len(lease_messages(server.crm, "ORDERS", lease=3600)) == 1
    idle_connection = server.open_connection(server.build_request_head("GET /v1/token", client=server.crm))
    shared_connection = server.open_connection(server.build_request_head("GET /v1/token", client=server.crm))
    assert (read_status(idle_connection), read_status(shared_connection)) == (200, 200)
    shared_connection.sendall(server.build_request_head("GET /v1/token", client=server.erp))
    assert read_status(shared_connection) == 200
    head = server.build_request_head("POST /v1/queues/ORDERS/messages", "Content-Length: 900000", client=server.crm)
    upload_connection = server.open_connection(head + bytes(400_000))
    wait_until(lambda: get_metric(server, "qmgr_upload_bytes"))

    revoke_token(server, server.crm)
    wait_until_closed(idle_connection)
    wait_until_closed(upload_connection)
    assert get_metric(server, "qmgr_upload_bytes") == 0
    assert [message["body"] for message in lease_messages(server.erp, "ORDERS")] == ["leased"]
    shared_connection.sendall(server.build_request_head("GET /v1/token", client=server.erp))
    assert read_status(shared_connection) == 200


def test_unauthenticated_flood_evicts_no_authenticated_connection(server):
    authenticated_connection = server.open_connection(server.build_request_head("GET /v1/token"))
    assert read_status(authenticated_connection) == 200
    idle_connections = [server.open_connection() for _ in range(limits.MAX_CONNECTIONS + 50)]
    wait_until_closed(idle_connections[0])
    authenticated_connection.sendall(server.build_request_head("GET /v1/token"))
    assert read_status(authenticated_connection) == 200


def test_three_tokens_with_stalled_uploads_block_no_large_put(server):
    size = 2 * limits.LARGE_BODY_THRESHOLD
    for _ in range(3):
        client = server.create_client(Scope.SYSTEM, "crm")
        head = server.build_request_head("POST /v1/queues/ORDERS/messages", f"Content-Length: {size}", client=client)
        for _ in range(limits.LARGE_BODY_PERMITS_PER_TOKEN):
            server.open_connection(head + bytes(limits.LARGE_BODY_THRESHOLD + 1))
    wait_until(
        lambda: get_metric(server, "qmgr_upload_bytes") > (limits.LARGE_BODY_PERMITS - 2) * limits.LARGE_BODY_THRESHOLD
    )
    assert_success(server.erp.post("/v1/queues/ORDERS/messages", content=bytes(size), timeout=30))


def test_buffered_bytes_of_one_token_are_bounded_and_released(server):
    size = limits.LARGE_BODY_THRESHOLD
    head = server.build_request_head("POST /v1/queues/ORDERS/messages", f"Content-Length: {size}", client=server.crm)
    with ExitStack() as stalled_connections:
        for _ in range(limits.MAX_BUFFERED_BYTES // 2 // size + 20):
            stalled_connections.enter_context(server.open_connection(head + bytes(size - 1)))
        assert "buffered HTTP request bytes" in wait_until(lambda: get_problems(server, "quota"))[0]
        assert_success(server.erp.post("/v1/queues/ORDERS/messages", content=bytes(size)))
    wait_until(lambda: server.crm.post("/v1/queues/ORDERS/messages", content=bytes(size)).status_code == 200)
