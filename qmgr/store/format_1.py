"""Reads the journal of a store of format 1, for its migration and for reading it without one."""

import struct
from typing import Final

from xxhash import xxh3_64_intdigest

from qmgr.store.journal import JournalContents, decode_changes

_HEADER: Final = struct.Struct(">IQ")


def parse_format_1_journal(meta: bytes, journal: bytes) -> JournalContents:
    """Return the changes that `journal` adds to the checkpoint whose stored `Meta` is `meta`.

    A record is its size, a checksum and its changes. Each checksum is seeded with the one before it.
    """
    contents, offset, seed = JournalContents(), 0, xxh3_64_intdigest(meta)
    while offset + _HEADER.size <= len(journal):
        size, checksum = _HEADER.unpack_from(journal, offset)
        offset += _HEADER.size + size
        record = journal[offset - size : offset]
        if not size or offset > len(journal) or xxh3_64_intdigest(record, seed) != checksum:
            break
        contents.changes += decode_changes(record)
        seed = checksum
    return contents
