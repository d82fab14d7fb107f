"""Files that exist only in memory, for a library that reads its input from a path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_memory_file(content: bytes) -> Iterator[Path]:
    """Yield a path from which this process can read `content` until the block ends. It needs no writable disk."""
    with open(os.memfd_create("qmgr"), "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")
