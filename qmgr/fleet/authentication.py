"""Signs the manager's messages, and verifies them on a node to which a hop could send messages in the manager's name.

The signature is in the message's headers, which release 0.1.0 ignores. A manager of that release signs nothing, so a
node accepts what such a manager can send until it has evidence that its manager signs.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from qmgr.client.message import Message
from qmgr.errors import ConfigError, Corrupt, Forbidden
from qmgr.fleet import wire
from qmgr.fleet.messenger import Handler, MessageHandler
from qmgr.server.runtime import Runtime
from qmgr.store.key_value import KeyValueTable
from qmgr.tls.contexts import TlsContexts

T = TypeVar("T")
CHAIN_HEADER: Final = "chain"
SIGNATURE_HEADER: Final = "signature"


def encode_signed_data(queue: str, node: str, body: bytes) -> bytes:
    """Return the data that the manager signs for the message `body` to `queue` on `node`."""
    return f"{queue}\0{'' if queue in wire.BROADCAST else node}\0".encode() + body


class ManagerAuthentication:
    """Both ends of the manager's signatures. Without TLS, it signs nothing and accepts everything."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        #: The names of the managers from which this node has verified a signature.
        self._signer_table = KeyValueTable(self._broker.store.db, "signing managers", bool)
        #: The function that signs with the key of these contexts.
        self._signer: tuple[TlsContexts, Callable[[bytes], bytes]] | None = None

    def create_headers(self, queue: str, node: str, body: bytes) -> dict[str, bytes]:
        """Return the headers that authenticate the message `body` to `queue` on `node`, if that queue needs any."""
        credentials = self._runtime.peers.credentials
        if credentials is None or queue not in wire.SIGNED:
            return {}
        from qmgr.tls.signatures import create_signer

        contexts = credentials.contexts
        if self._signer is None or self._signer[0] is not contexts:
            try:
                self._signer = contexts, create_signer(contexts, "fleet message")
            except ConfigError as error:
                self._broker.log.log_rate_limited("fleet message not signed", "", logging.WARNING, reason=str(error))
                return {}
        return {
            # The last certificate may be an intermediate that this node's CA file has, and the recipient's lacks.
            CHAIN_HEADER: "".join(contexts.identity.chain).encode(),
            SIGNATURE_HEADER: self._signer[1](encode_signed_data(queue, node, body)),
        }

    def is_verification_needed(self) -> bool:
        """Return whether the network has TLS, and a third node may forward the manager's messages to this node."""
        name, network, topology = self._broker.name, self._broker.network, self._broker.queues.topology
        manager = network.managed_by
        return (
            self._runtime.peers.credentials is not None
            and manager not in (None, name)
            and any(
                topology.is_forwarding_allowed(node, manager or "", name)
                for node in network.nodes
                if node not in (manager, name)
            )
        )

    def is_awaiting_signature(self) -> bool:
        """Return whether this node verifies signatures, but has no evidence yet that its manager makes them."""
        credentials = self._runtime.peers.credentials
        if credentials is None or not self.is_verification_needed():
            return False
        from qmgr.tls.signatures import is_issuer_supported

        return not (self._signer_table.get(self._broker.network.managed_by or "") or is_issuer_supported(credentials))

    def verify_message(self, message: Message, *, is_legacy: bool) -> bool:
        """Raise `Forbidden` unless `message` may be from its origin, the manager. Returns whether it has been verified.

        `is_legacy` says whether a manager of release 0.1.0 could have sent it.
        """
        credentials = self._runtime.peers.credentials
        if credentials is None or not self.is_verification_needed():
            return False
        from qmgr.tls.signatures import verify_node_signature

        name, manager = self._broker.name, message.origin
        try:
            chain, signature = message.headers.get(CHAIN_HEADER), message.headers.get(SIGNATURE_HEADER)
            if not isinstance(chain, bytes) or not isinstance(signature, bytes):
                raise Forbidden(f"It has no signature. Check that {manager} runs release 0.2.0 or later.")
            data = encode_signed_data(message.queue, name, message.body)
            identity = verify_node_signature(chain, data, signature, credentials, "fleet message")
            if not identity.is_node(manager):
                raise Forbidden(f"It is signed with the certificate of {identity}.")
        except (Forbidden, Corrupt) as error:
            if is_legacy and self.is_awaiting_signature():
                return False
            raise Forbidden(f"{name} cannot verify that {manager} sent the message. {error}") from None
        if not self._signer_table.get(manager):
            self._signer_table.put(manager, True)
        return True

    def guard_handler(self, handler: Handler[T]) -> MessageHandler[T]:
        """Return a handler that drops the messages that `verify_message` rejects, and passes the rest to `handler`."""

        def handle_message(message: Message, value: T) -> Awaitable[None] | None:
            try:
                self.verify_message(message, is_legacy=message.queue != wire.ROUTING)
            except Forbidden as error:
                origin = message.origin
                self._broker.log.log_rate_limited("fleet message dropped", origin, origin=origin, reason=str(error))
                return None
            return handler(message.origin, value)

        return handle_message
