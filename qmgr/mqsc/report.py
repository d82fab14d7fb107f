"""The result of each command, and its text for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Self

import msgspec

from qmgr.errors import QmgrError
from qmgr.mqsc.syntax import Statement

#: One object that DISPLAY shows, by MQSC's names for its attributes.
Row = dict[str, str | int]


class Status(StrEnum):
    DONE = "done"
    #: qmgr has no equivalent of the command.
    IGNORED = "ignored"
    #: It would act on the node, but this is a dry run or there is nothing to do until the node runs.
    SKIPPED = "skipped"
    FAILED = "failed"


class CommandResult(msgspec.Struct, kw_only=True):
    line: int
    verb: str = ""
    kind: str = ""
    name: str = ""
    #: A channel's CHLTYPE, where the command gives one.
    channel_type: str = ""
    status: Status = Status.DONE
    #: The error's code, when it failed.
    code: str | None = None
    notes: list[str] = []
    #: Restrictions on access that the command requests, and that are not enforced.
    unenforced: list[str] = []
    rows: list[Row] = []

    @classmethod
    def from_statement(cls, statement: Statement) -> Self:
        """Return the result of `statement`, with the status `done`."""
        return cls(
            line=statement.line,
            verb=statement.verb,
            kind=statement.kind,
            name=statement.name,
            channel_type=statement.get_value("CHLTYPE").upper(),
        )

    def set_status(self, status: Status, reason: str) -> Self:
        """Set the status, and add `reason` to the notes."""
        self.status = status
        self.notes.append(reason)
        return self

    def set_error(self, error: QmgrError) -> Self:
        """Set the status `failed`, with `error` as the only note."""
        self.code, self.notes = error.code, []
        return self.set_status(Status.FAILED, str(error))


def render_result(result: CommandResult) -> Iterator[str]:
    """Yield the lines that report one command."""
    command = f"{result.verb} {result.kind}" + (f"({result.name})" if result.name else "")
    yield escape_control_characters(f"line {result.line}: {result.status:7}  {command}".rstrip())
    for note in result.notes:
        yield escape_control_characters(f"    {note}")
    for row in result.rows:
        yield escape_control_characters("    " + " ".join(f"{attribute}({value})" for attribute, value in row.items()))


def format_security_warnings(result: CommandResult) -> list[str]:
    """Return a warning line for each access restriction that is not enforced."""
    return [
        escape_control_characters(f"    SECURITY, line {result.line}, NOT ENFORCED: {restriction}")
        for restriction in result.unenforced
    ]


def format_summary(results: Sequence[CommandResult]) -> str:
    """Return the line that counts the commands by status."""
    counts = Counter(result.status for result in results)
    count_text = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    return f"Commands: {count_text}." if results else "The script has no commands."


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a script cannot control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
