"""Addresses of Unix sockets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

#: The kernel's address holds 107 bytes.
_MAX_PATH_BYTES: Final = 100


@contextmanager
def open_unix_address(path: Path) -> Iterator[str]:
    """Yield an address that binds or connects to `path`. A long path is reached through its directory's descriptor."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
