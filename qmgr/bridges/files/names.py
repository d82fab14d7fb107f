"""File names: which ones a source takes, and how they map to and from the header `filename`. A name is bytes."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Final

from qmgr.config.names import normalize_nfc

FILENAME_HEADER: Final = "filename"
#: Begins the name of everything that a bridge keeps in its directory.
RESERVED_PREFIX: Final = b".qmgr-"
MAX_NAME_SIZE: Final = 255
_MAX_EXTENSION_SIZE: Final = 16
_TEMPORARY_NAME: Final = re.compile(r"\A~|(~|\.(tmp|temp|part|partial|filepart|crdownload|swp))\Z", re.IGNORECASE)


def compile_pattern(pattern: str) -> Callable[[bytes], bool]:
    """Return a test for the glob `pattern`. A hidden or temporary name passes only if `pattern` is such a name too."""
    match_name = re.compile(fnmatch.translate(pattern)).match
    accepts_hidden, accepts_temporary = pattern.startswith("."), bool(_TEMPORARY_NAME.search(pattern))

    def is_matching(name: bytes) -> bool:
        if name.startswith(RESERVED_PREFIX if accepts_hidden else b"."):
            return False
        text = normalize_nfc(name.decode(errors="surrogateescape"))
        return bool(match_name(text)) and (accepts_temporary or not _TEMPORARY_NAME.search(text))

    return is_matching


def compute_sort_key(name: bytes) -> list[bytes | int]:
    """Return a key that sorts numbers within names by value, so that sale9 precedes sale10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(rb"(\d+)", name))]


def format_name(name: bytes) -> str:
    """Return `name` as text, with escapes for the bytes that are not UTF-8."""
    return name.decode(errors="backslashreplace")


def encode_header(name: bytes) -> str | bytes:
    """Return the header's value for `name`: text, or the bytes themselves if they are not UTF-8."""
    try:
        return name.decode()
    except UnicodeError:
        return name


def decode_header(value: object, message_id: str) -> bytes:
    """Return a visible name with no directory part for the header's `value`, or `message_id` if that has no name."""
    name = value.encode(errors="replace") if isinstance(value, str) else value
    if not isinstance(name, bytes) or not name.strip(b". /"):
        return message_id.encode()
    name = name.replace(b"/", b"_").replace(b"\0", b"_")
    return _add_suffix(b"_" + name if name.startswith(b".") else name, b"")


def iter_alternatives(name: bytes, unique_suffix: str) -> Iterator[bytes]:
    """Yield `name`, and then names without end to try if it is taken. Each keeps the extension."""
    yield name
    yield _add_suffix(name, f"-{unique_suffix}".encode())
    for number in count(2):
        yield _add_suffix(name, f"-{unique_suffix}-{number}".encode())


def _add_suffix(name: bytes, suffix: bytes) -> bytes:
    """Insert `suffix` before the extension, and shorten the stem to fit `MAX_NAME_SIZE`."""
    if not suffix and len(name) <= MAX_NAME_SIZE:
        return name
    stem, extension = os.path.splitext(name)
    if len(extension) > _MAX_EXTENSION_SIZE:
        stem, extension = name, b""
    stem_size = MAX_NAME_SIZE - len(suffix) - len(extension)
    # A character of UTF-8 has up to three continuation bytes, and is not split.
    for _ in range(3):
        if stem_size < len(stem) and stem[stem_size] & 0xC0 == 0x80:
            stem_size -= 1
    return stem[:stem_size] + suffix + extension
