"""Tests whether a channel's peer replies at one address, on a connection that changes the state of neither end."""

from collections.abc import Callable

from qmgr_channels import wire
from qmgr_channels.connection import PeerConnection
from qmgr_channels.context import ChannelContext
from qmgr_channels.dial_target import DialTarget
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.spec import ChannelSpec


class AddressProbe:
    """Dials on construction, and calls `on_result` once: with itself, and the peer's bind or the reason it failed."""

    def __init__(
        self,
        context: ChannelContext,
        spec: ChannelSpec,
        address: str,
        on_result: Callable[["AddressProbe", wire.Bind | ChannelReason], None],
        timeout: float | None = None,
    ) -> None:
        self.address = address
        self.bind_sent_at = context.timers.now()
        self._context = context
        self._spec = spec
        self._on_result = on_result
        self._timeout = timeout
        self.target = DialTarget(address)
        self._connection = context.dial_peer(self, spec, self.target, timeout)

    def cancel(self) -> None:
        """Close the connection. `on_result` is not called after this."""
        self._connection.close()

    # Called by the connection: see `ConnectionOwner`.

    def on_connected(self, connection: PeerConnection) -> None:
        rejection = connection.get_rejection_reason(self._spec.peer)
        if rejection:
            connection.abort(rejection)
        else:
            self.bind_sent_at = self._context.timers.now()
            connection.send(self._context.create_bind(self._spec, ping=True))

    def on_message(self, connection: PeerConnection, message: wire.Input) -> None:
        connection.close()
        if isinstance(message, wire.Bind):
            mismatch = self._context.find_bind_mismatch(self._spec, message)
            if mismatch:
                self._handle_failure(mismatch)
            else:
                self._on_result(self, message)
        else:
            text = message.reason if isinstance(message, wire.Close) else "it did not reply with a bind"
            self._handle_failure(
                create_reason(ChannelReasonCode.REJECTED_BY_PEER, peer=self._spec.peer, peer_text=text)
            )

    def on_connection_lost(self, connection: PeerConnection, reason: ChannelReason) -> None:
        self._handle_failure(reason)

    def _handle_failure(self, reason: ChannelReason) -> None:
        final_reason = self.target.record_failure(reason)
        if final_reason:
            self._on_result(self, final_reason)
        else:
            self._connection = self._context.dial_peer(self, self._spec, self.target, self._timeout)
