"""Clients of other protocols connect to the channel port."""

import socket
import ssl

import pytest

from qmgr.config.units import split_address
from tests.harness import wait_until
from tests.harness.files import TWO_NODES

pytestmark = pytest.mark.slow


def create_https_hello():
    context, output = ssl.create_default_context(), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), output, server_hostname="hq").do_handshake()
    return output.read()


@pytest.mark.parametrize("is_insecure", [False, True])
def test_rejection_names_the_protocol_of_the_client(network, is_insecure):
    net = network(TWO_NODES if is_insecure else TWO_NODES.replace("insecure = true", ""))
    net.issue_certificates()
    (hq,) = net.start("HQ")

    def get_problem_text():
        return "".join(problem.text for problem in hq.get_status().problems if problem.subject == "127.0.0.1")

    for request, expected_text, expected_response in [
        (b"GET /healthz HTTP/1.1\r\nHost: hq\r\n\r\n", "an HTTP request", b"HTTP/1.1 400 Bad Request\r\n"),
        (b"AMQP\0\0\x09\x01", "Use `client_listen`", b""),
        (create_https_hello(), "an HTTP request", b""),
        (b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n", "PROXY protocol", b""),
        (b"SSH-2.0-OpenSSH\r\n", "another protocol", b""),
    ]:
        with socket.create_connection(split_address(net.get_address("HQ")), 30) as client:
            client.sendall(request)
            assert client.makefile("rb").readline() == expected_response
        wait_until(lambda expected_text=expected_text: expected_text in get_problem_text(), get_problem_text)
        assert "insecure" not in get_problem_text()
