"""Invalid input on the channel port and the local socket of a daemon that the test starts."""

import os
import resource
import socket
import ssl
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

import msgspec
import pytest

from qmgr.api import local_socket
from qmgr.api.limits import MAX_CLIENTS, MAX_REQUEST
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.config.units import split_address
from qmgr.tls import files
from qmgr_channels import wire
from qmgr_channels.connection import HANDSHAKE_TIMEOUT
from qmgr_channels.spec import ChannelType
from tests.harness import DeliveryChecker
from tests.harness.files import ONE_NODE, TWO_NODES

MAX_MEMORY_GROWTH = 48 << 20


def build_frame(content):
    return struct.pack(">I", len(content)) + content


def build_zip_bomb():
    """Return a frame of less than 8 KiB that decompresses to 200 MiB."""
    compressor, megabyte = wire.zstd.ZstdCompressor(), bytes(1 << 20)
    compressed_bytes = b"".join(compressor.compress(megabyte) for _ in range(200)) + compressor.flush()
    return build_frame(msgspec.msgpack.encode([[14, compressed_bytes]]))


BAD_INPUT = {
    "garbage": lambda: Random(1).randbytes(4096),
    "garbage in a frame": lambda: build_frame(Random(1).randbytes(4096)),
    "http": lambda: b"GET / HTTP/1.1\r\nHost: hq\r\n\r\n",
    "oversized frame": lambda: struct.pack(">I", MAX_REQUEST + 1) + bytes(100),
    "deep nesting": lambda: build_frame(b"\x91" * 8000 + b"\x00"),
    "deep nesting in a field that is skipped": lambda: build_frame(b"\x91\x93\x04\xc0" + b"\x91" * 500_000 + b"\x00"),
    "deep nesting in a request": lambda: build_frame(b"\x93\x01\xa5Hello" + b"\x91" * 500_000 + b"\x00"),
    "an array that claims four billion items": lambda: build_frame(b"\xdd\xff\xff\xff\xff"),
    "zip bomb": build_zip_bomb,
}


@pytest.fixture(scope="module")
def node_pair(module_network):
    net = module_network(TWO_NODES.replace("insecure = true", "") + "[nodes.SHOP2]\n")
    net.issue_certificates()
    return net.start("SHOP1", "HQ")


def connect_tcp(hq):
    # The timeout is below HANDSHAKE_TIMEOUT, to distinguish a rejection from a handshake timeout.
    return socket.create_connection(split_address(hq.network.get_address("HQ")), HANDSHAKE_TIMEOUT - 2)


def connect_tls(hq):
    context, tls_directory = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), hq.network.directory / "tls" / "SHOP2"
    context.check_hostname = False
    context.load_verify_locations(tls_directory / "ca.crt")
    context.load_cert_chain(tls_directory / files.CERTIFICATE, tls_directory / files.KEY)
    return context.wrap_socket(connect_tcp(hq))


def connect_and_bind(hq):
    stream = connect_tls(hq)
    bind = wire.Bind(wire.VERSION, "SHOP2.TO.HQ", ChannelType.SENDER, "SHOP2", "HQ", 1, 10.0, 1)
    stream.sendall(wire.encode([bind]))
    header = stream.recv(4)
    assert isinstance(wire.decode(memoryview(stream.recv(int.from_bytes(header))))[0], wire.Bind)
    return stream


def connect_local_socket(hq):
    stream = socket.socket(socket.AF_UNIX)
    with local_socket.open_socket_address(hq.data) as path:
        stream.connect(path)
    stream.settimeout(30)
    return stream


def raise_open_file_limit():
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit


def read_peak_memory(node):
    return int(Path(f"/proc/{node.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def assert_messages_are_delivered(shop, hq):
    checker = DeliveryChecker()
    checker.put_messages(shop.client, "ORDERS@HQ", 3)
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@pytest.mark.parametrize("connect", [connect_tcp, connect_tls, connect_and_bind, connect_local_socket])
@pytest.mark.parametrize("kind", BAD_INPUT)
def test_invalid_input_closes_only_its_own_connection(node_pair, connect, kind):
    shop, hq = node_pair
    initial_peak = read_peak_memory(hq)
    with connect(hq) as stream, suppress(ConnectionError, ssl.SSLError):
        stream.sendall(BAD_INPUT[kind]())
        while stream.recv(1 << 16):
            pass
    assert read_peak_memory(hq) - initial_peak < MAX_MEMORY_GROWTH
    assert_messages_are_delivered(shop, hq)


@pytest.mark.parametrize("connect", [connect_tcp, connect_local_socket])
def test_1000_idle_sockets_do_not_block_peers_or_clients(node_pair, connect):
    shop, hq = node_pair
    raise_open_file_limit()
    initial_peak = read_peak_memory(hq)
    with ExitStack() as idle_sockets:
        for _ in range(1000):
            idle_sockets.enter_context(connect(hq))
        shop.client.call(StopChannels("SHOP1.TO.HQ", force=True))
        shop.client.call(StartChannels("SHOP1.TO.HQ"))
        assert_messages_are_delivered(shop, hq)
        assert hq.connect().get("ORDERS") == []
        assert read_peak_memory(hq) - initial_peak < MAX_MEMORY_GROWTH


@pytest.mark.slow
def test_client_over_connection_limit_is_closed_and_logged_while_others_are_served(network):
    if raise_open_file_limit() < MAX_CLIENTS + 500:
        pytest.skip("the limit on open files is too low")
    (hq,) = network(ONE_NODE).start("HQ")
    with ExitStack() as idle_sockets:
        for _ in range(MAX_CLIENTS):
            idle_sockets.enter_context(connect_local_socket(hq))
        with connect_local_socket(hq) as excess_socket:
            assert excess_socket.recv(1) == b""
        hq.client.put("ORDERS", b"meanwhile")
        # The CLI is a different process of the same user, so it has its own quota.
        assert f"process {os.getpid()} of" in hq.run_cli("status", "--json", status=None).stdout
    assert "holds 1,365" in hq.read_log_events("quota exceeded")[0]["reason"]
    assert [message.body for message in hq.connect(wait=30).get("ORDERS")] == [b"meanwhile"]
