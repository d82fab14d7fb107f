"""Runs commands in order. As in IBM MQ, one that fails does not stop those after it."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from qmgr import config
from qmgr.api.operating import Reload
from qmgr.config.writer import create_document, edit_file
from qmgr.errors import Conflict, NodeNotRunning, QmgrError
from qmgr.mqsc import syntax, unsupported
from qmgr.mqsc.definitions import DEFINITIONS, DefinitionBatch
from qmgr.mqsc.operations import OPERATIONS, TargetNode
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.report import CommandResult, Status
from qmgr.mqsc.script import CommandText
from qmgr.mqsc.syntax import Statement


class Interpreter:
    def __init__(self, path: Path, node: str | None = None, *, peer: str | None = None, dry_run: bool = False) -> None:
        """`peer` is the peer of channels for which the script does not identify one. A dry run changes nothing."""
        self.network = self._original_network = config.load_network(path)
        self.node = config.choose_node(self.network, node)
        #: Why the running node did not apply the changed file.
        self.reload_error: QmgrError | None = None
        self._last_target = TargetNode(self.network, self.node)
        self._peer = peer
        self._dry_run = dry_run
        self._is_reload_due = False
        self._pending_definitions: list[Statement] = []
        #: START CHANNEL is deferred past later definitions. Otherwise a script that starts each channel after
        #: defining it would rewrite and reload the whole file for each.
        self._pending_starts: list[Parameters] = []
        self._results: dict[int, CommandResult] = {}

    @property
    def has_changes(self) -> bool:
        return self.network.digest != self._original_network.digest

    def get_diff(self) -> list[str]:
        """Return the unified diff of the file since the start. In a dry run, it is what would change."""
        old_lines, new_lines = (network.text.splitlines() for network in (self._original_network, self.network))
        name = str(self.network.path)
        return list(difflib.unified_diff(old_lines, new_lines, name, name, lineterm=""))

    def run_commands(self, sources: Iterable[CommandText]) -> list[CommandResult]:
        """Run the commands, and return their results once the file is written and a running node has reloaded it."""
        self._results = {}
        for source in sources:
            try:
                statement = syntax.parse_statement(source, self.node)
            except QmgrError as error:
                self._results[source.line] = CommandResult(line=source.line).set_error(error)
            else:
                self._dispatch_statement(statement)
        self._flush_pending_commands()
        return [self._results[line] for line in sorted(self._results)]

    @property
    def _target(self) -> TargetNode:
        if self._last_target.network is not self.network:
            self._last_target = TargetNode(self.network, self.node)
        return self._last_target

    def _dispatch_statement(self, statement: Statement) -> None:
        command = statement.verb, statement.kind
        result = self._results[statement.line] = CommandResult.from_statement(statement)
        parameters = Parameters(statement, result)
        try:
            if reason := unsupported.get_ignore_reason(
                statement, supported=command in DEFINITIONS or command in OPERATIONS
            ):
                result.set_status(Status.IGNORED, reason)
                result.unenforced += unsupported.iter_unenforced_restrictions(
                    statement, parameters.list_unused_parameters(), self.network
                )
            elif command == ("DELETE", "QLOCAL") and (count := self._count_messages(statement.name)):
                self._delete_with_messages(parameters, count)
            elif command in DEFINITIONS:
                if command == ("DELETE", "CHANNEL") and self._pending_starts:
                    self._flush_pending_commands()
                self._pending_definitions.append(statement)
            elif self._dry_run and statement.verb != "DISPLAY":
                result.set_status(Status.SKIPPED, "A dry run does not act on the node.")
            elif command == ("START", "CHANNEL"):
                self._pending_starts.append(parameters)
            else:
                self._flush_pending_commands()
                self._run_operation(parameters)
        except QmgrError as error:
            result.set_error(error)

    def _flush_pending_commands(self) -> None:
        self._write_definitions()
        self._reload_node()
        starts, self._pending_starts = self._pending_starts, []
        for parameters in starts:
            self._run_operation(parameters)

    def _run_operation(self, parameters: Parameters) -> None:
        try:
            OPERATIONS[parameters.statement.verb, parameters.statement.kind](self._target, parameters)
            parameters.report_unused_parameters()
        except QmgrError as error:
            parameters.result.set_error(error)

    def _count_messages(self, queue: str) -> int:
        try:
            info = self._target.find_queue(queue)
        except NodeNotRunning:
            # Continuing loses nothing: a node keeps a queue that was removed from the file while it has messages.
            return 0
        return info.depth + info.failed if info and info.kind == "local" else 0

    def _delete_with_messages(self, parameters: Parameters, count: int) -> None:
        statement = parameters.statement
        if not parameters.read_flag("PURGE"):
            raise Conflict(f"{statement.name} is not empty (depth {count:,}). Add PURGE to delete its messages too.")
        self._write_definitions()
        self._pending_definitions.append(statement)
        self._write_definitions()
        # The messages are deleted only once the queue's removal has been accepted.
        result = self._results[statement.line]
        if result.status is Status.DONE and not self._dry_run:
            try:
                self._target.purge_queue(statement.name, Parameters(statement, result))
            except QmgrError as error:
                result.set_error(error)

    def _write_definitions(self) -> None:
        """Apply the pending definitions as one edit."""
        statements, self._pending_definitions = self._pending_definitions, []
        if not statements:
            return
        definitions, old_network = DefinitionBatch(statements, self.node, self._peer), self.network
        try:
            if self._dry_run:
                document = create_document(old_network)
                definitions.apply_to(document, old_network)
                self.network = config.parse_network(document.text, old_network.path)
            else:
                self.network = edit_file(old_network.path, definitions.apply_to)
                self._is_reload_due |= self.network.digest != old_network.digest
            self._results |= definitions.results
        except QmgrError as error:
            self._results |= {
                statement.line: CommandResult.from_statement(statement).set_error(error) for statement in statements
            }

    def _reload_node(self) -> None:
        if self._is_reload_due:
            self._is_reload_due, self.reload_error = False, None
            try:
                self._target.call_node(Reload())
            except NodeNotRunning:
                pass
            except QmgrError as error:
                self.reload_error = error
