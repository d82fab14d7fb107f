"""Reports the changes to one directory's entries.

It calls inotify directly, because portable libraries report a rename as a creation, and omit the close of a file.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

MODIFY: Final = 0x2
CLOSE_WRITE: Final = 0x8
MOVED_FROM: Final = 0x40
MOVED_TO: Final = 0x80
CREATE: Final = 0x100
DELETE: Final = 0x200
#: The kernel has dropped events.
OVERFLOW: Final = 0x4000

#: Omits the events of a file that is still open after it has been deleted or replaced.
_EXCLUDE_UNLINKED: Final = 0x4000000
_WATCH_MASK: Final = MODIFY | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | _EXCLUDE_UNLINKED
_EVENT_HEADER: Final = struct.Struct("iIII")
#: More than the kernel's default queue of 16,384 events with short names takes.
_READ_SIZE: Final = 1 << 20
_LIBC: Final = ctypes.CDLL(None, use_errno=True)


class DirectoryWatch:
    """An inotify instance that watches `path`. The constructor raises `OSError`, as at the user's limit of those."""

    def __init__(self, path: Path) -> None:
        #: Readable when there are events.
        self.descriptor: int = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0 or _LIBC.inotify_add_watch(self.descriptor, os.fsencode(path), _WATCH_MASK) < 0:
            error_number = ctypes.get_errno()
            with suppress(OSError):
                self.close()
            raise OSError(error_number, os.strerror(error_number))

    def iter_events(self) -> Iterator[tuple[int, bytes]]:
        """Yield the mask and the entry's name of each queued event, in order. It does not wait."""
        while True:
            try:
                data = os.read(self.descriptor, _READ_SIZE)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                _, mask, _, name_size = _EVENT_HEADER.unpack_from(data, offset)
                offset += _EVENT_HEADER.size + name_size
                yield mask, data[offset - name_size : offset].rstrip(b"\0")
            if len(data) < _READ_SIZE // 2:
                return

    def close(self) -> None:
        """End the watch."""
        os.close(self.descriptor)
