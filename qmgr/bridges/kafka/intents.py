"""The requests with which a destination stores its intent, and their handlers in the daemon.

Kafka and the node cannot commit together. Before a transaction commits, the destination therefore stores its *intent*:
the ids of its messages, and a random token that the transaction also writes to Kafka. After a crash, that token shows
whether the messages must be written again or only acked.
"""

from collections.abc import Generator
from typing import Final

import msgspec

from qmgr.api import ids
from qmgr.api.request import Request
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.session import Call
from qmgr.errors import InUse
from qmgr.store.incidents import Incident
from qmgr.store.key_value import KeyValueTable

_BATCHES_PER_STEP: Final = 200


class Intent(msgspec.Struct, frozen=True, array_like=True):
    """What a destination has written, or may have written, without acking it."""

    #: The token of the last transaction that is known to have committed. It is None only while none is pending.
    committed_token: int | None = None
    #: The messages of committed transactions that may still be in the inbox.
    written_ids: list[str] = []
    #: The token and the messages of the transaction that may have committed since.
    pending_token: int | None = None
    pending_ids: list[str] = []


class ClaimIntent(Request[Intent]):
    """Returns the intent of `transactional_id`, and makes the process with the token `owner` its only writer."""

    access = "use"
    transactional_id: str
    owner: int


class SaveIntent(Request[None]):
    """Replaces the intent. Raises `InUse` if another process has claimed it since `owner` did."""

    access = "use"
    transactional_id: str
    owner: int
    intent: Intent
    #: Stored in the same commit.
    incident: Incident | None = None


class FilterWaitingIds(Request[list[str]]):
    """Returns those of `message_ids` that the local queue `queue` has, with any status."""

    access = "use"
    queue: str
    message_ids: list[str]


def _claim_intent(context: HandlerContext, request: ClaimIntent, call: Call) -> Intent:
    _open_owners(context).put(request.transactional_id, request.owner)
    return _open_intents(context).get(request.transactional_id) or Intent()


def _save_intent(context: HandlerContext, request: SaveIntent, call: Call) -> None:
    if _open_owners(context).get(request.transactional_id) != request.owner:
        raise InUse("another process of this destination has replaced it")
    _open_intents(context).put(request.transactional_id, request.intent)
    if request.incident:
        context.store.incidents.add_incident(request.incident)


def _filter_waiting_ids(
    context: HandlerContext, request: FilterWaitingIds, call: Call
) -> Generator[None, None, list[str]]:
    indexes_by_batch: dict[bytes, list[int]] = {}
    for batch_id, index in filter(None, map(ids.parse_message_id, request.message_ids)):
        indexes_by_batch.setdefault(batch_id, []).append(index)
    waiting_ids = []
    for batch_count, (batch_id, indexes) in enumerate(indexes_by_batch.items(), 1):
        waiting_mask = 0
        for subqueue, _, mask in context.queues.find_entries(batch_id):
            if subqueue.state.queue == request.queue and not subqueue.state.send_state:
                waiting_mask |= mask
        waiting_ids += [ids.format_message_id(batch_id, index) for index in indexes if waiting_mask >> index & 1]
        if batch_count % _BATCHES_PER_STEP == 0:
            yield
    return waiting_ids


def _open_owners(context: HandlerContext) -> KeyValueTable[int]:
    return KeyValueTable(context.store.db, "kafka intent owners", int)


def _open_intents(context: HandlerContext) -> KeyValueTable[Intent]:
    return KeyValueTable(context.store.db, "kafka intents", Intent)


HANDLERS: Final[HandlerTable] = {
    ClaimIntent: _claim_intent,
    SaveIntent: _save_intent,
    FilterWaitingIds: _filter_waiting_ids,
}
