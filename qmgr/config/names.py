"""Validates names, and formats them for error messages."""

import re
import unicodedata
from collections.abc import Collection
from itertools import islice
from typing import Final

from qmgr.api.address import RESERVED_PREFIX, is_reserved
from qmgr.errors import BadRequest

MAX_NAME_BYTES: Final = 100
#: Joins two nodes' names into a derived channel's.
CHANNEL_SEPARATOR: Final = ".TO."

_SPECIAL_CHARACTER: Final = re.compile(r"[@*?\[\]]")
_INVALID_IN_PATH: Final = re.compile(r'[/\\:<>"|]|^[.-]|\.$')
# Persian and Indic words need the two joiners, which Python counts as unprintable.
_JOINERS: Final = re.compile(r"(?<=[^\x00-\x7f])[\u200c\u200d](?=[^\x00-\x7f])")


def normalize_nfc(text: str) -> str:
    """Return `text` in normalization form C, so that letters such as й and é have one spelling."""
    return unicodedata.normalize("NFC", text)


def check_name(name: str) -> str:
    """Return `name`, or raise `BadRequest` if it is not a valid name."""
    if not name or name != name.strip():
        raise BadRequest(f"Invalid name {name!r:.120}: it cannot be empty, or start or end with a space.")
    if not name.isprintable() and not _JOINERS.sub("", name).isprintable():
        raise BadRequest(f"The name {name!r:.120} has a control or invisible character. Remove it.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise BadRequest(f"A name may have at most {MAX_NAME_BYTES} bytes of UTF-8, not {len(name.encode()):,}.")
    if special_match := _SPECIAL_CHARACTER.search(name):
        raise BadRequest(f"A name cannot contain '{special_match[0]}', which has a meaning in targets and patterns.")
    return name


def check_queue_name(name: str) -> str:
    """As `check_name`, and reserved names are invalid. Systems and nodes also give their names to queues."""
    if is_reserved(name + "."):
        raise BadRequest(f"Names that start with {RESERVED_PREFIX} are reserved for internal queues. Choose another.")
    return check_name(name)


def check_node_name(name: str) -> str:
    """As `check_queue_name`, and the name must be usable in a path and in a channel's name."""
    if invalid_match := _INVALID_IN_PATH.search(check_queue_name(name)):
        raise BadRequest(
            f"A node's name is also a directory's, so it cannot have '{invalid_match[0]}' there. Choose another."
        )
    if CHANNEL_SEPARATOR in name + ".":
        raise BadRequest(
            f"A node's name cannot contain {CHANNEL_SEPARATOR}, which would make channels' names ambiguous."
        )
    return name


def format_name(name: str) -> str:
    """Return an unvalidated name in a form that is safe for a terminal or a log."""
    return name if name and name == name.strip() and name.isprintable() and len(name) <= 120 else f"{name!r:.120}"


def format_names(names: Collection[str], max_count: int = 8) -> str:
    """Return up to `max_count` names separated by commas, and the number of the others."""
    omitted_count = len(names) - max_count
    return ", ".join(islice(names, max_count)) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest known name. Empty if none is known."""
    import difflib

    names_by_casefold = {candidate.casefold(): candidate for candidate in known_names}
    if matches := difflib.get_close_matches(name[: 2 * MAX_NAME_BYTES].casefold(), names_by_casefold, n=1):
        return f" Did you mean {names_by_casefold[matches[0]]}?"
    return f" Known: {format_names(known_names)}." if known_names else ""


def format_unknown_name(kind: str, name: str, known_names: Collection[str], location: str = "") -> str:
    """Return the error message for an unknown name of this `kind`, with a suggestion."""
    return f"There is no {kind} {format_name(name)}{location}.{format_suggestion(name, known_names)}"
