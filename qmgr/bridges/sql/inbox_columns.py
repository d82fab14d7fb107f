"""Converts messages to the values of an inbox table's columns, one delivery at a time."""

from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, Final

import msgspec

from qmgr.api.properties import NO_PROPERTIES
from qmgr.bridges.sql.database import Columns, TableLayout
from qmgr.client.message import Message
from qmgr.errors import TooLarge

#: Consecutive messages of one delivery. It is not empty.
Run = list[Message]
_RunReader = Callable[[Run], Iterable[Any]]


def build_columns(runs: list[Run], layout: TableLayout, max_body_size: int) -> Columns:
    """Return the rows of the messages of `runs`. Raises `TooLarge`, `Corrupt`, or `UnicodeError` for a text body."""
    columns = {
        key: list(chain.from_iterable(map(_READERS[key], runs))) for key in layout.column_keys if key in _READERS
    }
    if (size := max(map(len, columns["body"]))) > max_body_size:
        raise TooLarge(f"its body has {size:,} bytes, and the database accepts {max_body_size:,}")
    if not layout.is_body_binary:
        columns["body"] = [body.decode() for body in columns["body"]]
    return columns


def _create_envelope_reader(name: str) -> _RunReader:
    """Return a reader of the attribute `name`, which only the messages of a mixed batch do not share."""
    get_value = attrgetter(name)
    return lambda run: (
        map(get_value, run) if run[0].received.delivery.envelope.parts else repeat(get_value(run[0]), len(run))
    )


def _create_label_reader(segment_field: str) -> _RunReader:
    def read_labels(run: Run) -> Iterable[str | None]:
        labels = getattr(run[0].received.segment, segment_field)
        return [labels[message.index] for message in run] if labels else repeat(None, len(run))

    return read_labels


def _read_headers(run: Run) -> Iterable[str | None]:
    segment = run[0].received.segment
    # The headers of an AMQP message are stored with its properties.
    if not segment.headers and not segment.properties:
        return repeat(None, len(run))
    return [msgspec.json.encode(message.headers).decode() if message.headers else None for message in run]


def _read_properties(run: Run) -> Iterable[str | None]:
    if not run[0].received.segment.properties:
        return repeat(None, len(run))
    return [
        None if message.properties == NO_PROPERTIES else msgspec.json.encode(message.properties).decode()
        for message in run
    ]


#: By column: the function that returns its values. The database fills the other columns.
_READERS: Final[dict[str, _RunReader]] = {
    "message_id": lambda run: [message.id for message in run],
    "message_class": _create_envelope_reader("message_class"),
    "source": _create_envelope_reader("source"),
    "destination": _create_envelope_reader("queue"),
    "ordering_key": _create_label_reader("keys"),
    "dedupe_key": _create_label_reader("dedupe_keys"),
    "correlation_id": _create_label_reader("correlation_ids"),
    "reply_to": _create_label_reader("reply_to"),
    "headers": _read_headers,
    "properties": _read_properties,
    "body": lambda run: [message.body for message in run],
}
