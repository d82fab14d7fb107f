"""Recognizes a resent transaction.

The id index recognizes each resent put by its batch id. A resent settlement is recognized by its outcome, which a later
delivery of a retried message replaces. A transaction with settlements therefore gets a record of its own in the index.
"""

from xxhash import xxh3_64_digest

from qmgr.api import ids
from qmgr.api.messaging import Transaction
from qmgr.broker.context import HandlerContext
from qmgr.errors import BadRequest, IdReused
from qmgr.store.index_records import BatchRecord
from qmgr.store.subqueues import encode_record


def create_record(context: HandlerContext, request: Transaction) -> BatchRecord | None:
    """Return the record to save under `request.id` at the commit, or None if it needs none. Raises `BadRequest`."""
    if request.id is None or not request.settlements:
        return None
    batch_ids = [batch.id for put in request.puts for batch in put.batches]
    if request.id[14:] != bytes(2) or request.id in batch_ids:
        raise BadRequest(f"Invalid transaction id {request.id.hex()}: it must be a batch id that no put has.")
    checksum = xxh3_64_digest(encode_record((request.settlements, batch_ids)))
    # It has no messages, so no trace shows it.
    record = BatchRecord(checksum, 0, context.name, context.store.clock.get_wall_time(), [], target_digest=checksum)
    record.queue = f"{request.settlements[0].queue}@{context.name}"
    return record


def is_committed(context: HandlerContext, request: Transaction, record: BatchRecord) -> bool:
    """Return whether the index has `record`, from `create_record`. Raises `IdReused` if it has another."""
    assert request.id
    stored_record = context.store.index.find_record(request.id)
    if stored_record and stored_record.checksum != record.checksum:
        raise IdReused(
            f"The id {ids.format_message_id(request.id, 0)} already identifies a message or another transaction, so "
            "this transaction was not applied."
        )
    return stored_record is not None
