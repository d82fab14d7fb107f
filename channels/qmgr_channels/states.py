"""The channel state machine, as a transition table."""

from enum import StrEnum
from typing import Final


class State(StrEnum):
    """The state of one end of a channel."""

    INACTIVE = "inactive"
    INITIALIZING = "initializing"
    STARTING = "starting"
    BINDING = "binding"
    REQUESTING = "requesting"
    RUNNING = "running"
    PAUSED = "paused"
    RETRYING = "retrying"
    STOPPING = "stopping"
    STOPPED = "stopped"


class Event(StrEnum):
    """The cause of a state change. Each value labels an edge of the diagram."""

    NEEDED = "needed"
    PEER_CONNECTED = "peer calls"
    PREPARED = "prepared"
    SLOT_GRANTED = "slot granted"
    REQUESTED = "request sent"
    BOUND = "bound"
    ALL_SUBQUEUES_BLOCKED = "all subqueues blocked"
    SUBQUEUE_UNBLOCKED = "subqueue unblocked"
    CLOSE = "stop, idle or error"
    CLOSED = "closed"
    RETRY = "closed, to retry"
    RETRY_DUE = "retry due"
    STOP = "stop"
    START = "start"


TRANSITIONS: Final = {
    (State.INACTIVE, Event.NEEDED): State.INITIALIZING,
    (State.INACTIVE, Event.PEER_CONNECTED): State.INITIALIZING,
    (State.INACTIVE, Event.STOP): State.STOPPED,
    (State.INITIALIZING, Event.PREPARED): State.STARTING,
    (State.STARTING, Event.SLOT_GRANTED): State.BINDING,
    (State.STARTING, Event.CLOSE): State.STOPPING,
    (State.BINDING, Event.REQUESTED): State.REQUESTING,
    (State.BINDING, Event.BOUND): State.RUNNING,
    (State.BINDING, Event.CLOSE): State.STOPPING,
    (State.REQUESTING, Event.PEER_CONNECTED): State.BINDING,
    (State.REQUESTING, Event.BOUND): State.RUNNING,
    (State.REQUESTING, Event.CLOSE): State.STOPPING,
    (State.RUNNING, Event.ALL_SUBQUEUES_BLOCKED): State.PAUSED,
    (State.RUNNING, Event.CLOSE): State.STOPPING,
    (State.PAUSED, Event.SUBQUEUE_UNBLOCKED): State.RUNNING,
    (State.PAUSED, Event.CLOSE): State.STOPPING,
    (State.STOPPING, Event.CLOSED): State.INACTIVE,
    (State.STOPPING, Event.RETRY): State.RETRYING,
    (State.STOPPING, Event.STOP): State.STOPPED,
    (State.RETRYING, Event.RETRY_DUE): State.INITIALIZING,
    (State.RETRYING, Event.PEER_CONNECTED): State.INITIALIZING,
    (State.RETRYING, Event.STOP): State.STOPPED,
    (State.STOPPED, Event.START): State.INACTIVE,
}


def render_diagram() -> str:
    """Return `TRANSITIONS` as a Mermaid state diagram."""
    lines = ["stateDiagram-v2", f"    [*] --> {State.INACTIVE}"]
    lines += [f"    {state} --> {target}: {event}" for (state, event), target in TRANSITIONS.items()]
    return "\n".join(lines)
