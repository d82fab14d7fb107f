"""A node's TLS credentials: it presents them to peers, and uses them to verify the peers' certificates."""

import shlex
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import trio

from qmgr.errors import ConfigError
from qmgr.tls import files
from qmgr.tls.contexts import TlsContexts, create_listener_context, load_contexts, load_renewed_contexts
from qmgr.tls.identity import Identity, format_utc_time
from qmgr.tls.serials import get_issuer_epoch
from qmgr.tls.stream import TlsStream

if TYPE_CHECKING:
    from qmgr.tls.revocation import RevocationIndex


@dataclass(frozen=True)
class TlsConnection:
    """A connection whose peer has an unexpired certificate from a trusted CA.

    Before trusting the peer, call `identity.is_node` and `Credentials.get_rejection_reason`. The handshake leaves
    those checks to the caller, which can send the peer the reason for a rejection.
    """

    stream: TlsStream
    identity: Identity


class Credentials:
    """A snapshot of a node's TLS files, and the renewal that supersedes their certificate, if there is one."""

    def __init__(self, node: str, contexts: TlsContexts, revocations: "RevocationIndex | None") -> None:
        self._node = node
        #: The certificate in the directory, and the one that the node presents to its peers.
        self.directory_contexts = self.contexts = contexts
        #: The lists that were in the directory, or None. A node adds those that it has loaded before.
        self.revocations = revocations
        #: By node, the enrolment time up to which the managing node has revoked its certificates.
        self.cutoffs: Mapping[str, int] = {}
        #: The issuer epoch of `cutoffs`. They do not apply to a certificate from an issuer of a later epoch.
        self.cutoff_epoch = 0
        self._listener_context: tuple[TlsContexts, ssl.SSLContext] | None = None

    @classmethod
    def load(cls, tls_dir: Path, node: str) -> Self:
        """Load the files of `node` from `tls_dir`.

        Raises `ConfigError` for missing or mismatched files. An expired or revoked certificate still loads.
        """
        credentials = cls(node, load_contexts(tls_dir, node), None)
        with suppress(ConfigError):
            credentials.offer_renewal(files.read_file(tls_dir / files.RENEWAL))
        if files.read_file(tls_dir / files.REVOCATIONS):
            # Importing cryptography is slow, so only a node that has a revocation list does it.
            from qmgr.tls.revocation import RevocationIndex

            credentials.revocations = RevocationIndex.load(tls_dir)
        return credentials

    @property
    def identity(self) -> Identity:
        """The identity that the node presents to its peers."""
        return self.contexts.identity

    @property
    def expires_at(self) -> float:
        """When that certificate expires, in Unix seconds."""
        return self.identity.expires_at

    @property
    def renewal_pem(self) -> bytes:
        """The encrypted key and the chain of the renewal in use, or b"" if the directory's certificate is in use."""
        return b"" if self.contexts is self.directory_contexts else self.contexts.key_pem

    def load_renewal(self, renewal_pem: bytes) -> TlsContexts:
        """Return the contexts of `renewal_pem`, for `use_renewal`. Raises `ConfigError` if peers would refuse it."""
        return load_renewed_contexts(self.directory_contexts, renewal_pem, self._node)

    def use_renewal(self, contexts: TlsContexts) -> None:
        """Present the certificate of `contexts` on new connections."""
        self.contexts = contexts

    def offer_renewal(self, renewal_pem: bytes) -> None:
        """Use the saved `renewal_pem`, unless it is empty, belongs to other files, or is older than the one in use."""
        if not renewal_pem or renewal_pem == self.renewal_pem:
            return
        with suppress(ConfigError):
            contexts, now = self.load_renewal(renewal_pem), time.time()
            offered, current = contexts.identity, self.identity
            if (offered.is_valid_at(now), offered.issued_at) >= (current.is_valid_at(now), current.issued_at):
                self.use_renewal(contexts)

    def is_renewal_safe_for_clients(self) -> bool:
        """Return whether every client that accepts the directory's certificate also accepts the one in use."""
        original, current = self.directory_contexts.identity, self.identity
        return original.server_names <= current.server_names and (
            original.has_self_issued_issuer or not current.has_self_issued_issuer
        )

    def select_listener_context(self, directory_context: ssl.SSLContext) -> ssl.SSLContext:
        """Return the context for a new client connection. `directory_context` has the directory's certificate.

        That certificate is served until it expires if some clients could refuse the renewed one.
        """
        if not self.renewal_pem or (
            self.directory_contexts.identity.is_valid_at(time.time()) and not self.is_renewal_safe_for_clients()
        ):
            return directory_context
        return self.get_listener_context()

    def get_listener_context(self) -> ssl.SSLContext:
        """Return a server context with the certificate in use, for clients that present none."""
        contexts = self.contexts
        if self._listener_context is None or self._listener_context[0] is not contexts:
            self._listener_context = contexts, create_listener_context(contexts)
        return self._listener_context[1]

    async def connect(self, stream: trio.SocketStream, peer: str) -> TlsConnection:
        """Perform the client's handshake. If the peer rejects this node, the first read fails with the reason.

        `peer` is neither checked nor sent, because TLS would send it unencrypted and as a host name.
        """
        return await perform_handshake(stream, self.contexts.client)

    async def accept(self, stream: trio.SocketStream) -> TlsConnection:
        """Perform the server's handshake.

        As with `connect`, the caller sets the timeout, and a failure closes `stream` and raises `TlsHandshakeError`.
        """
        return await perform_handshake(stream, self.contexts.server)

    def get_cutoff(self, node: str) -> int:
        """Return the enrolment time up to which the CA or the managing node has revoked the certificates of `node`."""
        return max(self.cutoffs.get(node, 0), self._get_ca_cutoff(node))

    def _get_ca_cutoff(self, node: str) -> int:
        return self.revocations.get_cutoff(node) if self.revocations else 0

    def get_revocation_time(self, identity: Identity) -> float | None:
        """Return the Unix time at which the certificate of `identity` was revoked, or None if it was not."""
        revoked_at = self.revocations.get_chain_revocation_time(identity.chain) if self.revocations else None
        is_later_epoch = get_issuer_epoch(identity.issuer_serial) > self.cutoff_epoch
        get_cutoff = self._get_ca_cutoff if is_later_epoch else self.get_cutoff
        cutoff = max(map(get_cutoff, identity.names), default=0) if identity.has_qmgr_ca else 0
        return cutoff / 1e6 if revoked_at is None and cutoff and identity.enrolled_at <= cutoff else revoked_at

    def get_rejection_reason(self, identity: Identity) -> str | None:
        """Return a sentence, suitable for either end, if the certificate is revoked or expired. Otherwise None."""
        revoked_at = self.get_revocation_time(identity)
        if revoked_at is not None:
            cause = f"was revoked on {format_utc_time(revoked_at)}"
        elif identity.expires_at < time.time():
            cause = f"expired on {format_utc_time(identity.expires_at)}"
        else:
            return None
        node = next((shlex.quote(name) for name in identity.names if name.isprintable()), "NODE")
        invitation = f"use `qmgr node invite {node}` on a managing node, or " if identity.has_qmgr_ca else ""
        remedy = f"To restore that node's access, {invitation}run: qmgr tls issue {node}"
        return f"The certificate of {identity} {cause}. {remedy}"


async def perform_handshake(transport: trio.SocketStream, context: ssl.SSLContext) -> TlsConnection:
    """Perform the handshake of a `context` that verifies the peer. Raises `TlsHandshakeError`."""
    stream = TlsStream(transport, context)
    await stream.handshake()
    return TlsConnection(stream, Identity.from_session(stream.session))
