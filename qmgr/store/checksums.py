"""Computes and checks row checksums. Each is seeded with the row's tree and key, so it covers those too.

A value is stored with its checksum appended. A chunk of content has its checksum in its key instead, so that the
content is never copied to append one, and is hashed once for both the store and the channel.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from qmgr.store.trees import TREES

CHECKSUM_SIZE: Final = 8
#: The key of a chunk: the blob number, the offset at which the chunk ends, and its seeded checksum.
CHUNK_KEY: Final = struct.Struct(">QI8s")
#: Correction tries every bit, so its time grows with the square of the size. This size takes about a second.
MAX_CORRECTABLE_BYTES: Final = 32 << 10

#: Indexes into `TREES`.
STATE: Final = TREES.index("state")
BLOBS: Final = TREES.index("blobs")
MIRROR: Final = TREES.index("mirror")
#: The rows of these trees cannot be derived from others, so each checkpoint also writes them to the tree "mirror".
MIRRORED_TREES: Final = (STATE, TREES.index("notes"))
#: The key of the format number in the tree "state". That row has no checksum, since every release must read it.
FORMAT_KEY: Final = b"format"
#: Two digits, so that no flipped bit turns it into the number of a later format.
FORMAT_VALUE: Final = b"02"


def append_checksum(tree: int, key: bytes, value: bytes | memoryview) -> bytes:
    """Return `value` as it is stored under `key` in the tree with index `tree`."""
    return b"".join((value, xxh3_64_digest(value, xxh3_64_intdigest(key, tree))))


def append_checksums(tree: int, keys: Sequence[bytes], values: Iterable[bytes]) -> list[bytes]:
    """Return `append_checksum` of each of `keys`, with the value at the same index."""
    return [
        value + xxh3_64_digest(value, xxh3_64_intdigest(key, tree)) for key, value in zip(keys, values, strict=True)
    ]


def strip_checksum(tree: int, key: bytes, stored_value: bytes) -> bytes | None:
    """Return the value that `stored_value` holds, or None if its checksum does not match."""
    value = stored_value[:-CHECKSUM_SIZE]
    return value if xxh3_64_digest(value, xxh3_64_intdigest(key, tree)) == stored_value[-CHECKSUM_SIZE:] else None


def toggle_chunk_seed(blob: int, end: int, checksum: bytes) -> bytes:
    """Convert the checksum of a chunk's content to the one in its key, or back."""
    return (int.from_bytes(checksum) ^ xxh3_64_intdigest(end.to_bytes(4), blob)).to_bytes(CHECKSUM_SIZE)


def get_chunk_checksum(key: bytes) -> bytes | None:
    """Return the checksum that the content under `key` must have. None if `key` is malformed."""
    return toggle_chunk_seed(*CHUNK_KEY.unpack(key)) if len(key) == CHUNK_KEY.size else None


def get_mirror_key(tree: int, key: bytes) -> bytes:
    """Return the key, in the tree "mirror", of the copy of the row `key` of the tree with index `tree`."""
    return bytes((tree,)) + key


def is_row_intact(tree: int, key: bytes, stored_value: bytes) -> bool:
    """Return whether a row of any tree matches its checksum."""
    if tree == BLOBS:
        return get_chunk_checksum(key) == xxh3_64_digest(stored_value)
    if tree == MIRROR:
        return bool(key) and key[0] in MIRRORED_TREES and is_row_intact(key[0], key[1:], stored_value)
    if tree == STATE and key == FORMAT_KEY:
        return stored_value == FORMAT_VALUE
    return strip_checksum(tree, key, stored_value) is not None


def iter_bit_flips(data: bytes) -> Iterator[bytes]:
    """Yield each value that differs from `data` in one bit. Yields nothing beyond `MAX_CORRECTABLE_BYTES` bytes."""
    buffer = bytearray(data if len(data) <= MAX_CORRECTABLE_BYTES else b"")
    for index, byte in enumerate(bytes(buffer)):
        for bit in range(8):
            buffer[index] = byte ^ 1 << bit
            yield bytes(buffer)
        buffer[index] = byte


def correct_row(tree: int, key: bytes, stored_value: bytes) -> tuple[bytes, bytes] | None:
    """Return the original key and stored value of a row in which one bit has flipped. None for other damage."""
    for candidate in iter_bit_flips(key):
        if is_row_intact(tree, candidate, stored_value):
            return candidate, stored_value
    return next(((key, value) for value in iter_bit_flips(stored_value) if is_row_intact(tree, key, value)), None)
