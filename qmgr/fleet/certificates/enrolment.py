"""Creates invitations on the managing node, and serves `qmgr join`. A hop relays the exchange towards the manager."""

import hashlib
import hmac
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from shlex import quote

import msgspec
import trio

from qmgr.api.certificates import MAX_INVITATION_ADDRESSES, Invitation, InviteNode
from qmgr.config import Network
from qmgr.config.proxy import get_proxy
from qmgr.config.units import split_address
from qmgr.errors import BadRequest, ConfigError, Forbidden, QmgrError, StoreFailed, Unreachable
from qmgr.fleet.certificates import join_protocol
from qmgr.fleet.certificates.join_protocol import Greeting, InvitationCode, JoinReply, JoinRequest
from qmgr.fleet.certificates.signer import CertificateSigner
from qmgr.fleet.certificates.supervision import RenewalSupervisor
from qmgr.fleet.config_publisher import is_manager
from qmgr.routing import Topology
from qmgr.server.dialing import DialError, open_stream
from qmgr.server.runtime import Runtime
from qmgr.store.key_value import KeyValueTable
from qmgr.tls import files
from qmgr.tls.credentials import Credentials
from qmgr.tls.identity import format_utc_time
from qmgr.tls.stream import TlsStream
from qmgr_channels.connection import HANDSHAKE_TIMEOUT


class StoredInvitation(msgspec.Struct):
    """A node's latest invitation. The store has only the hash of its secret."""

    secret_hash: bytes
    #: In Unix seconds.
    expires_at: float
    #: The code is revoked once the node's cutoff reaches this time: at first its creation, and then its enrolment.
    valid_from: int
    #: Once it is used, the key that it certified, and the chain. Only that key may ask again, after a lost reply.
    public_key: bytes = b""
    chain: bytes = b""


