"""Keeps the files that a source cannot send in a subdirectory, each with the reason, until an operator removes them."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from qmgr.api.limits import MAX_REASON
from qmgr.bridges.files.directory import Directory
from qmgr.bridges.files.names import RESERVED_PREFIX, format_name, iter_alternatives

REJECTED_NAME: Final = RESERVED_PREFIX + b"rejected"
#: Within that subdirectory: it has a text file with the name of each rejected file.
REASONS_NAME: Final = RESERVED_PREFIX + b"reasons"


def reject_file(directory: Directory, claim_directory: Directory, name: bytes, reason: str) -> None:
    """Move `name` from `claim_directory` to the rejected files of `directory`. Raises `OSError`."""
    with _ensure_subdirectory(directory, REJECTED_NAME) as rejected_directory:
        alternatives = iter_alternatives(name, os.urandom(4).hex())
        target_name = next(other_name for other_name in alternatives if not rejected_directory.get_status(other_name))
        with _ensure_subdirectory(rejected_directory, REASONS_NAME) as reason_directory:
            reason_directory.remove_file(target_name)
            with open(reason_directory.create_file(target_name, 0o666), "wb") as file:
                file.write(f"{reason}\n".encode())
        claim_directory.move_entry(name, rejected_directory, target_name)
        rejected_directory.sync_entries()
    directory.sync_entries()


def summarize_rejections(directory: Directory, is_matching: Callable[[bytes], bool]) -> tuple[int, str]:
    """Return the number of rejected files in `directory`, and a description. It removes the reasons of other files.

    Sources that share the directory each count the files that pass their `is_matching`.
    """
    try:
        rejected_directory = directory.open_subdirectory(REJECTED_NAME)
    except (FileNotFoundError, NotADirectoryError):
        return 0, ""
    with rejected_directory:
        all_names = set(rejected_directory.list_input_names())
        names = list(filter(is_matching, all_names))
        reason = "the reason was not recorded"
        with suppress(OSError), rejected_directory.open_subdirectory(REASONS_NAME) as reason_directory:
            for name in filter(is_matching, set(reason_directory.list_names()) - all_names):
                reason_directory.remove_file(name)
            if names:
                with open(reason_directory.open_file(min(names)), "rb") as file:
                    reason = (file.read(MAX_REASON) or b"").decode(errors="replace").strip() or reason
    if not names:
        return 0, ""
    others = f" (and {len(names) - 1:,} more)" if len(names) > 1 else ""
    return len(names), (
        f"The file {format_name(min(names))!r}{others} was rejected: {reason.rstrip('.')}. Correct each file in "
        f"{rejected_directory.path} and move it back, or delete it."
    )


def _ensure_subdirectory(parent: Directory, name: bytes) -> Directory:
    try:
        return parent.create_subdirectory(name, is_shared=True)
    except FileExistsError:
        return parent.open_subdirectory(name)
