"""The state and services that all the channels of one node share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Final, NamedTuple, Protocol

from qmgr_channels import wire
from qmgr_channels.connection import HANDSHAKE_TIMEOUT, MAX_MISSED_HEARTBEATS, ConnectionOwner, PeerConnection
from qmgr_channels.dial_target import DialTarget
from qmgr_channels.envelope import SUPPORTED_FEATURES
from qmgr_channels.input_scheduler import InputScheduler
from qmgr_channels.interfaces import Inbound, Outbound
from qmgr_channels.linger import LoadMonitor
from qmgr_channels.output_buffer import OutputBuffers
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.slots import SlotScheduler
from qmgr_channels.spec import ChannelSpec, ChannelType
from qmgr_channels.states import State
from qmgr_channels.timers import Timers

#: Each valid combination of a sending type and a receiving type.
VALID_TYPE_PAIRS: Final = {
    (ChannelType.SENDER, ChannelType.RECEIVER),
    (ChannelType.SERVER, ChannelType.RECEIVER),
    (ChannelType.SERVER, ChannelType.REQUESTER),
    (ChannelType.SENDER, ChannelType.REQUESTER),
}
#: In seconds. A handshake takes several round trips, however short the heartbeat interval is.
MIN_HANDSHAKE_TIMEOUT: Final = 5.0


class Transition(NamedTuple):
    """A channel's change to `state`, with its monotonic time and the text of its reason."""

    at: float
    state: State
    reason: str


class Host(Protocol):
    """The interface through which channels use their node."""

    def get_outbound(self, peer: str) -> Outbound:
        """Return the transmission queue to `peer`."""

    def get_inbound(self, peer: str) -> Inbound:
        """Return the store for messages from `peer`."""

    def dial_peer(self, connection: PeerConnection, peer: str, address: str) -> None:
        """Resolve `address` and start connecting. Later, call `handle_connect` or `handle_disconnect`.

        A host that resolves names or uses a proxy records that in `connection.target`.
        """

    def record_transition(self, channel: str, transition: Transition) -> None:
        """Record that the channel named `channel` has changed state."""

    def record_rejection(self, client: str, reason: str) -> None:
        """Record that an incoming connection was rejected. `client` is a node's name or an address."""

    def record_bind(self, channel: str, bind: wire.Bind) -> None:
        """Record that the ends of `channel` have exchanged binds. `bind` is the peer's."""

    def record_stopped_bind(self, channel: str, bind: wire.Bind) -> None:
        """Record that the peer's `bind` is rejected because this end of `channel` is stopped."""

    def record_disconnect(self, channel: str, reason: ChannelReason, *, is_idle_close: bool) -> None:
        """Record that the connection of `channel`, or its attempt to connect, is about to end for `reason`."""

    def list_stops(self, peer: str) -> list[wire.StopNotice]:
        """Return a notice for each channel to or from `peer` that is stopped on this node."""

    def accept_peer_stops(self, peer: str, notices: list[wire.StopNotice]) -> None:
        """Accept the authenticated `peer`'s list of the channels to and from this node that are stopped there."""

    def get_confirmed_time(self) -> wire.TimeInterval | None:
        """Return the bounds of the current time, or None if the wall clock is its only source."""

    def accept_peer_time(self, peer: str, sent_time: wire.TimeInterval, max_delay: float) -> None:
        """Accept the confirmed time that the authenticated `peer` sent at most `max_delay` seconds ago."""


@dataclass(eq=False)
class ChannelContext:
    """A node's identity, timers, output buffers and active-channel slots, as its channels use them."""

    node: str
    #: Random for each run of the daemon.
    process_id: int
    host: Host
    timers: Timers
    output_buffers: OutputBuffers
    random: Random
    max_message_size: int = 0
    #: The ordered set of callbacks that `Initiator.run_pending_tasks` runs next.
    pending_tasks: dict[Callable[[], None], None] = field(default_factory=dict)
    load: LoadMonitor = field(default_factory=LoadMonitor)
    slots: SlotScheduler = field(init=False)
    input_scheduler: InputScheduler = field(init=False)

    def __post_init__(self) -> None:
        self.slots = SlotScheduler(self.timers)
        self.input_scheduler = InputScheduler(self.timers)

    def dial_peer(
        self, owner: ConnectionOwner, spec: ChannelSpec, target: DialTarget, timeout: float | None = None
    ) -> PeerConnection:
        """Start connecting to `spec.peer` at `target`, and return the connection. Its events go to `owner`.

        `timeout` replaces the channel's handshake timeout.
        """
        timeout = timeout or self.get_handshake_timeout(spec)
        connection = PeerConnection(owner, self.timers, self.output_buffers, self.input_scheduler, timeout, target)
        self.host.dial_peer(connection, spec.peer, target.address)
        return connection

    def get_handshake_timeout(self, spec: ChannelSpec) -> float:
        """Return how many seconds the channel waits for its peer's bind."""
        return min(max(MAX_MISSED_HEARTBEATS * spec.settings.heartbeat, MIN_HANDSHAKE_TIMEOUT), HANDSHAKE_TIMEOUT)

    def create_bind(self, spec: ChannelSpec, *, ping: bool = False) -> wire.Bind:
        """Return this node's bind for the channel `spec`."""
        return wire.Bind(
            version=wire.VERSION,
            channel=spec.name,
            type=spec.type,
            node=self.node,
            to=spec.peer,
            process=self.process_id,
            heartbeat=spec.settings.heartbeat,
            max_message_size=self.max_message_size,
            ping=ping,
            time=self.host.get_confirmed_time(),
            accepts_mixed_batches=True,
            features=SUPPORTED_FEATURES,
            stops=self.host.list_stops(spec.peer),
        )

    def find_bind_mismatch(self, spec: ChannelSpec, bind: wire.Bind) -> ChannelReason | None:
        """Return why the peer's `bind` is incompatible with the local end `spec`, or None if it is compatible."""
        names = {"node": self.node, "peer": bind.node, "channel": spec.name}
        if bind.version < wire.OLDEST_VERSION:
            return create_reason(
                ChannelReasonCode.UNSUPPORTED_VERSION, version=bind.version, oldest_version=wire.OLDEST_VERSION, **names
            )
        if (bind.node, bind.channel) != (spec.peer, spec.name):
            return create_reason(ChannelReasonCode.WRONG_PEER, expected_peer=spec.peer, **names)
        if (spec.type, bind.type) not in VALID_TYPE_PAIRS and (bind.type, spec.type) not in VALID_TYPE_PAIRS:
            return create_reason(ChannelReasonCode.TYPE_MISMATCH, local_type=spec.type, peer_type=bind.type, **names)
        return None
