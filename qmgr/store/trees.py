"""The names of the store's LMDB trees. The journal refers to a tree by its index, so add new ones at the end."""

from typing import Final

#: Small tables share the tree "state", so that a commit dirties few pages.
TREES: Final = (
    "state",
    "blobs",
    "entries",
    "expiry",
    "ids",
    "outcomes",
    "dedupe",
    "cohorts",
    "notes",
    "mirror",
    "quarantine",
    "scratch",
    "archive",
    "id_hashes",
    "key_hashes",
    "refcounts",
    "schedule",
    "audit",
)
#: A store of format 1 has only these.
FORMAT_1_TREES: Final = TREES[:9]
