"""The HTTP listener's address, TLS and shutdown."""

import socket
import ssl
import subprocess
from contextlib import suppress

import httpx
import pytest

from qmgr import config
from qmgr.errors import InUse
from qmgr.tls import files, nodes
from tests.harness import reserve_port, wait_until
from tests.harness.nodes import QMGR
from tests.protocols.http.fixtures import (
    HTTP_NETWORK,
    HttpNode,
    assert_success,
    create_http_client,
    lease_messages,
    settle_messages,
)


def build_config(address, preamble="insecure = true"):
    return f'{preamble}\n[nodes.HQ]\naddress = "<HQ>"\n' + (f'http = "{address}"\n' if address else "")


def is_healthy(url, verify=None):
    try:
        with create_http_client(url, verify=verify) as client:
            return assert_success(client.get("/healthz"))["status"] == "ok"
    except httpx.TransportError:
        return False


@pytest.fixture
def occupied_address():
    with socket.create_server(("127.0.0.1", reserve_port())) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_port_in_use_is_reported_in_one_line(network, occupied_address):
    result = subprocess.run(
        [*QMGR, "-c", network(build_config(occupied_address)).path, "run"], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (
        1,
        f"Cannot listen on {occupied_address}: the port is in use by another process.\n",
    )


def test_listener_follows_config_reload(network, occupied_address):
    test_network = network(build_config(None))
    (node,) = test_network.start("HQ")
    first_address, second_address = test_network.get_address("first"), test_network.get_address("second")

    def reload_with_address(address):
        test_network.write(build_config(address))
        with suppress(InUse):
            node.reload()
        problems = [problem.text for problem in node.get_status().problems]
        return is_healthy(f"http://{first_address}"), is_healthy(f"http://{second_address}"), problems

    assert reload_with_address(first_address) == (True, False, [])
    assert reload_with_address(second_address) == (False, True, [])
    assert reload_with_address(second_address.replace("127.0.0.1", "localhost")) == (False, True, [])
    *health_results, (problem,) = reload_with_address(occupied_address)
    assert health_results == [False, True] and "the port is in use by another process" in problem
    assert reload_with_address(None) == (False, False, [])


def test_non_loopback_address_serves_tls_with_current_certificate(network):
    port = reserve_port()
    test_network = network(build_config(f"127.0.0.1:{port}", preamble=""))
    test_network.issue_certificates()
    (node,) = test_network.start("HQ")
    with create_http_client(f"http://127.0.0.1:{port}") as plain_client:
        assert "\nqmgr_certificate_expiry_timestamp_seconds " in plain_client.get("/metrics").text
        test_network.write(build_config(f"0.0.0.0:{port}", preamble=""))
        node.reload()
        with pytest.raises(httpx.TransportError):
            plain_client.get("/healthz")

    tls_context = ssl.create_default_context(
        cafile=config.load_network(test_network.path).nodes["HQ"].tls_dir / files.CA_CERTIFICATE
    )
    assert is_healthy(f"https://127.0.0.1:{port}", tls_context)
    old_certificate = ssl.get_server_certificate(("127.0.0.1", port))
    nodes.issue_node_certificate(config.load_network(test_network.path), "HQ")
    node.reload()
    assert ssl.get_server_certificate(("127.0.0.1", port)) != old_certificate


def test_stalled_clients_do_not_block_shutdown_and_receipt_survives_restart(network):
    with HttpNode(network(HTTP_NETWORK)) as server:
        server.node.client.put("SMALL", b"x")
        server.node.client.put("ORDERS", bytes(20 << 20))
        leased_messages = lease_messages(server.erp, "SMALL")
        assert (
            server.open_connection(server.build_request_head("POST /v1/queues/ORDERS/get/raw")).recv(12)
            == b"HTTP/1.1 200"
        )
        server.open_connection(
            server.build_request_head("POST /v1/queues/ORDERS/messages", "Content-Length: 900000") + bytes(400_000)
        )
        server.open_connection(server.build_request_head("POST /v1/queues/erp/get?wait=300"))
        wait_until(lambda: server.node.get_queue("erp").consumers)
        server.node.stop()
        server.node.start()
        assert_success(settle_messages(server.erp, "ack", leased_messages))
        assert (server.node.get_queue("SMALL").depth, server.node.get_queue("ORDERS").depth) == (0, 1)
