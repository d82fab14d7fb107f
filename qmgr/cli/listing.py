"""Prints stored messages, for `queue browse`, `message list` and `message show`."""

import codecs
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import click
import msgspec

from qmgr.api import headers
from qmgr.api.limits import MAX_INLINE
from qmgr.api.operating import ListMessages, build_list_request
from qmgr.api.properties import select_set_properties
from qmgr.api.reports import MessageInfo
from qmgr.cli import context
from qmgr.cli.message_output import build_body_field
from qmgr.cli.output import (
    escape_multiline_text,
    format_count,
    format_json,
    format_time_since,
    format_timestamp,
    print_json,
    print_line,
    write_stdout,
)
from qmgr.cli.progress import Progress
from qmgr.cli.tables import print_fields, print_table
from qmgr.config.units import format_size

PAGE_SIZE: Final = 1000
PREVIEW_BYTES: Final = 48

limit_option: Final = click.option(
    "--limit",
    type=click.IntRange(0),
    default=100,
    metavar="N",
    help="Show at most N messages; 0 for all. Default: 100.",
)


def print_messages(request: ListMessages, limit: int, as_json: bool, *, bodies: bool) -> None:
    """Print up to `limit` messages, or all if it is 0. Only one page is in memory at a time."""
    if bodies:
        request = msgspec.structs.replace(request, body_bytes=MAX_INLINE if as_json else PREVIEW_BYTES)
    headings = ["ID", "STATUS", "AGE", "PRI", "SIZE", "CLASS", "FROM", "TO", "TRIES", "REASON", "BODY"]
    printed_count = print_pages(
        _iter_pages(build_list_request(request), limit or sys.maxsize),
        lambda page: print_table(headings, (_build_row(message, bodies) for message in page)),
        as_json,
        bodies=bodies,
    )
    if not as_json and not printed_count:
        is_filtered = request.status or request.message_class or request.selector or request.contains
        print_line(f"{request.queue} has no {'such ' if is_filtered else ''}messages.")


def print_pages(
    pages: Iterable[list[MessageInfo]],
    print_rows: Callable[[list[MessageInfo]], None],
    as_json: bool,
    *,
    bodies: bool = False,
) -> int:
    """Print `pages`, none of which is empty, as one JSON array or with `print_rows`. Returns their message count."""
    printed_count = 0
    for page in pages:
        if as_json:
            items = ",\n".join(format_json(build_json_object(message, bodies)) for message in page)
            write_stdout(((",\n" if printed_count else "[") + items).encode())
        else:
            print_rows(page)
        printed_count += len(page)
    if as_json:
        click.echo("]" if printed_count else "[]")
    return printed_count


def print_limit_note(limit: int, total: int | None = None) -> None:
    """Print on stderr that the output has stopped at `limit` messages."""
    count_text = f"{limit:,} of {total:,}" if total else f"{limit:,}"
    print_line(f"These are the first {count_text}. See more with --limit N, or all with --limit 0.", err=True)


def print_unreadable_note(unreadable_count: int) -> None:
    """Print on stderr that some messages could not be compared, if `unreadable_count` is not 0."""
    if unreadable_count:
        print_line(f"Could not read {format_count(unreadable_count)}: damaged, or not decompressible.", err=True)


def _iter_pages(request: ListMessages, limit: int) -> Iterator[list[MessageInfo]]:
    """Yield the pages that have messages. No progress bar is visible while the caller prints one."""
    remaining_count, cursor, scanned_count, unreadable_count = limit, None, 0, 0
    while True:
        with Progress("Searching") as progress:
            while True:
                page_size = min(remaining_count, PAGE_SIZE)
                page = context.call_node(msgspec.structs.replace(request, limit=page_size, after=cursor))
                remaining_count, cursor = remaining_count - len(page.messages), page.next
                scanned_count += page.scanned or 0
                unreadable_count += page.unreadable
                progress.update(scanned_count, page.total)
                if page.messages or cursor is None:
                    break
        if page.messages:
            yield page.messages
        if cursor is None or not remaining_count:
            break
    call_on_close = click.get_current_context().call_on_close
    call_on_close(lambda: print_unreadable_note(unreadable_count))
    if cursor is not None:
        is_filtered = request.message_class or request.selector or request.contains
        call_on_close(lambda: print_limit_note(limit, None if is_filtered else page.total))


