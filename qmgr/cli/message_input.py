"""Sends bodies from an argument, a file or stdin to the node, and prints the ids of the stored messages."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BytesIO
from itertools import chain, filterfalse
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, Final, cast

import click

from qmgr.api import ids as api_ids
from qmgr.api.fields import Fields
from qmgr.api.messaging import Accepted
from qmgr.cli import context, interrupts
from qmgr.cli.lines import LineBatch, read_lines
from qmgr.cli.output import is_stdout_terminal, print_line, write_stdout
from qmgr.cli.progress import Progress
from qmgr.client.prepared import Body, Outgoing, PreparedPut, prepare_file, prepare_messages
from qmgr.client.targets import TargetOptions
from qmgr.errors import DedupeConflict, OutcomeUnknown, QmgrError, TooLarge

_CHUNK_SIZE: Final = 1 << 20
_NO_LINES_TEXT: Final = "The input has no lines, so nothing is stored."


def open_body(body: str | None, file: BinaryIO | None) -> BinaryIO:
    """Return a binary stream for the argument `body`, or else `file`, or else stdin."""
    if body is not None and file is not None:
        raise click.UsageError("Specify a BODY or --file, but not both.")
    if body is not None:
        return BytesIO(os.fsencode(body))
    file = file or sys.stdin.buffer
    if file.isatty():
        print_line("Reading from the terminal. End with Ctrl-D.", err=True)
    return file


def get_size_limit() -> int:
    """Return the node's `max_message_size` in bytes."""
    return context.get_client().max_message_size


