"""Reads a command's parameters, so that each is either used or reported."""

import re
from collections.abc import Collection
from typing import Final

from qmgr.config import names
from qmgr.errors import BadRequest
from qmgr.mqsc.keywords import NO_LIMIT
from qmgr.mqsc.report import CommandResult
from qmgr.mqsc.syntax import Statement

_SUBSTITUTION: Final = re.compile(r"\+[A-Z_]+\+")
_IGNORED_REASONS: Final = {
    "BATCHSZ": "the batch size is automatic",
    "BOQNAME": "a poison message stays on its queue, with the status error",
    "CHLAUTH": "only insecure = true in the network file turns authentication off",
    "CLUSTER": "there are no clusters: put to QUEUE@NODE",
    "CONVERT": "a body is never changed",
    "DEADQ": "the dead-letter queue is always DEAD",
    "DEFPRTY": "a priority comes from the put or the message's class",
    "DEFPSIST": "every message is persistent",
    "DEFXMITQ": "set the node's via",
    "MAXMSGL": "the limit is the node's max_message_size",
    "MRRTY": "a blocked message is retried indefinitely",
    "SEQNUM": "there is no sequence number to reset",
    "TRIGGER": "channels start automatically, and qmgr work runs handlers",
}


class Parameters:
    """Each `read_` method marks its parameter as used, returns None if it is absent, and may raise `BadRequest`."""

    def __init__(self, statement: Statement, result: CommandResult) -> None:
        self.statement = statement
        self.result = result
        self._unused_parameters = dict(statement.parameters)

    def __contains__(self, parameter: str) -> bool:
        return parameter in self.statement.parameters

    def require_known(self, known_parameters: Collection[str]) -> None:
        """Raise `BadRequest` if the command has a parameter that is not in `known_parameters`."""
        for parameter in self.statement.parameters:
            if parameter not in known_parameters:
                raise BadRequest(names.format_unknown_name("parameter", parameter, sorted(known_parameters)))

    def read_name(self) -> str:
        """Return the name of the command's object."""
        if not self.statement.name:
            raise BadRequest(f"{self.statement.kind} needs a name in brackets.")
        return _require_no_substitution(self.statement.name)

    def read_flag(self, parameter: str) -> bool:
        """Return True for a flag such as REPLACE, and False for NOREPLACE or neither."""
        self._unused_parameters.pop(f"NO{parameter}", None)
        if self._unused_parameters.pop(parameter, None):
            raise BadRequest(f"{parameter} takes no value.")
        return parameter in self

    def read_text(self, parameter: str) -> str | None:
        """Return the parameter's single value."""
        self._unused_parameters.pop(parameter, None)
        if parameter not in self:
            return None
        if len(self.statement.parameters[parameter]) != 1:
            raise BadRequest(f"{parameter} takes one value in brackets. Text that has spaces or commas must be quoted.")
        return self.statement.get_value(parameter)

    def read_reference(self, parameter: str) -> str | None:
        """Return the name of another object, or of a host."""
        return (text := self.read_text(parameter)) and _require_no_substitution(text)

    def read_values(self, parameter: str) -> tuple[str, ...] | None:
        """Return all of the parameter's values."""
        self._unused_parameters.pop(parameter, None)
        return self.statement.parameters.get(parameter)

    def read_number(self, parameter: str, minimum: int = 0, maximum: int = NO_LIMIT) -> int | None:
        """Return a whole number from `minimum` to `maximum`."""
        if (text := self.read_text(parameter)) is None:
            return None
        if not re.fullmatch("[0-9]{1,12}", text) or not minimum <= int(text) <= maximum:
            raise BadRequest(
                f"{parameter} takes a whole number from {minimum} to {maximum}, not {names.format_name(text)}."
            )
        return int(text)

    def read_choice(self, parameter: str, *choices: str) -> str | None:
        """Return one of `choices`, in upper case."""
        if (text := self.read_text(parameter)) is not None and text.upper() not in choices:
            raise BadRequest(f"{parameter} takes {' or '.join(choices)} here, not {names.format_name(text)}.")
        return text and text.upper()

    def add_note(self, text: str) -> None:
        """Add `text` to the command's result."""
        self.result.notes.append(text)

    def list_unused_parameters(self) -> list[str]:
        """Return the parameters that have not been read."""
        return list(self._unused_parameters)

    def report_unused_parameters(self) -> None:
        """Add a note for the parameters that have not been read."""
        for parameter in self._unused_parameters:
            if parameter in _IGNORED_REASONS:
                self.add_note(f"{parameter} is ignored: {_IGNORED_REASONS[parameter]}.")
        if unexplained_parameters := [
            parameter for parameter in self._unused_parameters if parameter not in _IGNORED_REASONS
        ]:
            self.add_note(f"Unsupported, and ignored: {', '.join(unexplained_parameters)}.")


def _require_no_substitution(text: str) -> str:
    if substitution := _SUBSTITUTION.search(text):
        raise BadRequest(f"The variable {substitution[0]} is not substituted. Write its value in the script.")
    return text
