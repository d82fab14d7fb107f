"""Directories that are held open, so that no link or rename can redirect an operation to another one."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Final, Self, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from qmgr.bridges.files.names import RESERVED_PREFIX
from qmgr.platform.shared_files import rename_without_replacing

T = TypeVar("T")
_MANIFEST_NAME: Final = RESERVED_PREFIX + b"manifest"
_NEW_MANIFEST_NAME: Final = _MANIFEST_NAME + b".new"


class Directory:
    """An open directory. A name is that of one of its entries, and is never followed if it is a link.

    The methods raise `OSError`.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self.name = os.fsencode(path.name)
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY) if descriptor is None else descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the descriptor, which releases its lock. A second call does nothing."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def is_replaced(self) -> bool:
        """Return whether the path now leads to another directory."""
        return not os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))

    def list_names(self) -> list[bytes]:
        """Return the names of all entries, in no order."""
        return list(map(os.fsencode, os.listdir(self.descriptor)))

    def list_input_names(self) -> list[bytes]:
        """Return the names of the entries that are not the bridge's own."""
        return [name for name in self.list_names() if not name.startswith(RESERVED_PREFIX)]

    def get_status(self, name: bytes) -> os.stat_result | None:
        """Return the status of the entry `name`, or None if it does not exist."""
        try:
            return os.lstat(name, dir_fd=self.descriptor)
        except FileNotFoundError:
            return None

    def open_file(self, name: bytes) -> int:
        """Return a descriptor for reading `name`. It does not block, even on a FIFO."""
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self.descriptor)

    def create_file(self, name: bytes, mode: int = 0o600) -> int:
        """Create `name`, which must not exist, and return a descriptor for writing."""
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self.descriptor)

    def remove_file(self, name: bytes) -> None:
        """Remove `name` if it exists."""
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.descriptor)

    def move_entry(self, name: bytes, target: "Directory", target_name: bytes) -> None:
        """Rename `name` to `target_name` in `target`. Raises `FileExistsError` if that is taken."""
        rename_without_replacing(self.descriptor, name, target.descriptor, target_name)

    def sync_entries(self) -> None:
        """Make the creation, renaming and removal of entries durable."""
        os.fsync(self.descriptor)

    def open_subdirectory(self, name: bytes) -> "Directory":
        """Open the subdirectory `name`."""
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.descriptor)
        return Directory(self.path / os.fsdecode(name), descriptor)

    def create_subdirectory(self, name: bytes, *, is_shared: bool = False) -> "Directory":
        """Create and open `name`. It is private, unless `is_shared` gives it the permissions of this directory."""
        mode = stat.S_IRWXU | (os.fstat(self.descriptor).st_mode & 0o777 if is_shared else 0)
        # A later chmod would clear the inherited setgid bit.
        umask = os.umask(0)
        try:
            os.mkdir(name, mode, dir_fd=self.descriptor)
        finally:
            os.umask(umask)
        return self.open_subdirectory(name)

    def remove_subdirectory(self, subdirectory: "Directory") -> None:
        """Remove `subdirectory`, which must have no entry but its manifest, and close it."""
        subdirectory.remove_file(_NEW_MANIFEST_NAME)
        subdirectory.remove_file(_MANIFEST_NAME)
        with suppress(FileNotFoundError):
            os.rmdir(subdirectory.name, dir_fd=self.descriptor)
        subdirectory.close()

    def write_manifest(self, value: object) -> None:
        """Atomically and durably replace the directory's manifest, which records what has happened to its files."""
        self.remove_file(_NEW_MANIFEST_NAME)
        with open(self.create_file(_NEW_MANIFEST_NAME), "wb") as file:
            file.write(msgspec.msgpack.encode(value))
            file.flush()
            os.fsync(file.fileno())
        os.rename(_NEW_MANIFEST_NAME, _MANIFEST_NAME, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        self.sync_entries()

    def has_manifest(self) -> bool:
        """Return whether a manifest has been written."""
        return self.get_status(_MANIFEST_NAME) is not None

    def read_manifest(self, value_type: type[T]) -> T | None:
        """Return the manifest, or None if it is missing or damaged."""
        try:
            with open(self.open_file(_MANIFEST_NAME), "rb") as file:
                return msgspec.msgpack.decode(file.read() or b"", type=value_type)
        except (FileNotFoundError, msgspec.DecodeError):
            return None


def build_prefix(purpose: str, *owners: str) -> bytes:
    """Return the start of the names of the subdirectories that `owners` create for `purpose`."""
    parts = [purpose, *(xxh3_64_hexdigest(owner.encode())[:10] for owner in owners), ""]
    return RESERVED_PREFIX + "-".join(parts).encode()


def generate_name(prefix: bytes) -> bytes:
    """Return a name that starts with `prefix` and never repeats. Such names sort by their time of creation."""
    return prefix + f"{time.time_ns():016x}{os.urandom(6).hex()}".encode()
