"""Applies a sequence of definitions to the network file.

IBM MQ lets an alias come before its queue, and a remote queue before its channel. The file allows no dangling name, so
a definition that is not valid yet is deferred, and tried again after the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Final

from qmgr.config import Network, parse_network
from qmgr.config.document import Document
from qmgr.config.readers import format_key
from qmgr.errors import ConfigError, Conflict, QmgrError
from qmgr.mqsc import addresses, channels, queues, unsupported
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.report import CommandResult, Status
from qmgr.mqsc.syntax import Statement
from qmgr.mqsc.working_copy import UnresolvedReference, WorkingCopy
from qmgr_channels.envelope import MAX_BODY


def _alter_node(working_copy: WorkingCopy, parameters: Parameters) -> None:
    if size := parameters.read_number("MAXMSGL", minimum=1, maximum=MAX_BODY):
        working_copy.document.update_table(("nodes", working_copy.node), {"max_message_size": size})
    else:
        parameters.result.status = Status.IGNORED


DEFINITIONS: Final[Mapping[tuple[str, str], Callable[[WorkingCopy, Parameters], None]]] = {
    **{
        (verb, kind): action
        for kind in ("QLOCAL", "QALIAS", "QREMOTE")
        for verb, action in (
            ("DEFINE", queues.define_queue),
            ("ALTER", queues.alter_queue),
            ("DELETE", queues.delete_queue),
        )
    },
    ("DEFINE", "CHANNEL"): channels.define_channel,
    ("ALTER", "CHANNEL"): channels.alter_channel,
    ("DELETE", "CHANNEL"): channels.delete_channel,
    ("DEFINE", "LISTENER"): addresses.define_listener,
    ("ALTER", "QMGR"): _alter_node,
}


class DefinitionBatch:
    """One sequence of definitions. `apply_to` is a change for `edit_file`, and records each result in `results`."""

    def __init__(self, statements: Sequence[Statement], node: str, default_peer: str | None) -> None:
        self._statements = statements
        self._node = node
        self._default_peer = default_peer
        #: By line number.
        self.results: dict[int, CommandResult] = {}

    def apply_to(self, document: Document, network: Network) -> None:
        """Apply the statements to `document`, which `network` describes."""
        nodes_by_xmitq: dict[str, set[str]] = {}
        for statement in self._statements:
            if manager := statement.get_value("RQMNAME"):
                nodes_by_xmitq.setdefault(statement.get_value("XMITQ") or manager, set()).add(manager)
        working_copy = WorkingCopy(document, network, self._node, self._default_peer, nodes_by_xmitq)
        # Receivers need the listener, and remote queues the channels. In this order, few have to be deferred.
        pending_statements = sorted(
            self._statements, key=lambda statement: (statement.kind != "LISTENER", statement.kind != "CHANNEL")
        )
        while len(deferred_statements := self._apply_statements(working_copy, pending_statements, [])) < len(
            pending_statements
        ):
            pending_statements = deferred_statements
        # A statement that was deferred only behind an earlier one for the same object is now tried separately.
        for statement in deferred_statements:
            self._apply_statements(working_copy, [statement], [])

    def _apply_statements(
        self, working_copy: WorkingCopy, statements: Sequence[Statement], earlier_deferrals: list[Statement]
    ) -> list[Statement]:
        """Apply the valid statements, and return the others, appended to `earlier_deferrals`.

        Validating the file costs far more than changing it, so it is validated once, and split only on an error.
        """
        candidate = replace(working_copy, document=working_copy.document.copy())
        deferred_statements = list(earlier_deferrals)
        deferred_objects = set(map(_get_object_key, deferred_statements))
        for statement in statements:
            if _get_object_key(statement) in deferred_objects or not self._try_statement(candidate, statement):
                deferred_statements.append(statement)
                deferred_objects.add(_get_object_key(statement))
        try:
            if candidate.document.text != working_copy.document.text:
                parse_network(candidate.document.text, working_copy.network.path)
        except ConfigError as error:
            problem = str(error).removeprefix(f"{working_copy.network.path}: ")
            if len(statements) > 1:
                for part in self._split_at_error(statements, problem):
                    earlier_deferrals = self._apply_statements(working_copy, part, earlier_deferrals)
                return earlier_deferrals
            self.results[statements[0].line].set_error(
                Conflict(f"It would make the network file invalid, at {problem}")
            )
            return [*earlier_deferrals, *statements]
        working_copy.document.replace_content(candidate.document)
        return deferred_statements

    def _split_at_error(self, statements: Sequence[Statement], problem: str) -> list[Sequence[Statement]]:
        """Split around the statement whose table `problem` names, or else around the middle one."""
        split_index = len(statements) // 2
        for index, statement in enumerate(statements):
            table = format_key(
                ("nodes", self._node, "channels" if statement.kind == "CHANNEL" else "queues", statement.name)
            )
            if problem.startswith((f"{table}:", f"{table}.")):
                split_index = index
        return [
            part
            for part in (
                statements[:split_index],
                statements[split_index : split_index + 1],
                statements[split_index + 1 :],
            )
            if part
        ]

    def _try_statement(self, working_copy: WorkingCopy, statement: Statement) -> bool:
        """Return False if a later attempt may succeed. A statement that fails leaves the document unchanged."""
        outcome = self.results[statement.line] = CommandResult.from_statement(statement)
        parameters = Parameters(statement, outcome)
        checkpoint = working_copy.document.copy()
        try:
            DEFINITIONS[statement.verb, statement.kind](working_copy, parameters)
            parameters.report_unused_parameters()
        except QmgrError as error:
            working_copy.document.replace_content(checkpoint)
            outcome.set_error(error)
            return not isinstance(error, UnresolvedReference)
        finally:
            outcome.unenforced += unsupported.iter_unenforced_restrictions(
                statement, parameters.list_unused_parameters(), working_copy.network
            )
        return True


def _get_object_key(statement: Statement) -> tuple[bool, str]:
    return statement.kind == "CHANNEL", statement.name
