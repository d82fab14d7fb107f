"""The handlers that read the audit log."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Final

from qmgr.api import ids
from qmgr.api.audit import AuditPage, AuditRecord, ListAudit, RecordCommand
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.config.names import normalize_nfc
from qmgr.errors import BadRequest
from qmgr.store.clock import to_datetime

#: A trace shows this many of a message's latest records.
MAX_TRACED_RECORDS: Final = 20
_ROWS_PER_STEP: Final = 500


def list_records(context: HandlerContext, request: ListAudit, call: Call) -> Generator[None, None, AuditPage]:
    """Return one page of matching records, yielding to other work after each `_ROWS_PER_STEP`."""
    rows = context.audit.rows
    numbers: Iterator[int | None] = rows.iter_numbers(request.before)
    if request.message is not None:
        # The id index is not consulted, since the audit log outlasts it.
        parsed_id = ids.parse_message_id(request.message)
        if parsed_id is None:
            raise BadRequest(f"message={request.message!r} is not a message id. Find one with: qmgr trace KEY")
        numbers = rows.iter_message_numbers(*parsed_id, request.before)
    records: list[AuditRecord] = []
    for row_count, number in enumerate(numbers, 1):
        record = None if number is None else _get_record(context, number)
        if record and _matches_filters(record, request):
            if len(records) == request.limit:
                return AuditPage(records, records[-1].number)
            records.append(record)
        if row_count % _ROWS_PER_STEP == 0:
            yield
            if call.session.is_ended:
                break
    return AuditPage(records, None)


def record_command(context: HandlerContext, request: RecordCommand, call: Call) -> None:
    """Do nothing: the broker records the request, as it does every operator's."""


def list_message_records(context: HandlerContext, batch_id: bytes, index: int) -> list[AuditRecord]:
    """Return the latest `MAX_TRACED_RECORDS` actions that changed one message, oldest first."""
    numbers = islice(filter(None, context.audit.rows.iter_message_numbers(batch_id, index)), MAX_TRACED_RECORDS)
    return [record for number in sorted(numbers) if (record := _get_record(context, number))]


def _get_record(context: HandlerContext, number: int) -> AuditRecord | None:
    action = context.audit.rows.get_action(number)
    if action is None:
        return None
    return AuditRecord(
        number=number,
        at=to_datetime(action.at),
        node=context.name,
        who=action.who,
        interface=action.interface,
        from_node=action.from_node,
        action=action.action,
        detail=action.detail,
        outcome=action.outcome,
    )


def _matches_filters(record: AuditRecord, request: ListAudit) -> bool:
    if (request.since and record.at < request.since) or (request.until and record.at >= request.until):
        return False
    all_text = f"{record.who} {record.interface} {record.from_node} {record.action} {record.detail} {record.outcome}"
    filters = (request.who, record.who), (request.action, record.action), (request.text, all_text)
    return all(part is None or normalize_nfc(part).casefold() in text.casefold() for part, text in filters)
