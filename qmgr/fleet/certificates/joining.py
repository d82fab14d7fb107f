"""The client's side of `qmgr join`: makes a key, fetches its certificate, and writes the node's files."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio

from qmgr.config import Network, load_network
from qmgr.config.proxy import Proxy
from qmgr.errors import ConfigError, Forbidden, Unreachable
from qmgr.fleet.certificates import join_protocol
from qmgr.fleet.certificates.join_protocol import Greeting, InvitationCode, JoinReply, JoinRequest
from qmgr.fleet.provisioning import build_self_contained_config
from qmgr.platform import fsutil
from qmgr.server.dialing import DialError, open_stream
from qmgr.tls import files, signing
from qmgr.tls.contexts import create_peer_context
from qmgr.tls.credentials import Credentials, perform_handshake
from qmgr.tls.errors import TlsHandshakeError
from qmgr.tls.revocation import install_revocations
from qmgr_channels.connection import HANDSHAKE_TIMEOUT


@dataclass(frozen=True)
class JoinResult:
    """The node's local network file, whether it is new, and when the certificate expires, in Unix seconds."""

    network: Network
    is_file_new: bool
    expires_at: float


def join_network(code: InvitationCode, path: Path, proxy: Proxy | None = None) -> JoinResult:
    """Enrol this machine as the node of `code`. The network file at `path` is written unless it exists.

    The key is saved before it is used, so after any failure the same call can be repeated. Raises `Forbidden` if the
    code is refused, `Unreachable` if the managing node cannot be reached, and `ConfigError` for a local file.
    """
    network = load_network(path) if os.path.lexists(path) else None
    key_directory = network.nodes[code.node].tls_dir if network else path.parent
    key_path = key_directory / f".join-{join_protocol.compute_fingerprint(code.secret).hex()[:12]}.key"
    key_pem = _load_or_create_key(key_path)
    request = JoinRequest(code.node, code.secret, signing.encode_public_key(signing.decode_key(key_pem)))
    greeting, reply = trio.run(_exchange_with_any, code, request, proxy)
    if reply.error:
        key_path.unlink()
        raise Forbidden(f"{greeting.manager} refused to enrol {code.node}. {reply.error}")
    is_file_new = network is None
    network = network or build_self_contained_config(reply.network_text, code.node, path)
    node = network.nodes[code.node]
    with files.lock_directory(node.tls_dir):
        files.replace_files(
            node.tls_dir, {files.CA_CERTIFICATE: greeting.ca_pem, files.KEY: key_pem, files.CERTIFICATE: reply.chain}
        )
        (node.tls_dir / files.RENEWAL).unlink(missing_ok=True)
    # It is raised if all the lists are of a CA that the network no longer trusts.
    with suppress(Forbidden):
        install_revocations(node.tls_dir, reply.revocations)
    if is_file_new:
        # Commands identify the local node by the existence of its data directory.
        fsutil.ensure_directory(node.data, parent_mode=0o777)
        with files.lock_directory(node.tls_dir):
            fsutil.replace_files(path.parent, {path.name: network.text.encode()}, lambda name: 0o666)
    expires_at = Credentials.load(node.tls_dir, code.node).expires_at
    key_path.unlink()
    return JoinResult(network, is_file_new, expires_at)


def _load_or_create_key(path: Path) -> bytes:
    with files.lock_directory(path.parent):
        key_pem = files.read_file(path)
        if not key_pem:
            key_pem = signing.encode_key(signing.generate_key())
            fsutil.replace_files(path.parent, {path.name: key_pem}, lambda name: 0o600)
    try:
        signing.decode_key(key_pem)
    except ValueError as error:
        raise ConfigError(f"{path}, the key of an earlier attempt, is damaged. Delete it.") from error
    return key_pem


async def _exchange_with_any(
    code: InvitationCode, request: JoinRequest, proxy: Proxy | None
) -> tuple[Greeting, JoinReply]:
    failures = []
    for address in code.addresses:
        try:
            return await _exchange(address, code, request, proxy)
        except DialError as error:
            failures.append(str(error))
        except trio.TooSlowError:
            failures.append(f"{address} did not respond before the timeout")
        except (TlsHandshakeError, trio.BrokenResourceError, msgspec.DecodeError) as error:
            failures.append(f"{address}: {str(error) or 'the connection failed'}")
    raise Unreachable(
        f"Cannot join: {'; '.join(failure.rstrip('.') for failure in failures)}. "
        "Check that the managing node and any hop are running, on release 0.2.0 or later, and repeat the command."
    )


async def _exchange(
    address: str, code: InvitationCode, request: JoinRequest, proxy: Proxy | None
) -> tuple[Greeting, JoinReply]:
    with trio.fail_after(HANDSHAKE_TIMEOUT):
        stream = await open_stream(address, proxy)
    with stream.socket, trio.fail_after(3 * HANDSHAKE_TIMEOUT) as timeout_scope:
        await stream.send_all(join_protocol.PREAMBLE)
        data = await join_protocol.receive_frame(stream, join_protocol.MAX_GREETING_BYTES)
        if join_protocol.compute_fingerprint(data) != code.fingerprint:
            raise DialError(
                f"{address} is not the managing node that made the code, or its CA or issuer has changed since. "
                "The code was not sent"
            )
        greeting = msgspec.msgpack.decode(data, type=Greeting)
        context = create_peer_context(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=greeting.ca_pem.decode("ascii", errors="ignore"))
        connection = await perform_handshake(stream, context)
        identity = connection.identity
        if (
            not identity.is_node(greeting.manager)
            or identity.enrolled_at <= greeting.cutoff
            or "".join(identity.chain[1:-1]).encode() not in (b"", greeting.issuer_pem)
        ):
            raise DialError(
                f"{address} has the certificate of {identity}, not a valid one of {greeting.manager}. "
                "The code was not sent"
            )
        timeout_scope.relative_deadline = join_protocol.EXCHANGE_TIMEOUT
        await join_protocol.send_frame(connection.stream, msgspec.msgpack.encode(request))
        data = await join_protocol.receive_frame(connection.stream, join_protocol.MAX_REPLY_BYTES)
        return greeting, msgspec.msgpack.decode(data, type=JoinReply)
