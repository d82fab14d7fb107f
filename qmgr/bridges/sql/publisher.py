"""Turns outbox rows into publications and registrations."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any, Final, cast

import msgspec

from qmgr.api import ids
from qmgr.api.fields import Fields
from qmgr.bridges.publishing import publish_inputs
from qmgr.bridges.sql.outbox_table import CONFIG_ERROR_PREFIX, OutboxRow
from qmgr.bridges.sql.requests import PublishReply, PublishRows
from qmgr.client.prepared import PreparedRequest, compute_registration_key
from qmgr.client.targets import TargetOptions, replace_expiry, validate_target
from qmgr.client.transaction import TransactionBuilder
from qmgr.config.names import normalize_nfc
from qmgr.errors import BadRequest, DedupeConflict, QmgrError, TooLarge

_get_target_values: Final = attrgetter("message_class", "is_registration", "recipient", "priority", "expiry")
_decode_json_object: Final = msgspec.json.Decoder(dict[str, Any] | None).decode


class NodeReloaded(Exception):
    """The node has applied a network file since `RowPublisher.reload_count`. Set-aside rows may now go first."""


class RowPublisher:
    """Publishes rows as `system`. `send_request` sends a request to the node, and returns its reply."""

    def __init__(self, system: str, send_request: Callable[[PreparedRequest], object]) -> None:
        self._system = system
        self._send_request = send_request
        #: See `PublishRows.reload_count`.
        self.reload_count = 0

    def publish_rows(self, rows: list[OutboxRow]) -> list[OutboxRow]:
        """Publish `rows` in order, or as many of the first as the node has capacity for, and return those.

        It sets the `error` of each row that cannot be published. Raises one of `CAPACITY_ERRORS` if no row fits, and
        `NodeReloaded`.
        """
        return rows[: publish_inputs(rows, self._commit_rows, _reject_row)]

    def _commit_rows(self, rows: list[OutboxRow]) -> None:
        while not self._try_publish(rows):
            pass

    def _try_publish(self, rows: list[OutboxRow]) -> bool:
        """Store the valid rows in one commit. If the node rejects targets, set their rows' errors and return False."""
        builder = TransactionBuilder()
        rows_by_message_id: dict[str, OutboxRow] = {}
        # SQLite's 1 and 1.0 are equal, but only one is a valid priority.
        build_target = lru_cache(maxsize=None, typed=True)(self._build_target)
        for row in rows:
            if row.error is None:
                try:
                    target_options = build_target(*_get_target_values(row))
                    body, fields = _build_message(row)
                    rows_by_message_id[builder.add_message(target_options, body, fields)] = row
                except (BadRequest, TooLarge) as error:
                    row.error = str(error)
        puts = builder.prepare_request([]).puts
        if not puts:
            return True
        for put in puts:
            put.request.skip_conflicts = True
        request = PublishRows([put.request for put in puts], self.reload_count)
        reply = cast(PublishReply, self._send_request(PreparedRequest(request, puts)))
        if reply.is_stale:
            raise NodeReloaded
        if reply.rejected_targets:
            reasons = {
                msgspec.structs.replace(target, expiry=None): CONFIG_ERROR_PREFIX + text
                for target, text in reply.rejected_targets
            }
            for row in rows_by_message_id.values():
                row.error = reasons.get(validate_target(replace_expiry(build_target(*_get_target_values(row)), None)))
            return False
        for put_request, put_reply in zip(request.puts, reply.put_replies, strict=True):
            for conflict in put_reply.conflicts:
                message_id = ids.format_message_id(put_request.batches[conflict.batch].id, conflict.index)
                rows_by_message_id[message_id].error = str(conflict.to_error())
        return True

    def _build_target(
        self, message_class: Any, is_registration: Any, recipient: Any, priority: Any, expiry: Any
    ) -> TargetOptions:
        if type(message_class) is not str or not message_class:
            raise BadRequest(f"Invalid message_class={message_class!r:.60}: it must be text that is not empty.")
        if is_registration not in (None, False, True):
            raise BadRequest(f"Invalid is_registration={is_registration!r:.60}: it must be true or false.")
        recipients: tuple[str, ...] = ()
        if recipient is not None:
            if type(recipient) is not str or is_registration:
                raise BadRequest(f"Invalid recipient={recipient!r:.60}: a publication may have one name.")
            recipients = (normalize_nfc(recipient),)
        for name, value in (("priority", priority), ("expiry", expiry)):
            if value is not None and not isinstance(value, (int, float)):
                raise BadRequest(f"Invalid {name}={value!r:.60}: it must be a number.")
        return TargetOptions(None, message_class, self._system, recipients, priority, expiry, bool(is_registration))


def _reject_row(row: OutboxRow, error: QmgrError) -> None:
    row.error = str(error) if isinstance(error, (DedupeConflict, TooLarge)) else f"{CONFIG_ERROR_PREFIX}{error}"


def _build_message(row: OutboxRow) -> tuple[bytes, Fields]:
    if row.dedupe_key is None:
        raise BadRequest("The dedupe_key is NULL. Leave that column to its random default.")
    if row.body is None:
        raise BadRequest("The body is NULL. Use an empty value for a message without a body.")
    body = row.body.encode() if type(row.body) is str else row.body
    # A column may have the type uuid or an integer type.
    fields: Fields = {"dedupe_key": row.dedupe_key if type(row.dedupe_key) is str else _convert_label(row.dedupe_key)}
    if row.ordering_key is not None:
        fields["key"] = _convert_label(row.ordering_key)
    elif row.is_registration and type(body) is bytes:
        fields["key"] = compute_registration_key(row.message_class, body)
    if row.headers is not None and (headers := _decode_json("headers", row.headers)):
        fields["headers"] = headers
    if row.properties is not None and (properties := _decode_json("properties", row.properties)):
        fields["properties"] = properties
        if properties.get("timestamp") is not None:
            properties["timestamp"] = _convert_time("timestamp", properties["timestamp"])
    if row.correlation_id is not None:
        fields["correlation_id"] = _convert_label(row.correlation_id)
    if row.reply_to is not None:
        fields["reply_to"] = row.reply_to
    if row.deliver_at is not None:
        fields["deliver_at"] = _convert_time("deliver_at", row.deliver_at)
    return body, fields


def _convert_label(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _decode_json(column: str, text: str | bytes) -> dict[str, Any] | None:
    """Return the object in `text`, or None for JSON's null, which an ORM may write in place of NULL."""
    try:
        values: dict[str, Any] | None = _decode_json_object(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
        raise BadRequest(f"The column {column} must hold a JSON object: {error}.") from None
    return values


def _convert_time(name: str, value: Any) -> datetime:
    """Return `value`, a datetime or ISO 8601 text, with a time zone. The default is UTC."""
    try:
        time = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise BadRequest(f"Invalid {name}={value!r:.60}: it must be a time, such as 2027-01-31 08:00:00.") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
