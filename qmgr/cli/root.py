"""The root command, which imports subcommands on demand and maps each failure to a message and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Final, NamedTuple

import click
from click.shell_completion import CompletionItem

from qmgr.cli import fleet_remote
from qmgr.cli.output import escape_text, format_json
from qmgr.config.names import format_unknown_name
from qmgr.errors import BadRequest, QmgrError
from qmgr.platform import process_setup

#: The exit statuses that shells report for a process that these signals terminate.
EXIT_INTERRUPTED: Final = 128 + signal.SIGINT
EXIT_BROKEN_PIPE: Final = 128 + getattr(signal, "SIGPIPE", 13)


class CommandEntry(NamedTuple):
    """A subcommand, as the help lists it before its module is imported."""

    name: str
    #: "module:attribute", in `qmgr.cli`.
    target: str
    summary: str


class RootGroup(click.Group):
    """A group that loads the subcommands in `sections` lazily, and reports errors without a traceback."""

    def __init__(self, *, sections: Mapping[str, Sequence[CommandEntry]], **settings: Any) -> None:
        super().__init__(**settings)
        self._sections = sections
        self._entries = {entry.name: entry for entries in sections.values() for entry in entries}

    def main(self, *arguments: Any, **options: Any) -> Any:
        process_setup.replace_closed_streams()
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._entries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._entries:
            if ctx.resilient_parsing:
                return None
            ctx.fail(format_unknown_name("command", cmd_name, self._entries))
        module, _, attribute = self._entries[cmd_name].target.partition(":")
        command: click.Command = getattr(import_module(f"qmgr.cli.{module}"), attribute)
        return fleet_remote.add_remote_options(ctx, cmd_name, command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self._entries))
        for title, entries in self._sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl([(entry.name.ljust(width), entry.summary) for entry in entries])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        entries = [entry for name, entry in self._entries.items() if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [CompletionItem(entry.name, help=entry.summary) for entry in entries] + options

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            result = super().invoke(ctx)
            print(end="", flush=True)
            return result
        except QmgrError as error:
            status = _report_error(error, as_json)
        except click.UsageError as error:
            if isinstance(error, click.exceptions.NoArgsIsHelpError):
                raise
            if not as_json:
                raise click.UsageError(escape_text(error.format_message()), error.ctx) from None
            status = _report_error(BadRequest(error.format_message()), as_json)
        except KeyboardInterrupt as interrupt:
            _print_error("interrupted", _append_notes("Interrupted.", interrupt), as_json)
            status = EXIT_INTERRUPTED
        except BrokenPipeError as error:
            _discard_output()
            if notes := _append_notes("", error):
                _print_error("broken_pipe", f"The output was closed. {notes}", as_json)
            status = EXIT_BROKEN_PIPE
        except OSError as error:
            _discard_output()
            path_prefix = f"{error.filename}: " if error.filename else ""
            _print_error(QmgrError.code, _append_notes(f"{path_prefix}{error.strerror or error}.", error), as_json)
            status = QmgrError.exit_status
        raise click.exceptions.Exit(status)


def _report_error(error: QmgrError, as_json: bool) -> int:
    _print_error(error.code, _append_notes(str(error), error), as_json)
    return error.exit_status


def _append_notes(text: str, error: BaseException) -> str:
    """Return `text` with the notes of `error`, in which a command records its partial progress."""
    return " ".join([text, *getattr(error, "__notes__", ())]).strip()


def _print_error(code: str, message: str, as_json: bool) -> None:
    text = escape_text(message)
    click.echo(format_json({"error": {"code": code, "message": text}}) if as_json else text, err=True)


def _discard_output() -> None:
    """Redirect an unwritable stdout to the null device, so that the flush at exit prints no traceback."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
