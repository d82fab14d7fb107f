"""TCP connections on the loopback interface, and certificates for their two ends."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from qmgr.tls.errors import TlsHandshakeError
from qmgr.tls.identity import Identity


def issue_credentials(ca_dir, node, **options):
    authority.issue_certificate(ca_dir, node, **options)
    return Credentials.load(ca_dir / node, node)


def write_trustme_files(directory, leaf, *trusted_cas):
    """Write the trustme certificate `leaf` and the `trusted` CAs as a node's TLS directory, and return its path."""
    directory.mkdir(exist_ok=True)
    (directory / "ca.crt").write_bytes(b"".join(ca.cert_pem.bytes() for ca in trusted_cas))
    (directory / "node.crt").write_bytes(b"".join(pem.bytes() for pem in leaf.cert_chain_pems))
    (directory / "node.key").write_bytes(leaf.private_key_pem.bytes())
    (directory / "node.key").chmod(0o600)
    return directory


@asynccontextmanager
async def open_socket_pair():
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        client_socket = await trio.open_tcp_stream(*listener.socket.getsockname())
        server_socket = await listener.accept()
    async with client_socket, server_socket:
        yield client_socket, server_socket


async def run_concurrently(*awaitables):
    results = [None] * len(awaitables)

    async def store_result(index):
        results[index] = await awaitables[index]

    async with trio.open_nursery() as nursery:
        for index in range(len(awaitables)):
            nursery.start_soon(store_result, index)
    return results


@dataclass
class HandshakeResult:
    peer: Identity | None = None
    error_text: str | None = None


async def exchange_bind(handshake):
    """Await `handshake`, then write and read as a channel does. Returns the peer's identity or the error."""
    try:
        tls_connection = await handshake
        async with tls_connection.stream as stream:
            await stream.send_all(b"bind")
            assert await stream.receive_some() == b"bind"
        return HandshakeResult(peer=tls_connection.identity)
    except (TlsHandshakeError, trio.BrokenResourceError) as error:
        return HandshakeResult(error_text=str(error))


async def connect_pair(client_credentials, server_credentials):
    """Connect two `Credentials`, and return the client's and the server's `HandshakeResult`."""
    async with open_socket_pair() as (client_socket, server_socket):
        return await run_concurrently(
            exchange_bind(client_credentials.connect(client_socket, "HQ")),
            exchange_bind(server_credentials.accept(server_socket)),
        )
