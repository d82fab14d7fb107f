"""System calls for files in a directory that other programs use at the same time."""

import ctypes
import errno
import fcntl
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Final

_LIBC: Final = ctypes.CDLL(None, use_errno=True)
_RENAME_NOREPLACE: Final = 1
_SYNC_FILE_RANGE_WRITE: Final = 2
#: As both the offset and the length of `sync_file_range`.
_WHOLE_FILE: Final = ctypes.c_int64(0)
_MAX_SYNC_THREADS: Final = 16
_SYNC_WAIT_INTERVAL: Final = 1.0
#: The `f_type` of NFS, SMB, CIFS, SMB2, FUSE, 9P, Ceph, AFS, kAFS, VirtualBox's shares, GFS2 and OCFS2.
_REMOTE_TYPES: Final = frozenset(
    {
        *(0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x65735546, 0x01021997),
        *(0x00C36400, 0x5346414F, 0x6B414653, 0x786F4256, 0x01161970, 0x7461636F),
    }
)


def rename_without_replacing(source_directory: int, source_name: bytes, directory: int, name: bytes) -> None:
    """Move `source_name` to `name`, each relative to its directory's descriptor. Raises `FileExistsError`.

    Where the file system cannot check and rename atomically, as on NFS, the check precedes the rename.
    """
    if hasattr(_LIBC, "renameat2"):
        if _LIBC.renameat2(source_directory, source_name, directory, name, _RENAME_NOREPLACE) == 0:
            return
        error_number = ctypes.get_errno()
        if error_number not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(error_number, os.strerror(error_number))
    try:
        os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        os.rename(source_name, name, src_dir_fd=source_directory, dst_dir_fd=directory)
    else:
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))


def has_writer(descriptor: int) -> bool | None:
    """Return whether any process has a local file open for writing. `descriptor` must be open for reading only.

    Returns None if the kernel does not tell, as for another user's file without CAP_LEASE.
    """
    try:
        # A process that opens the file during the lease would otherwise end this one with SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def is_remote(descriptor: int) -> bool:
    """Return whether the file system of `descriptor` may have writers that this kernel does not know."""
    # `f_type` is the first field of `struct statfs`, which is smaller than this buffer.
    fields = (ctypes.c_ulong * 64)()
    return _LIBC.fstatfs(descriptor, fields) != 0 or fields[0] & 0xFFFFFFFF in _REMOTE_TYPES


def sync_files(descriptors: list[int], on_wait: Callable[[], None]) -> None:
    """Call `fsync` on each of `descriptors`, and `on_wait` once a second meanwhile. Raises `OSError`.

    The calls are concurrent, because the kernel then serves many with one flush of the disk's cache. All have ended
    when this returns or raises.
    """
    # This queues the data of all files before the first wait. It guarantees nothing.
    for descriptor in descriptors:
        _LIBC.sync_file_range(descriptor, _WHOLE_FILE, _WHOLE_FILE, _SYNC_FILE_RANGE_WRITE)
    thread_count = min(len(descriptors), _MAX_SYNC_THREADS)
    with ThreadPoolExecutor(_MAX_SYNC_THREADS) as executor:
        futures = [executor.submit(_sync_each, descriptors[index::thread_count]) for index in range(thread_count)]
        while wait(futures, _SYNC_WAIT_INTERVAL).not_done:
            on_wait()
    for future in futures:
        future.result()


def _sync_each(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.fsync(descriptor)
