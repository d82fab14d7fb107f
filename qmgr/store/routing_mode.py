"""Stores whether this node keeps the direct channels that release 0.1.0 has between all roots.

A 0.1.0 root neither sends through the manager nor accepts what the manager forwards. The migration from format 1
therefore sets the flag, and the manager keeps it set for as long as any node reports that release.
"""

from typing import Final

from qmgr.store.database import Database
from qmgr.store.key_value import KeyValueTable

_NAMESPACE: Final = "routing"
_NAME: Final = "keeps direct links"


def load_keeps_direct_links(db: Database) -> bool:
    """Return the flag, which is False in a new store."""
    return bool(KeyValueTable(db, _NAMESPACE, bool).get(_NAME))


def save_keeps_direct_links(db: Database, keeps_direct_links: bool) -> None:
    """Set the flag. It is durable after the next commit."""
    KeyValueTable(db, _NAMESPACE, bool).put(_NAME, keeps_direct_links)
