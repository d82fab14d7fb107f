"""`qmgr mqsc`: IBM MQ's command language."""

import contextlib
import sys
from collections.abc import Iterator
from itertools import takewhile
from typing import BinaryIO, Final

import click
import msgspec

from qmgr import config
from qmgr.cli import audit_notes
from qmgr.cli.file_edits import OtherEdits
from qmgr.config.comparison import compare_files
from qmgr.config.names import format_names
from qmgr.errors import NodeNotRunning
from qmgr.mqsc import report, script
from qmgr.mqsc.interpreter import Interpreter
from qmgr.mqsc.report import CommandResult

_MAX_AUDITED_EDITS: Final = 40


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--dry-run", is_flag=True, help="Show the change to the network file, and change nothing.")
@click.option("--peer", metavar="NODE", help="The channels' peer, if the script does not name it.")
@click.option("--strict", is_flag=True, help="Exit with 1 if a restriction on access is not enforced.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.pass_context
def mqsc(ctx: click.Context, file: BinaryIO, dry_run: bool, peer: str | None, strict: bool, as_json: bool) -> None:
    """Run IBM MQ commands from FILE, a pipe or a prompt.

    DEFINE, ALTER and DELETE edit the network file. START, STOP, PING, RESET, CLEAR and DISPLAY act on the node.
    """
    options = ctx.find_root().params
    interpreter = Interpreter(config.find_config_file(options["config"]), options["node"], peer=peer, dry_run=dry_run)
    is_interactive = file.isatty()
    lines = _iter_prompt_lines(interpreter.node) if is_interactive else script.read_lines(file)
    sources = takewhile(lambda source: not source.is_end, script.iter_commands(lines))
    outcomes: list[CommandResult] = []
    for batch in ([source] for source in sources) if is_interactive else [list(sources)]:
        previous_network = interpreter.network
        other_edits = OtherEdits.from_nodes(previous_network, [] if dry_run else [interpreter.node])
        results = interpreter.run_commands(batch)
        outcomes += results
        for outcome in results:
            _print_outcome(outcome, as_json)
        if not dry_run and interpreter.network.digest != previous_network.digest:
            edits = compare_files(previous_network.text, interpreter.network.text)
            audit_notes.record_command(interpreter.network, "mqsc", format_names(edits, _MAX_AUDITED_EDITS))
            if not interpreter.reload_error:
                other_edits.print_edits(other_edits.has_pushed(), err=True)
        if interpreter.reload_error:
            click.secho(f"The file is changed, but the node did not apply it: {interpreter.reload_error}", err=True)
    if as_json:
        click.echo(msgspec.json.encode({"commands": outcomes, "diff": interpreter.get_diff()}).decode())
    else:
        _print_summary(interpreter, outcomes, dry_run)
    unenforced_lines = [str(outcome.line) for outcome in outcomes if outcome.unenforced]
    if unenforced_lines:
        _print_security_warning(
            f"SECURITY: access is NOT restricted as the script asks. Lines: {', '.join(unenforced_lines)}."
        )
    codes = {outcome.code for outcome in outcomes if outcome.code}
    if codes == {NodeNotRunning.code}:
        ctx.exit(NodeNotRunning.exit_status)
    if codes or interpreter.reload_error or (strict and unenforced_lines):
        ctx.exit(1)


def _iter_prompt_lines(node: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() history and editing

    click.echo(f"MQSC commands for {node}. END exits.", err=True)
    while True:
        try:
            yield input(f"{node}> " if sys.stdout.isatty() else "")
        except EOFError:
            return


def _print_outcome(outcome: CommandResult, as_json: bool) -> None:
    if not as_json:
        for line in report.render_result(outcome):
            click.echo(line)
    for warning in report.format_security_warnings(outcome):
        _print_security_warning(warning)


def _print_security_warning(text: str) -> None:
    # It goes to stderr, so that it is visible when the report is redirected.
    click.secho(text, fg="red", bold=True, err=True)


def _print_summary(interpreter: Interpreter, outcomes: list[CommandResult], dry_run: bool) -> None:
    if dry_run:
        for line in interpreter.get_diff():
            click.secho(
                report.escape_control_characters(line.expandtabs()), fg={"+": "green", "-": "red"}.get(line[:1])
            )
    click.echo(report.format_summary(outcomes))
    if dry_run:
        click.echo("This was a dry run: nothing is changed.")
    elif interpreter.has_changes:
        click.echo(f"{interpreter.network.path} is changed. Send it to the other nodes too: qmgr config push")