@contextmanager
def make_seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yield `file`, or a temporary copy of a pipe, because a body is read twice: to checksum it and to send it.

    Raises `TooLarge` if the copy exceeds `max_message_size`.
    """
    if _get_file_size(file):
        yield file
        return
    limit = get_size_limit()
    with SpooledTemporaryFile(4 * _CHUNK_SIZE) as spool:
        while chunk := file.read(_CHUNK_SIZE):
            if spool.tell() + len(chunk) > limit:
                raise TooLarge(f"The body is larger than the node's max_message_size of {limit:,} bytes.")
            spool.write(chunk)
        spool.seek(0)
        yield cast(BinaryIO, spool)


def send_body(target: TargetOptions, file: BinaryIO, fields: Fields, as_json: bool) -> str:
    """Put all of `file` as one message, and print and return its id."""
    with make_seekable(file) as body:
        with Progress("Storing"):
            put = prepare_file(target, body, fields, get_size_limit())
        return _store_and_print(put, "It may or may not be stored.", "It is stored, as {last_id}.", as_json)


def send_lines_atomically(target: TargetOptions, file: BinaryIO, fields: Fields, as_json: bool) -> str | None:
    """Put every non-blank line as a message in one commit, and return the last id, or None if there is none."""
    limit, dedupe_key = get_size_limit(), fields.get("dedupe_key")
    line_batches = read_lines(cast(BufferedIOBase, file), limit)
    messages = chain.from_iterable(_build_messages(lines, dedupe_key) for lines in line_batches)
    put = prepare_messages(target, messages, fields | {"dedupe_key": None}, limit)
    if not put.request.batches:
        print_line(_NO_LINES_TEXT, err=True)
        return None
    return _store_and_print(put, "The lines are either all stored or not at all.", "All lines are stored.", as_json)


def send_lines(target: TargetOptions, file: BinaryIO, fields: Fields, as_json: bool) -> str | None:
    """Put each non-blank line as a message, and return the last id, or None if there is none.

    Batches are sent one at a time, so the stored lines are always a prefix of the input. A line whose dedupe key is
    known with another body is named and skipped, and `DedupeConflict` is raised at the end.
    """
    limit, last_stored_line, last_id = get_size_limit(), 0, None
    conflict_count = 0
    in_flight_batch: tuple[LineBatch, PreparedPut] | None = None
    try:
        with Progress("Storing", _get_file_size(file), "bytes", hidden=is_stdout_terminal() or file.isatty()) as bar:
            for lines in read_lines(cast(BufferedIOBase, file), limit):
                if messages := _build_messages(lines, fields.get("dedupe_key")):
                    put = prepare_messages(target, messages, fields | {"dedupe_key": None}, limit)
                    put.request.skip_conflicts = True
                    with interrupts.defer_interrupt():
                        in_flight_batch = lines, put
                        put_reply = _send_put(put)
                        in_flight_batch, last_stored_line = None, lines.last
                        conflict_count += len(put_reply.conflicts)
                        last_id = _report_stored_lines(put, put_reply, as_json) or last_id
                bar.update(lines.position)
    except (QmgrError, KeyboardInterrupt, OSError) as error:
        in_doubt_batch = in_flight_batch if isinstance(error, (OutcomeUnknown, KeyboardInterrupt)) else None
        error.add_note(_describe_progress(last_stored_line, in_doubt_batch))
        raise
    if conflict_count:
        raise DedupeConflict(
            f"Not stored for a dedupe conflict: {conflict_count:,} of the lines. Every other line is stored. "
            "Put the changed lines with another --dedupe-key."
        )
    if last_id is None:
        print_line(_NO_LINES_TEXT, err=True)
    return last_id


def print_ids(ids: list[str], as_json: bool) -> None:
    """Print each id on its own line, as text or as a JSON object."""
    prefix, suffix = ('{"id":"', '"}') if as_json else ("", "")
    write_stdout((prefix + f"{suffix}\n{prefix}".join(ids) + f"{suffix}\n").encode())


def _store_and_print(put: PreparedPut, in_doubt_note: str, stored_note: str, as_json: bool) -> str:
    """Send `put`, print its ids and return the last. An interruption gets the note that applies at that point."""
    note = f"{in_doubt_note} {_describe_recovery(put)}"
    try:
        with interrupts.defer_interrupt():
            with Progress("Storing"):
                message_ids = put.get_message_ids(_send_put(put))
            note = stored_note.format(last_id=message_ids[-1])
            print_ids(message_ids, as_json)
    except (OutcomeUnknown, KeyboardInterrupt, OSError) as error:
        error.add_note(note)
        raise
    return message_ids[-1]


def _report_stored_lines(put: PreparedPut, put_reply: Accepted, as_json: bool) -> str | None:
    """Print the ids of the stored lines, and name the conflicting ones on stderr. Returns the last id."""
    skipped_ids = set()
    for conflict in put_reply.conflicts:
        print_line(str(conflict.to_error()), err=True)
        skipped_ids.add(api_ids.format_message_id(put.request.batches[conflict.batch].id, conflict.index))
    ids = list(filterfalse(skipped_ids.__contains__, put.get_message_ids(put_reply)))
    if not ids:
        return None
    print_ids(ids, as_json)
    return ids[-1]


def _send_put(put: PreparedPut) -> Accepted:
    client = context.get_client()
    try:
        return client.send_prepared(put)
    except OutcomeUnknown:
        # The client's error message refers to the Python API, which does not apply here.
        raise OutcomeUnknown(f"Node {client.node} disconnected before it confirmed the put.") from None


def _build_messages(lines: LineBatch, dedupe_key: str | None) -> list[Body | Outgoing]:
    if dedupe_key is None:
        return [line for line in lines.lines if line.strip()]
    numbered_lines = enumerate(lines.lines, lines.first)
    return [Outgoing(line, {"dedupe_key": f"{dedupe_key}:{number}"}) for number, line in numbered_lines if line.strip()]


def _describe_progress(last_stored_line: int, in_doubt_batch: tuple[LineBatch, PreparedPut] | None) -> str:
    if in_doubt_batch is None:
        return (
            f"The input is stored up to line {last_stored_line:,}, and no further."
            if last_stored_line
            else "Nothing is stored."
        )
    lines, put = in_doubt_batch
    prefix = f"The input is stored up to line {last_stored_line:,}. " if last_stored_line else ""
    return (
        f"{prefix}Lines {lines.first:,} to {lines.last:,} are either all stored or not at all, and no later line is. "
        + _describe_recovery(put)
    )


def _describe_recovery(put: PreparedPut) -> str:
    if put.request.batches[0].dedupe_keys:
        return "Because of the dedupe key, it is safe to run the command again."
    return f"Check with: qmgr trace {put.get_message_ids()[0]}"


def _get_file_size(file: BinaryIO) -> int | None:
    if isinstance(file, BytesIO):
        return len(file.getbuffer())
    status = os.fstat(file.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None
