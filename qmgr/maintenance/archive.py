"""The format of a backup file: a compacted store, followed by a JSON label of `LABEL_SIZE` bytes."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Final

import msgspec
from xxhash import xxh3_128

from qmgr.errors import Corrupt, NotFound
from qmgr.store.progress import Progress
from qmgr.store.records import DECODE_ERRORS

SUFFIX: Final = ".backup"
LABEL_SIZE: Final = 4096
BLOCK_SIZE: Final = 1 << 20


class Label(msgspec.Struct):
    """Identifies a backup. `size` and `checksum` cover the store that precedes the label."""

    node: str
    taken_at: datetime
    #: The version of qmgr that created the backup.
    version: str
    size: int
    checksum: str


def find_backup(source: Path, node: str) -> Path:
    """Return `source` if it is a file, else the backup of `node` in that directory. Raises `NotFound`."""
    if source.is_file():
        return source
    path = source / f"{node}{SUFFIX}"
    if path.is_file():
        return path
    other_nodes = sorted(backup_path.stem for backup_path in source.glob(f"*{SUFFIX}"))
    if other_nodes:
        raise NotFound(
            f"{source} has no backup of {node}, only of {', '.join(other_nodes[:10])}. Each node needs its own backup."
        )
    raise NotFound(f"There is no backup of {node} in {source}. Create one with: qmgr backup DIR")


def append_label(path: Path, node: str, taken_at: datetime, version: str, progress: Progress) -> Label:
    """Compute the checksum of the store copy at `path`, append its label, and sync the file."""
    size, hasher = path.stat().st_size, xxh3_128()
    for block in _iter_blocks(path, size, "Sealing", progress):
        hasher.update(block)
    label = Label(node, taken_at, version, size, hasher.hexdigest())
    with path.open("ab") as file:
        file.write(msgspec.json.encode(label).ljust(LABEL_SIZE))
        file.flush()
        os.fsync(file.fileno())
    return label


def read_label(path: Path) -> Label:
    """Return the label of the backup at `path`. Raises `Corrupt` if it is missing or does not match the size."""
    with path.open("rb") as file:
        size = file.seek(max(path.stat().st_size - LABEL_SIZE, 0))
        try:
            label = msgspec.json.decode(file.read(), type=Label)
        except DECODE_ERRORS:
            label = None
    if label is None or label.size != size:
        raise Corrupt(f"{path} is not a backup, or is truncated or damaged. Use another backup.")
    return label


class ContentReader:
    """Iterates over the bytes of the store in a backup. Afterwards, `is_intact` is whether they match the label."""

    def __init__(self, path: Path, label: Label, progress: Progress) -> None:
        self._content_blocks = _iter_blocks(path, label.size, "Reading", progress)
        self._expected_checksum = label.checksum
        self.is_intact = False

    def __iter__(self) -> Iterator[bytes]:
        hasher = xxh3_128()
        for block in self._content_blocks:
            hasher.update(block)
            yield block
        self.is_intact = hasher.hexdigest() == self._expected_checksum


def _iter_blocks(path: Path, size: int, stage: str, progress: Progress) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset in range(0, size, BLOCK_SIZE):
            progress(stage, offset, size)
            yield file.read(min(BLOCK_SIZE, size - offset))
