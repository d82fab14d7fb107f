"""Generates the page of commands and options from their help texts."""

from collections.abc import Iterator
from typing import Final

import click

from qmgr.cli import COMMANDS, cli
from scripts.reference.markdown import format_prose, format_table

#: A shorter table of options is repeated, not referred to.
_MIN_INHERITED_ROWS: Final = 5
#: Options that many commands share. They are explained once, and then only named.
_SHARED_OPTIONS: Final = {
    "--json": "Print JSON, in the forms that [the command line](cli.md#in-scripts) gives.",
    "--on": "`--on NODE` runs it on that node of [the fleet](../how-to/fleet.md). `--timeout TIME` limits the wait.",
}


def iter_paragraphs() -> Iterator[str]:
    """Yield the page's paragraphs as Markdown."""
    root = click.Context(cli, info_name="qmgr")
    yield "# Commands"
    yield "Every command and option. [The command line](cli.md) explains how they behave."
    yield "```text\nqmgr [-c FILE] [-n NODE] COMMAND\n```"
    yield format_table(
        ["Option", "Meaning"],
        [*_iter_option_rows(root), *([f"`{flag}`", text] for flag, text in _SHARED_OPTIONS.items())],
    )
    yield "A `TIME` is a number of seconds, or reads `500ms`, `30s` or `1h30m`. A `PATTERN` is a name or a glob."
    rows_by_command: dict[str, list[list[str]]] = {}
    for title, entries in COMMANDS.items():
        yield f"## {title}"
        for entry in entries:
            yield from _iter_command_paragraphs(root, entry.name, rows_by_command)


def _iter_command_paragraphs(
    parent: click.Context, name: str, rows_by_command: dict[str, list[list[str]]]
) -> Iterator[str]:
    """Yield a command's section, and add its options to `rows_by_command`, which has those of earlier commands."""
    assert isinstance(parent.command, click.Group)
    command = parent.command.get_command(parent, name)
    assert command
    ctx = click.Context(command, parent, name)
    yield f"{'###' if parent.parent is None else '####'} {ctx.command_path}"
    if isinstance(command, click.Group):
        yield format_prose(command.help)
        for child in command.commands:
            yield from _iter_command_paragraphs(ctx, child, rows_by_command)
        return
    arguments = [usage for usage in command.collect_usage_pieces(ctx) if usage != "[OPTIONS]"]
    shared_flags = [
        f"[{flag}]" for flag in _SHARED_OPTIONS if any(flag in parameter.opts for parameter in command.params)
    ]
    yield "`" + " ".join([ctx.command_path, *arguments, *shared_flags]).replace("[--on]", "[--on NODE]") + "`"
    yield format_prose(command.help)
    rows = list(_iter_option_rows(ctx))
    base_command = _find_base_command(rows, rows_by_command)
    rows_by_command[ctx.command_path] = rows
    if base_command:
        rows = [row for row in rows if row not in rows_by_command[base_command]]
        yield f"It takes the options of `{base_command}`{', and these:' if rows else '.'}"
    if rows:
        yield format_table(["Option", "Meaning"], rows)


def _find_base_command(rows: list[list[str]], rows_by_command: dict[str, list[list[str]]]) -> str | None:
    """Return the first command with at least `_MIN_INHERITED_ROWS` options, all of which are also in `rows`."""
    for command_path, base_rows in rows_by_command.items():
        if len(base_rows) >= _MIN_INHERITED_ROWS and all(row in rows for row in base_rows):
            return command_path
    return None


def _iter_option_rows(ctx: click.Context) -> Iterator[list[str]]:
    is_remote = any("--on" in parameter.opts for parameter in ctx.command.params)
    shared_flags = {*_SHARED_OPTIONS, *(["--timeout"] if is_remote else [])}
    for option in ctx.command.params:
        if (
            isinstance(option, click.Option)
            and shared_flags.isdisjoint(option.opts)
            and (help_record := option.get_help_record(ctx))
        ):
            yield [f"`{help_record[0]}`", format_prose(help_record[1])]
