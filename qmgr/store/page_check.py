"""Checks the page structure of a store file without opening it in LMDB, which can crash on a damaged page."""

import os
import struct
from pathlib import Path
from typing import Any, Final, NamedTuple

from lmdb import verify

#: The library reports faults only as text. This phrase marks the one kind that leaves a tree readable.
_KEY_ORDER_PHRASE: Final = "keys out of order"


class PageFault(NamedTuple):
    """One defect in the page structure of a store file."""

    description: str
    #: LMDB can still iterate over a tree whose keys are only out of order, and a node repairs such a tree.
    is_repairable: bool


class _Verifier(verify._Verifier):
    """Accepts a value that needs fewer overflow pages than it has, which the library would report as damage.

    LMDB keeps all the pages of a value that a transaction writes and then replaces with a smaller one.
    """

    def _bigdata(self, ctx: Any, pgno: int, i: int, buf: bytes, doff: int, dsize: int, want_bytes: bool) -> Any:
        library: Any = super()
        page = library.read_page(*struct.unpack_from("Q", buf, doff)) if doff + 8 <= len(buf) else None
        capacity = library._pg_pages(page, 0) * self.psize - self.hdrsz if page else 0
        value = library._bigdata(ctx, pgno, i, buf, doff, max(dsize, capacity), want_bytes)
        return value and value[:dsize]


def find_page_faults(path: Path) -> list[PageFault]:
    """Return the defects of the store file at `path`. The result is valid only if nothing writes to it meanwhile."""
    try:
        with path.open("rb") as file:
            descriptions = _Verifier(file, os.fstat(file.fileno()).st_size).verify()  # type: ignore[no-untyped-call]
    except verify.VerifyError as error:
        descriptions = [str(error)]
    return [PageFault(description, _KEY_ORDER_PHRASE in description) for description in descriptions]
