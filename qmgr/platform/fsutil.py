"""Locks, syncs and replaces files, and creates them with the right owner.

A file that root creates for a node must belong to the node's user, or the daemon could not open it. That user can
also create links in the directory, so root does not write through a link to a file that the user does not own.
"""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

MOUNT_TABLE: Final = Path("/proc/self/mountinfo")


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def hold_directory_lock(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. A lock on a file would stay with the old file when that is replaced."""
    with _open_directory(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable."""
    with _open_directory(directory) as descriptor:
        os.fsync(descriptor)


def try_lock_file(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file until it is closed, and return True. Return False if another process prevents that."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_vectors_at(descriptor: int, buffers: tuple[bytes, ...], offset: int) -> int:
    """Write `buffers` at `offset` with one system call, and return the number of bytes written."""
    return os.pwritev(descriptor, buffers, offset)


def sync_data(descriptor: int) -> None:
    """Make a file's content durable, without its timestamps."""
    os.fdatasync(descriptor)


def allocate_space(descriptor: int, offset: int, size: int) -> None:
    """Reserve disk blocks for `size` bytes from `offset` on, extending the file if necessary. Raises `OSError`."""
    os.posix_fallocate(descriptor, offset, size)


def replace_files(directory: Path, contents: Mapping[str, bytes], get_mode: Callable[[str], int] | None = None) -> None:
    """Durably replace the files of `directory` that `contents` names. The caller must exclude other writers.

    Every file is written before any is renamed, so a full disk changes none. With `get_mode`, a file gets the mode
    for its name and is owned as `open_for_owner` says. Without it, the file must exist, and keeps its mode and owner.
    """
    for name in contents:
        if _is_mount_point(directory / name):
            reason = f"{name} is a bind mount, which cannot be replaced atomically. Mount its directory instead"
            raise OSError(errno.EBUSY, reason)
    temporary_paths = {name: directory / f".{name}.new" for name in contents}
    try:
        for name, path in temporary_paths.items():
            path.unlink(missing_ok=True)
            with open(
                open_for_owner(path, os.O_WRONLY | os.O_EXCL, get_mode(name) if get_mode else 0o600), "wb"
            ) as file:
                if get_mode is None:
                    _copy_permissions(directory / name, file.fileno())
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, path in temporary_paths.items():
            path.replace(directory / name)
    finally:
        for path in temporary_paths.values():
            path.unlink(missing_ok=True)
    sync_directory(directory)


def _is_mount_point(path: Path) -> bool:
    """`os.path.ismount` does not detect a bind mount within one file system."""
    real_path = os.fsencode(path.parent.resolve() / path.name)
    escaped_path = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], real_path)
    with suppress(OSError), MOUNT_TABLE.open("rb") as mounts:
        return any(line.split(b" ")[4] == escaped_path for line in mounts)
    return False


def _copy_permissions(source: Path, descriptor: int) -> None:
    # It is opened for writing, because a rename alone would replace a read-only file.
    with source.open("r+b") as file:
        status = os.fstat(file.fileno())
    # Only root may change the owner, but any member of the group may keep the group.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(PermissionError):
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def open_for_owner(path: Path, flags: int, mode: int = 0o600, like: Path | None = None) -> int:
    """Open `path` with `os.open` flags and return the descriptor. A missing file is created with `mode`.

    A file that root creates gets the owner of `like`, by default its directory. Raises `OSError`.
    """
    reject_foreign_links(path)
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        if flags & os.O_EXCL:
            raise
        return os.open(path, flags)
    try:
        inherit_owner(descriptor, like or path.parent)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def create_for_owner(path: Path, like: Path | None = None) -> int:
    """Create a private file as `open_for_owner` does, and return a descriptor for writing. It must not exist."""
    return open_for_owner(path, os.O_WRONLY | os.O_EXCL, like=like)


def ensure_file(path: Path, like: Path | None = None) -> None:
    """Create `path` as `open_for_owner` does if it is missing. Call it before a library opens the file by name."""
    # An existing file is not opened: closing a descriptor would release this process's POSIX locks on it.
    with suppress(FileExistsError):
        os.close(create_for_owner(path, like))


def ensure_directory(path: Path, mode: int = 0o700, parent_mode: int = 0o700) -> None:
    """Durably create `path` with `mode`, and missing parents with `parent_mode`. Each gets its parent's owner."""
    reject_foreign_links(path)
    if not path.is_dir():
        ensure_directory(path.parent, parent_mode, parent_mode)
        path.mkdir(mode=mode, exist_ok=True)
        inherit_owner(path, path.parent)
        sync_directory(path.parent)


def inherit_owner(target: int | Path, like: Path) -> None:
    """Give the descriptor or path `target` the owner and group of `like`, if this process is root's."""
    if os.geteuid() != 0:
        return
    owner = like.stat()
    if owner.st_uid != 0:
        # Root cannot change owners on some file systems, or in a container without CAP_CHOWN.
        with suppress(PermissionError):
            os.chown(target, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(target, int))


def reject_foreign_links(path: Path) -> None:
    """As root, raise `PermissionError` if another user's link leads from `path` to a file that is not that user's."""
    if os.geteuid() != 0:
        return
    for component in (path, *path.parents):
        try:
            status = component.lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISLNK(status.st_mode):
            link_uid = status.st_uid
        elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            link_uid = component.parent.stat().st_uid
        else:
            continue
        if link_uid != 0 and not (component.exists() and component.stat().st_uid == link_uid):
            reason = (
                f"{component} is a link that uid {link_uid} controls, to a file that this user does not own. "
                "Remove the link, or run the command as that user"
            )
            raise PermissionError(errno.EPERM, reason, str(path))
