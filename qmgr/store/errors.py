"""The exceptions that a store raises, in addition to those of `qmgr.errors`."""

from typing import TypeAlias

import lmdb

from qmgr.errors import StoreFailed

#: Raised by the storage engine from any read or write. The open transaction is unusable afterwards.
StorageEngineError: TypeAlias = lmdb.Error


class ReopenRequired(StoreFailed):
    """The node's in-memory state no longer matches its store. Commits fail until the store is opened again."""


class DamagedRecord(ReopenRequired):
    """A row does not match its checksum. Opening the store again repairs it."""
