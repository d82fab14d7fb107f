"""Damages the records of a stopped node's store in its file, as a failing disk would."""

import struct
from pathlib import Path
from typing import NamedTuple

from qmgr.store.files import DATA_FILE, open_lmdb
from qmgr.store.trees import TREES

#: LMDB's header of a leaf node: the value's size, flags, and the key's size.
_NODE_HEADER = struct.Struct("<IHH")
_OVERFLOW_FLAG = 1


class Row(NamedTuple):
    tree: str
    key: bytes
    stored: bytes

    @property
    def size(self):
        return len(self.key) + len(self.stored)


def list_rows(directory, *trees):
    """Return the rows of the last checkpoint, from `trees` or, by default, from all trees."""
    with open_lmdb(Path(directory), readonly=True) as env, env.begin() as txn:
        names = [name for name in trees or TREES if txn.get(name.encode()) is not None]
        handles = {name: env.open_db(name.encode(), txn=txn, create=False) for name in names}
        return [
            Row(name, key, stored_value) for name, handle in handles.items() for key, stored_value in txn.cursor(handle)
        ]


def damage_row(directory, row, offset, xor_bytes):
    """XOR `xor_bytes` into `row` at `offset`, an index into the concatenation of its key and its stored value."""
    original_bytes = row.key + row.stored
    damaged_bytes = bytearray(original_bytes)
    for index, byte in enumerate(xor_bytes[: row.size - offset], offset):
        damaged_bytes[index] ^= byte
    key, stored_value = bytes(damaged_bytes[: len(row.key)]), bytes(damaged_bytes[len(row.key) :])
    with open_lmdb(Path(directory), readonly=True) as env:
        used_size = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    with (Path(directory) / DATA_FILE).open("r+b") as file:
        content = file.read(used_size)
        inline_header, overflow_header = (
            _NODE_HEADER.pack(len(row.stored), flags, len(row.key)) for flags in (0, _OVERFLOW_FLAG)
        )
        # Free pages hold earlier copies of the row, which nothing reads.
        if inline_header + original_bytes in content:
            content = content.replace(inline_header + original_bytes, inline_header + key + stored_value)
        else:
            assert overflow_header + row.key in content
            content = content.replace(overflow_header + row.key, overflow_header + key).replace(
                row.stored, stored_value
            )
        file.seek(0)
        file.write(content)


def flip_random_bit(directory, row, random):
    """Flip one random bit of `row`. The node corrects a single-bit error, except in message content."""
    damage_row(directory, row, random.randrange(row.size), bytes([1 << random.randrange(8)]))


def overwrite_random_bytes(directory, row, random):
    """Corrupt up to four consecutive bytes of `row`, which single-bit correction cannot repair."""
    damage_row(directory, row, random.randrange(row.size), bytes(random.randrange(1, 256) | 3 for _ in range(4)))
