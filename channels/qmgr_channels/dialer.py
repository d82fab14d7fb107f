"""Chooses the address that a channel dials, and detects that its peer has moved to another.

An attempt dials each address in turn, starting with the last one that was bound. An address that fails is skipped at
once. One that stays silent may be a slow link or a frozen host, and no timeout suits both. So its connection keeps the
full timeout, while the other addresses are probed, and it is abandoned only when one of them has replied. A probe is a
ping and not a second bind, because two addresses may lead to one process, where the later bind displaces the earlier.

A bound connection that stays silent is treated alike. It is abandoned when a probe reaches another process of the peer.
"""

from collections.abc import Callable
from typing import Final

from qmgr_channels import wire
from qmgr_channels.connection import ConnectionOwner, PeerConnection
from qmgr_channels.context import MIN_HANDSHAKE_TIMEOUT, ChannelContext
from qmgr_channels.dial_target import DialTarget
from qmgr_channels.probe import AddressProbe
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, combine_failures, create_reason
from qmgr_channels.spec import ChannelSpec
from qmgr_channels.timers import Timer

#: Seconds that a bind or an echo request may go unanswered before the first probes, and between probes.
PROBE_INTERVAL: Final = 1.0


class ChannelDialer:
    """Opens the outgoing connections of one end. `on_peer_moved` asks that end to abandon its connection."""

    def __init__(
        self, spec: ChannelSpec, context: ChannelContext, on_peer_moved: Callable[[ChannelReason], None]
    ) -> None:
        #: The address that is in use, or is dialled next. None for an end that never dials.
        self.address = spec.addresses[0] if spec.addresses else None
        self._spec = spec
        self._context = context
        self._on_peer_moved = on_peer_moved
        self._connection: PeerConnection | None = None
        self._peer_process_id: int | None = None
        #: The addresses that this attempt has yet to dial.
        self._remaining_addresses: list[str] = []
        #: The progress at `address` in this attempt.
        self._target: DialTarget | None = None
        #: By address: the IP address of its host name that was last bound.
        self._bound_ip_addresses: dict[str, str | None] = {}
        self._failures: dict[str, ChannelReason] = {}
        self._probes: dict[str, AddressProbe] = {}
        #: When the bind or the echo request was sent that has had no reply since.
        self._unanswered_since: float | None = None
        #: A probe has been answered during this attempt or this silence, so more of them would only add load.
        self._has_probe_reply = False
        self._timer = Timer(context.timers, self._on_timer)

    def begin_attempt(self) -> None:
        """Prepare to dial every address once, starting with `address`."""
        self._remaining_addresses = list(self._spec.addresses)
        self._target = None
        self._failures.clear()
        self._has_probe_reply = False

    def dial_address(self, owner: ConnectionOwner) -> PeerConnection:
        """Start connecting to `address`, and return the connection. Its events go to `owner`."""
        assert self.address
        if self.address in self._remaining_addresses:
            self._remaining_addresses.remove(self.address)
        self._target = self._target or DialTarget(self.address, self._bound_ip_addresses.get(self.address))
        self._connection = self._context.dial_peer(owner, self._spec, self._target)
        if self._spec.can_fail_over:
            # A probe of the only address adds load to a peer that may be busy with the handshakes of a failover.
            self._timer.schedule_after(PROBE_INTERVAL if len(self._spec.addresses) > 1 else MIN_HANDSHAKE_TIMEOUT)
        return self._connection

    def skip_address(self, failure: ChannelReason) -> ChannelReason | None:
        """Record the `failure` of `address`, and select its next IP address or else the next address.

        If none remains, return why the attempt failed.
        """
        assert self.address
        if self._target:
            address_failure = self._target.record_failure(failure)
            if address_failure is None:
                return None
            self._target, failure = None, address_failure
        self._failures[self.address] = failure
        if self._remaining_addresses:
            self.address = self._remaining_addresses[0]
            return None
        self.address = next(iter(self._failures))
        return combine_failures({address: self._failures[address] for address in self._spec.addresses})

    def monitor_peer(self, bind: wire.Bind) -> None:
        """Start to watch the dialled connection, if there is one, now that `bind` has arrived on it."""
        if self._connection and self._target:
            self._bound_ip_addresses[self._target.address] = self._target.ip_address
        if self._connection and self._spec.can_fail_over:
            self._peer_process_id = bind.process
            self._check_silence(self._connection)

    def forget_connection(self) -> None:
        """Stop watching the connection, which has been closed."""
        self._connection = self._peer_process_id = self._unanswered_since = None
        self._timer.cancel()
        self._cancel_probes()

    def _on_timer(self) -> None:
        assert self._connection
        if self._peer_process_id is None:
            self._start_probes()
        else:
            self._check_silence(self._connection)

    def _check_silence(self, connection: PeerConnection) -> None:
        assert connection.heartbeat_interval
        now, received_at = self._context.timers.now(), connection.get_last_input_time()
        if self._unanswered_since is not None and received_at < self._unanswered_since:
            self._start_probes()
            return
        self._cancel_probes()
        self._unanswered_since, self._has_probe_reply = None, False
        echo_due_at = received_at + max(connection.heartbeat_interval / 2, PROBE_INTERVAL)
        if now < echo_due_at:
            self._timer.schedule_at(echo_due_at)
        else:
            self._unanswered_since = now
            connection.send(wire.Heartbeat(0))
            self._timer.schedule_after(PROBE_INTERVAL if len(self._spec.addresses) > 1 else 2 * PROBE_INTERVAL)

    def _start_probes(self) -> None:
        self._timer.schedule_after(PROBE_INTERVAL)
        if self._has_probe_reply:
            return
        # A load balancer's single address leads to the new instance too.
        other_addresses = [address for address in self._spec.addresses if address != self.address]
        for address in other_addresses or self._spec.addresses:
            if address not in self._probes:
                self._probes[address] = AddressProbe(
                    self._context, self._spec, address, self._on_probe_result, MIN_HANDSHAKE_TIMEOUT
                )

    def _on_probe_result(self, probe: AddressProbe, result: wire.Bind | ChannelReason) -> None:
        del self._probes[probe.address]
        if isinstance(result, ChannelReason):
            return
        self._cancel_probes()
        self._has_probe_reply = True
        # The same process at another address means that the connection is slow or broken. Its heartbeats decide.
        if result.process != self._peer_process_id:
            assert self.address
            reason = create_reason(
                ChannelReasonCode.PEER_MOVED, peer=self._spec.peer, old_address=self.address, address=probe.address
            )
            self._failures[self.address] = reason
            self.address, self._target = probe.address, None
            self._bound_ip_addresses[probe.address] = probe.target.ip_address
            self._on_peer_moved(reason)

    def _cancel_probes(self) -> None:
        while self._probes:
            self._probes.popitem()[1].cancel()
