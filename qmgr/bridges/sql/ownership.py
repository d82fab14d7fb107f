"""The record of the one source that may publish the rows of an outbox. Nodes share nothing but the database.

An outbox's row of `qmgr_sources` names its owner, a system on a node. The first source to run becomes the owner. The
names outlast a replaced machine, a restored store and a failover, and only `qmgr sql claim` changes them.

A source sets `publisher` before it publishes a batch, and clears it when it deletes the last one. A new owner waits for
that, since it would otherwise publish those rows again. If the wait times out, it adds an incident.
"""

from typing import Final

import sqlalchemy as sa

from qmgr.bridges.sql.database import Database
from qmgr.bridges.sql.tables import define_sources
from qmgr.config.sql import SqlBridge

_NO_PUBLISHER: Final = ""


class Ownership:
    """The row of `endpoint`'s table, for the source `name`. Call each method in a transaction."""

    def __init__(self, database: Database, endpoint: SqlBridge, name: str) -> None:
        self.name = name
        self._connection = database.connection
        self._table = define_sources(endpoint.schema)
        # SQLite ignores the case of ASCII letters in a table's name.
        is_folded = database.dialect.name == "sqlite"
        self._table_name = endpoint.table.encode().lower().decode() if is_folded else endpoint.table
        self._is_own_row = self._table.c.table_name == self._table_name

    def create_row(self) -> None:
        """Make this source the owner, unless the outbox has one. It creates `qmgr_sources` if that is missing."""
        self._table.create(self._connection, checkfirst=True)
        if self.read_owner() is None:
            values = {"table_name": self._table_name, "owner": self.name, "publisher": _NO_PUBLISHER}
            self._connection.execute(self._table.insert().values(values))

    def read_owner(self) -> str | None:
        """Return the name of the owner, or None if the row is missing."""
        owner: str | None = self._connection.scalar(sa.select(self._table.c.owner).where(self._is_own_row))
        return owner

    def read_other_publisher(self) -> str | None:
        """Return the name of an earlier owner that has not finished its last batch, or None."""
        publisher = self._connection.scalar(sa.select(self._table.c.publisher).where(self._is_own_row))
        return None if publisher in (_NO_PUBLISHER, self.name) else publisher

    def replace_owner(self, owner: str) -> None:
        """Make this source the owner, if `owner` still is."""
        self._update_row(self._table.c.owner == owner, owner=self.name)

    def begin_batch(self) -> bool:
        """Record that this source publishes a batch, and return True, if it is the owner."""
        # The count makes the update a write, which MariaDB would skip for an unchanged row.
        columns = self._table.c
        return self._update_row(columns.owner == self.name, publisher=self.name, batch_count=columns.batch_count + 1)

    def end_batch(self) -> None:
        """Record that this source publishes no batch."""
        self._update_row(self._table.c.publisher == self.name, publisher=_NO_PUBLISHER)

    def _update_row(self, condition: sa.ColumnElement[bool], **values: object) -> bool:
        update = self._table.update().where(self._is_own_row, condition).values(values)
        return self._connection.execute(update).rowcount > 0
