"""Files in a data directory that describe the commands which ran while its node was stopped, one command in each."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.platform import fsutil
from qmgr_channels.envelope import Name

_FILE_PATTERN: Final = "audit-*.json"


class SpooledCommand(msgspec.Struct):
    """A command that the node has yet to add to its audit log."""

    #: In Unix milliseconds.
    at: Annotated[int, Meta(ge=0, lt=1 << 47)]
    who: str
    action: Name
    detail: str


def write_command(data_directory: Path, command: SpooledCommand) -> None:
    """Durably write `command` to a new file. Raises `OSError`."""
    file_name = _FILE_PATTERN.replace("*", f"{command.at}-{os.urandom(4).hex()}")
    fsutil.replace_files(data_directory, {file_name: msgspec.json.encode(command)}, lambda name: 0o644)


def read_commands(data_directory: Path) -> dict[str, SpooledCommand]:
    """Return the commands by file name, oldest first. A file that cannot be read or decoded is left out."""
    commands = {}
    for path in sorted(data_directory.glob(_FILE_PATTERN)):
        with suppress(OSError, ValueError, RecursionError):
            commands[path.name] = msgspec.json.decode(path.read_bytes(), type=SpooledCommand)
    return commands


def delete_files(data_directory: Path, file_names: Iterable[str]) -> None:
    """Delete those of `file_names` that can be deleted."""
    for file_name in file_names:
        with suppress(OSError):
            (data_directory / file_name).unlink()