class Enrolment:
    """The server's side of `qmgr node invite` and `qmgr join`."""

    def __init__(self, runtime: Runtime, signer: CertificateSigner, supervisor: RenewalSupervisor) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._signer = signer
        self._supervisor = supervisor
        self._invitation_table = KeyValueTable(self._broker.store.db, "invitations", StoredInvitation)

    def create_invitation(self, request: InviteNode) -> Invitation:
        """Store and return a new invitation. Raises `QmgrError` if the node could not use one."""
        network, name = self._broker.network, request.node
        network.require_node(name)
        _, credentials = self._signer.require_issuer()
        if name == self._broker.name:
            raise BadRequest(f"{name} is the managing node, so it cannot join. Run: qmgr tls issue {quote(name)}")
        addresses = request.addresses or _list_addresses_towards_manager(Topology(network, name))
        addresses = addresses or list(self._broker.queues.config.addresses)
        if not addresses:
            raise Unreachable(
                f"{name} has no address at which to dial {self._broker.name}. Specify one with --address."
            )
        for address in addresses:
            split_address(address)
        addresses, secret = addresses[:MAX_INVITATION_ADDRESSES], secrets.token_bytes(join_protocol.SECRET_BYTES)
        expires_at = time.time() + request.lifetime
        self._invitation_table.put(
            name, StoredInvitation(hashlib.sha256(secret).digest(), expires_at, self._signer.create_cutoff(name))
        )
        fingerprint = join_protocol.compute_fingerprint(self._encode_greeting(credentials))
        code = InvitationCode(name, addresses, fingerprint, secret).encode_text()
        return Invitation(name, code, datetime.fromtimestamp(expires_at, UTC), addresses)

    def delete_invitation(self, node: str) -> None:
        """Make the code of `node` invalid, if it has one."""
        self._invitation_table.delete(node)

    async def serve_connection(self, stream: trio.SocketStream, remote: str) -> None:
        """Serve or relay one `qmgr join` from the host `remote`. Raises `TlsHandshakeError` or `trio.TooSlowError`."""
        credentials = self._runtime.peers.credentials
        with suppress(trio.BrokenResourceError), trio.fail_after(HANDSHAKE_TIMEOUT) as timeout_scope:
            preamble = await join_protocol.receive_exactly(stream, len(join_protocol.PREAMBLE))
            if preamble != join_protocol.PREAMBLE or credentials is None:
                return
            if not is_manager(self._broker):
                timeout_scope.relative_deadline = join_protocol.EXCHANGE_TIMEOUT
                await self._relay_connection(stream, remote)
                return
            await join_protocol.send_frame(stream, self._encode_greeting(credentials))
            tls_stream = TlsStream(stream, credentials.get_listener_context())
            await tls_stream.handshake()
            data = await join_protocol.receive_frame(tls_stream, join_protocol.MAX_REQUEST_BYTES)
            timeout_scope.relative_deadline = join_protocol.EXCHANGE_TIMEOUT
            reply = await self._runtime.driver.call_when_ready(partial(self._handle_request, data, remote))
            await self._runtime.driver.wait_for_commit()
            await join_protocol.send_frame(tls_stream, msgspec.msgpack.encode(reply))

    def _encode_greeting(self, credentials: Credentials) -> bytes:
        name = self._broker.name
        greeting = Greeting(name, credentials.contexts.ca_pem, credentials.get_cutoff(name), self._signer.issuer_pem)
        return msgspec.msgpack.encode(greeting)

    def _handle_request(self, data: bytes, remote: str) -> JoinReply:
        try:
            try:
                request = msgspec.msgpack.decode(data, type=JoinRequest)
            except (ValueError, RecursionError, msgspec.DecodeError):
                raise BadRequest("The request of `qmgr join` cannot be decoded.") from None
            chain = self._redeem_invitation(request, remote)
        except StoreFailed:
            raise
        except QmgrError as error:
            self._broker.log.log_rate_limited("join refused", remote, remote=remote, reason=str(error))
            return JoinReply(error=str(error))
        revocations = b""
        with suppress(ConfigError):
            revocations = files.read_file(self._broker.queues.config.tls_dir / files.REVOCATIONS)
        return JoinReply(chain=chain, revocations=revocations, network_text=self._broker.network.text)

    def _redeem_invitation(self, request: JoinRequest, remote: str) -> bytes:
        name = request.node
        invitation = self._invitation_table.get(name) if name in self._broker.network.nodes else None
        remedy = f"For a new one, run on {self._broker.name}: qmgr node invite {quote(name)}"
        if not invitation or not hmac.compare_digest(invitation.secret_hash, hashlib.sha256(request.secret).digest()):
            raise Forbidden(f"The code is wrong, or has been replaced or revoked. {remedy}")
        _, credentials = self._signer.require_issuer()
        if invitation.public_key not in (b"", request.public_key):
            raise Forbidden(f"The code has already been used. {remedy}")
        if invitation.expires_at < time.time():
            raise Forbidden(f"The code expired on {format_utc_time(invitation.expires_at)}. {remedy}")
        if invitation.valid_from <= credentials.get_cutoff(name):
            raise Forbidden(f"The code has been used or revoked. {remedy}")
        if not invitation.chain:
            cutoff = self._signer.create_cutoff(name, invitation.valid_from)
            invitation.valid_from, invitation.public_key = cutoff + 1, request.public_key
            invitation.chain = self._signer.sign_certificate(name, request.public_key, cutoff + 1, "join")
            self._invitation_table.put(name, invitation)
            self._supervisor.revoke_certificates({name: cutoff})
            self._broker.log.log_event("node joined", peer=name, remote=remote)
        return invitation.chain

    async def _relay_connection(self, stream: trio.SocketStream, remote: str) -> None:
        """Connect `stream` to the next node towards the manager, if this node is a hop. TLS stays end to end."""
        topology = self._broker.queues.topology
        network = topology.network
        if not _is_hop(network, topology.node):
            return
        proxy = get_proxy(
            self._broker.queues.config, topology.get_next_hop(network.managed_by or ""), network.path.parent
        )
        for address in _list_addresses_towards_manager(topology):
            try:
                with trio.fail_after(HANDSHAKE_TIMEOUT):
                    upstream = await open_stream(address, proxy)
            except (DialError, trio.TooSlowError) as error:
                reason = str(error) or f"{address} did not respond"
                self._broker.log.log_rate_limited("join not relayed", address, remote=remote, reason=reason)
                continue
            async with upstream, trio.open_nursery() as nursery:
                nursery.start_soon(_copy_stream, stream, upstream, nursery.cancel_scope, join_protocol.PREAMBLE)
                nursery.start_soon(_copy_stream, upstream, stream, nursery.cancel_scope, b"")
            return


def _is_hop(network: Network, name: str) -> bool:
    return any(node.via == name for node in network.nodes.values())


def _list_addresses_towards_manager(topology: Topology) -> list[str]:
    """Return the addresses at which the node of `topology` dials its next hop to the manager."""
    next_hop = topology.get_next_hop(topology.network.managed_by or "")
    specs = [spec for spec in topology.channels.values() if next_hop and spec.peer == next_hop]
    return list(dict.fromkeys(address for spec in specs for address in spec.addresses))


async def _copy_stream(
    source: trio.SocketStream, destination: trio.SocketStream, scope: trio.CancelScope, prefix: bytes
) -> None:
    with suppress(trio.BrokenResourceError):
        await destination.send_all(prefix)
        async for data in source:
            await destination.send_all(data)
    scope.cancel()
