"""Why a channel is in its state, why a connection closed, or why a bind was rejected.

A reason is a code and its parameters, and its text is rendered from the code's template. Code branches only on the
code. The wire carries the text alone, so text that comes from a peer is a parameter of a local reason.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Final


class ChannelReasonCode(StrEnum):
    """The kind of a reason. The values appear in `ChannelInfo.reason_code`, so they never change."""

    NOT_NEEDED = auto()
    AWAITING_PEER = auto()

    MESSAGES_PENDING = auto()
    RESTORE_CHECK = auto()
    REQUIRED_BY_CONFIG = auto()
    CONFIG_RELOADED = auto()
    RETRY_DUE = auto()
    PEER_STARTED = auto()
    PEER_CONNECTED = auto()
    CALLBACK_REQUESTED = auto()
    STARTED_BY_OPERATOR = auto()
    RESET_BY_OPERATOR = auto()

    AWAITING_SLOT = auto()
    CONNECTING = auto()
    AWAITING_BIND = auto()
    AWAITING_CALLBACK = auto()
    AWAITING_PEER_SLOT = auto()
    EXCHANGING_POSITIONS = auto()
    CONNECTED = auto()
    SUBQUEUES_BLOCKED = auto()

    IDLE = auto()
    SLOT_YIELDED = auto()
    REPLACED = auto()
    RECONNECT_REQUESTED = auto()
    CLOSE_REQUESTED = auto()
    CLOSED_BY_PEER = auto()
    REPLAY_REQUESTED = auto()
    MAX_MESSAGE_SIZE_CHANGED = auto()
    CONNECTION_SETTINGS_CHANGED = auto()
    CERTIFICATE_RENEWED = auto()
    DEFINITION_CHANGED = auto()
    DEFINITION_REMOVED = auto()
    SHUTTING_DOWN = auto()
    STOPPED_BY_OPERATOR = auto()

    TRANSPORT_FAILED = auto()
    HANDSHAKE_TIMEOUT = auto()
    HEARTBEAT_TIMEOUT = auto()
    CALLBACK_TIMEOUT = auto()
    PEER_MOVED = auto()
    PROTOCOL_ERROR = auto()
    CLOSED_BEFORE_BIND = auto()
    RETRY_LIMIT_REACHED = auto()

    #: The peer rejected this node's bind, so it is running.
    REJECTED_BY_PEER = auto()
    #: This node rejected the peer's bind, so the peer is running.
    PEER_REJECTED = auto()
    AUTHENTICATION_FAILED = auto()
    UNSUPPORTED_VERSION = auto()
    WRONG_NODE = auto()
    WRONG_PEER = auto()
    UNKNOWN_CHANNEL = auto()
    CHANNEL_NAME_MISMATCH = auto()
    TYPE_MISMATCH = auto()
    DUPLICATE_NODE = auto()
    CHANNEL_STOPPED = auto()


_TEMPLATES: Final = {
    ChannelReasonCode.NOT_NEEDED: "not needed yet",
    ChannelReasonCode.AWAITING_PEER: "waiting for {peer} to call",
    ChannelReasonCode.MESSAGES_PENDING: "messages are waiting",
    ChannelReasonCode.RESTORE_CHECK: "checking that {peer} still has every confirmed message",
    ChannelReasonCode.REQUIRED_BY_CONFIG: "the network file needs it",
    ChannelReasonCode.CONFIG_RELOADED: "the configuration was reloaded",
    ChannelReasonCode.RETRY_DUE: "attempt {attempt}",
    ChannelReasonCode.PEER_STARTED: "{peer} has started",
    ChannelReasonCode.PEER_CONNECTED: "{peer} connected from {address}",
    ChannelReasonCode.CALLBACK_REQUESTED: "{peer} asked to be called back",
    ChannelReasonCode.STARTED_BY_OPERATOR: "started by {operator}",
    ChannelReasonCode.RESET_BY_OPERATOR: "reset by {operator}",
    ChannelReasonCode.AWAITING_SLOT: "waiting for an active-channel slot",
    ChannelReasonCode.CONNECTING: "connecting to {address}",
    ChannelReasonCode.AWAITING_BIND: "waiting for {peer} to reply to the request",
    ChannelReasonCode.AWAITING_CALLBACK: "waiting for {peer} to call back",
    ChannelReasonCode.AWAITING_PEER_SLOT: "waiting for {peer} to have an active-channel slot free",
    ChannelReasonCode.EXCHANGING_POSITIONS: "exchanging positions with {peer}",
    ChannelReasonCode.CONNECTED: "connected to {peer}",
    ChannelReasonCode.SUBQUEUES_BLOCKED: "{peer_text}",
    ChannelReasonCode.IDLE: "idle for {idle_timeout:g}s (disconnect_after)",
    ChannelReasonCode.SLOT_YIELDED: "yielded its slot to a waiting channel",
    ChannelReasonCode.REPLACED: "replaced by a new connection from {peer}",
    ChannelReasonCode.RECONNECT_REQUESTED: "{peer} requested a new connection",
    ChannelReasonCode.CLOSE_REQUESTED: "{peer} requested a close: {peer_text}",
    ChannelReasonCode.CLOSED_BY_PEER: "{peer} closed the connection: {peer_text}",
    ChannelReasonCode.REPLAY_REQUESTED: "{operator} requested a replay",
    ChannelReasonCode.MAX_MESSAGE_SIZE_CHANGED: "max_message_size changed on {node}",
    ChannelReasonCode.CONNECTION_SETTINGS_CHANGED: "a pushed file changed how this node is reached",
    ChannelReasonCode.CERTIFICATE_RENEWED: "reconnecting with a renewed certificate",
    ChannelReasonCode.DEFINITION_CHANGED: "its definition changed",
    ChannelReasonCode.DEFINITION_REMOVED: "it was removed from the network file",
    ChannelReasonCode.SHUTTING_DOWN: "{node} is shutting down",
    ChannelReasonCode.STOPPED_BY_OPERATOR: "{stored_text}",
    ChannelReasonCode.TRANSPORT_FAILED: "{error}",
    ChannelReasonCode.HANDSHAKE_TIMEOUT: "no reply within {timeout:g}s",
    ChannelReasonCode.HEARTBEAT_TIMEOUT: "no data received for {count} heartbeats of {interval:g}s",
    ChannelReasonCode.CALLBACK_TIMEOUT: "{peer} did not call back",
    ChannelReasonCode.PEER_MOVED: "the connection to {old_address} was silent, and {peer} replied at {address}",
    ChannelReasonCode.PROTOCOL_ERROR: "the peer sent {error}",
    ChannelReasonCode.CLOSED_BEFORE_BIND: "it closed the connection: {peer_text}",
    ChannelReasonCode.RETRY_LIMIT_REACHED: "reached retry_limit = {retry_limit}: {cause}",
    ChannelReasonCode.REJECTED_BY_PEER: "{peer} refused: {peer_text}",
    ChannelReasonCode.PEER_REJECTED: "refused {peer}: {cause}",
    ChannelReasonCode.AUTHENTICATION_FAILED: "{error}",
    ChannelReasonCode.UNSUPPORTED_VERSION: (
        "{peer} uses protocol version {version}, and {node} requires {oldest_version} or later"
    ),
    ChannelReasonCode.WRONG_NODE: "{peer} dialled {expected_node}, but the node at this address is {node}",
    ChannelReasonCode.WRONG_PEER: "on {node}, channel {channel} is paired with {expected_peer}, not with {peer}",
    ChannelReasonCode.UNKNOWN_CHANNEL: "{node} has no channel named {channel}: nor any for {peer}",
    ChannelReasonCode.CHANNEL_NAME_MISMATCH: (
        "{node} has no channel named {channel}: its channel is named {expected_channel}"
    ),
    ChannelReasonCode.TYPE_MISMATCH: (
        "channel {channel} has type {local_type} on {node} and type {peer_type} on {peer}, and those do not pair"
    ),
    ChannelReasonCode.DUPLICATE_NODE: ("two live nodes are named {peer}: one is a clone. Stop one, or rename it"),
    ChannelReasonCode.CHANNEL_STOPPED: "{channel} is stopped on {node} ({cause})",
}

#: The failures that say nothing about the node at an address.
_UNREACHABLE_CODES: Final = (
    ChannelReasonCode.TRANSPORT_FAILED,
    ChannelReasonCode.HANDSHAKE_TIMEOUT,
    ChannelReasonCode.PEER_MOVED,
)


@dataclass(frozen=True, slots=True)
class ChannelReason:
    """A code and its parameters. `str()` renders the text."""

    code: ChannelReasonCode
    parameters: Mapping[str, object]
    #: Why the previous attempt failed, if this reason describes a step of the next attempt.
    last_failure: "ChannelReason | None" = None
    #: The failure of each address, if several were dialled. They replace the text of `code`.
    address_failures: "tuple[tuple[str, ChannelReason], ...]" = ()

    def __str__(self) -> str:
        if self.address_failures:
            texts = {address: str(failure) for address, failure in self.address_failures}
            return "; ".join(text if address in text else f"{address}: {text}" for address, text in texts.items())
        text = _TEMPLATES[self.code].format_map(self.parameters)
        return f"{text}; the last attempt failed: {self.last_failure}" if self.last_failure else text


def create_reason(code: ChannelReasonCode, **parameters: object) -> ChannelReason:
    """Return a reason with the `parameters` that the template of `code` names."""
    return ChannelReason(code, parameters)


def combine_failures(failures: Mapping[str, ChannelReason]) -> ChannelReason:
    """Return one reason that names the failure of each address. Its code is that of a rejection, if there is one."""
    main_failure = min(failures.values(), key=lambda failure: failure.code in _UNREACHABLE_CODES)
    return replace(main_failure, address_failures=tuple(failures.items())) if len(failures) > 1 else main_failure