def _build_row(message: MessageInfo, bodies: bool) -> list[str | int | None]:
    preview = _decode_body(message) + ("…" if len(message.body) < message.size else "") if bodies else None
    return [
        message.id,
        message.status,
        format_time_since(message.stored_at),
        message.priority,
        format_size(message.size),
        message.message_class,
        message.source or message.origin,
        message.destination,
        message.attempts or None,
        message.reason,
        preview,
    ]


def _decode_body(message: MessageInfo) -> str:
    """Return the body as text, omitting a character that truncation has split."""
    return codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(
        message.body, len(message.body) == message.size
    )


def build_json_object(message: MessageInfo, with_body: bool = True) -> dict[str, Any]:
    """Return the JSON object for `message`, with decoded headers."""
    fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(message, body=b"", packed_headers=None))
    del fields["body"], fields["packed_headers"]
    fields["headers"] = headers.decode(message.packed_headers)
    return (
        fields | build_body_field(message.body) | {"truncated": len(message.body) < message.size}
        if with_body
        else fields
    )


def format_copy_ids(copy_ids: list[int | None]) -> list[str | None]:
    """Return the cells of a COPY column. They are empty, which hides the column, if no copy has been moved."""
    return [str(copy_id) if any(copy_ids) and copy_id is not None else None for copy_id in copy_ids]


def print_copies(copies: list[MessageInfo], as_json: bool) -> None:
    """Print one message in full, with a row for each copy. Only the first of `copies` has the body."""
    first_copy = copies[0]
    if as_json:
        print_json([build_json_object(msgspec.structs.replace(message, body=first_copy.body)) for message in copies])
        return
    print_line(first_copy.id, bold=True)
    header_items = headers.decode(first_copy.packed_headers).items()
    print_fields(
        [
            ("class", first_copy.message_class),
            ("from", f"{first_copy.source} on {first_copy.origin}" if first_copy.source else first_copy.origin),
            ("stored", format_timestamp(first_copy.stored_at)),
            ("sent", format_timestamp(first_copy.sent_at)),
            ("deliver at", format_timestamp(first_copy.deliver_at)),
            ("expires", format_timestamp(first_copy.expires_at)),
            ("priority", first_copy.priority),
            ("size", format_size(first_copy.size)),
            ("key", first_copy.key),
            ("dedupe key", first_copy.dedupe_key),
            ("correlation id", first_copy.correlation_id),
            ("reply to", first_copy.reply_to),
            *(
                (name.replace("_", " "), str(value) or None)
                for name, value in select_set_properties(first_copy.properties).items()
            ),
            ("replayed", "yes" if first_copy.replayed else None),
            *(("header", f"{name} = {format_json(value)}") for name, value in header_items),
        ]
    )
    print_line()
    rows = [
        (
            message.queue,
            message.destination,
            copy_id,
            message.status,
            message.attempts or None,
            format_timestamp(message.retry_at),
            message.reason,
        )
        for message, copy_id in zip(copies, format_copy_ids([message.copy for message in copies]), strict=True)
    ]
    print_table(["QUEUE", "TO", "COPY", "STATUS", "TRIES", "RETRY AT", "REASON"], rows, "  ")
    if first_copy.size:
        print_line()
        click.echo(escape_multiline_text(_decode_body(first_copy)))
    if len(first_copy.body) < first_copy.size:
        print_line(f"… and {format_size(first_copy.size - len(first_copy.body))} more.")
