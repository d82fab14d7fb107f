"""The reasons that a node gives for the status of a message.

A reason is created from a code and its parameters, and its text is rendered once, from the code's template. Records
store the code beside the text. Code branches only on the code; the text is for users, and is what peers receive.
"""

from enum import IntEnum
from typing import Final, NamedTuple


class ReasonCode(IntEnum):
    """The kind of a reason. The values are stored, so they never change."""

    #: Text from a consumer, from a peer's receipt, or from a record of store format 1.
    FREE_TEXT = 0
    EXPIRED = 1
    TOO_LATE = 2
    MAY_HAVE_ARRIVED = 3
    CANCELLATION_IN_DOUBT = 4
    CANCELLED = 5
    DELETED = 6
    RETRIED = 7
    MOVED = 8
    RESENT = 9
    SUPERSEDED = 10
    REPLACED = 11
    DUPLICATE = 12
    POSSIBLE_DUPLICATE = 13
    UNAWAITED_REPLY = 14
    DEAD = 15
    DAMAGED = 16
    CORRUPT_CONTENT = 17
    ENVELOPE_MISMATCH = 18
    TOO_LARGE = 19
    TOO_MANY_HOPS = 20
    ID_REUSED = 21
    RESERVED_QUEUE = 22
    ORIGIN_REJECTED = 23
    CONSUMER_DISCONNECTED = 24
    LEASE_EXPIRED = 25
    MAX_ATTEMPTS = 26
    QUEUE_OVERFLOW = 27
    QUEUE_DELETED = 28
    PURGED = 29
    DEAD_LETTERED = 30
    DEAD_LETTER_CYCLE = 31
    PASSED_TO_SUBSCRIPTIONS = 32
    SUPERSEDED_BY = 33


class Reason(NamedTuple):
    """A code, and the text that was rendered from it."""

    code: ReasonCode
    text: str


POSSIBLE_DUPLICATE_TEXT: Final = (
    "possible duplicate: it was sent again after this node had forgotten or lost the ids of its time, "
    "so it may already have been delivered"
)
MAY_HAVE_ARRIVED_SUFFIX: Final = ", but it may have been delivered before a restore or a change of route"

_TEMPLATES: Final = {
    ReasonCode.FREE_TEXT: "{text}",
    ReasonCode.EXPIRED: "expired",
    ReasonCode.TOO_LATE: "too late: it had been sent when it was {cause}",
    ReasonCode.MAY_HAVE_ARRIVED: "{cause}" + MAY_HAVE_ARRIVED_SUFFIX,
    ReasonCode.CANCELLATION_IN_DOUBT: "{cause}, which holds unless the next node turns out to have it already",
    ReasonCode.CANCELLED: "cancelled by {operator}",
    ReasonCode.DELETED: "deleted by {operator}",
    ReasonCode.RETRIED: "retried by {operator}",
    ReasonCode.MOVED: "moved to {destination} by {operator}",
    ReasonCode.RESENT: "resent by {operator}",
    ReasonCode.SUPERSEDED: "superseded",
    ReasonCode.SUPERSEDED_BY: "superseded by {newer_id}",
    ReasonCode.REPLACED: "replaced by an intact copy",
    ReasonCode.DUPLICATE: "duplicate of {original_id}, which has the same dedupe key and body",
    ReasonCode.POSSIBLE_DUPLICATE: POSSIBLE_DUPLICATE_TEXT,
    ReasonCode.UNAWAITED_REPLY: "no requester was waiting for this reply",
    ReasonCode.DEAD: "dead on {node}: {cause}",
    ReasonCode.DAMAGED: "damaged in the store of {node}",
    ReasonCode.CORRUPT_CONTENT: "{error}",
    ReasonCode.ENVELOPE_MISMATCH: "its content does not match its envelope",
    ReasonCode.TOO_LARGE: "too large: {peer} has a max_message_size of {max_message_size:,} bytes",
    ReasonCode.TOO_MANY_HOPS: "too many hops ({max_hops}): the nodes' network files disagree on its route",
    ReasonCode.ID_REUSED: "id reused: {origin} has sent another body under this id",
    ReasonCode.RESERVED_QUEUE: "{node} accepts no messages on the reserved queue {queue}",
    ReasonCode.ORIGIN_REJECTED: "{cause}",
    ReasonCode.CONSUMER_DISCONNECTED: "its consumer disconnected",
    ReasonCode.LEASE_EXPIRED: "its lease of {duration:g}s expired",
    ReasonCode.MAX_ATTEMPTS: "{cause}, {failure_count} times after it was delivered in isolation (max_attempts)",
    ReasonCode.QUEUE_OVERFLOW: "dropped as the oldest message of a full queue ({limits})",
    ReasonCode.QUEUE_DELETED: "discarded with its queue: {cause}",
    ReasonCode.PURGED: "purged by {operator}",
    ReasonCode.DEAD_LETTERED: "published to the dead-letter exchange {exchange!r}; before that: {cause}",
    ReasonCode.DEAD_LETTER_CYCLE: "{cause}, and the dead-letter exchange {exchange!r} would repeat a cycle",
    ReasonCode.PASSED_TO_SUBSCRIPTIONS: "passed to {queues}",
}


def create_reason(code: ReasonCode, **parameters: object) -> Reason:
    """Render the template of `code`. Raises `KeyError` if one of its `parameters` is missing."""
    return Reason(code, _TEMPLATES[code].format(**parameters))


def append_previous_reason(reason: Reason, previous_text: str | None) -> Reason:
    """Return `reason` with the same code, and with `previous_text`, such as a consumer's error, after its text."""
    if not previous_text:
        return reason
    return Reason(reason.code, f"{reason.text}; before that: {previous_text}")
