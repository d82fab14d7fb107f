"""Each system's own database: a SQLite file in the current directory, or what RETAIL_DATABASE names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa

import qmgr

TABLES = [
    "CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT NOT NULL, cents INTEGER)",
    "CREATE TABLE orders (number TEXT PRIMARY KEY, sku TEXT NOT NULL, quantity INTEGER NOT NULL)",
    "CREATE TABLE sold (sku TEXT PRIMARY KEY, quantity INTEGER NOT NULL)",
    "CREATE TABLE applied (message_id TEXT PRIMARY KEY)",
]


class Transaction:
    """Runs statements with named parameters, such as `:sku`."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def execute(self, statement: str, **parameters: object) -> sa.CursorResult[*tuple[Any, ...]]:
        return self._connection.execute(sa.text(statement), parameters)


@cache
def get_engine(system: str) -> sa.Engine:
    """Return the engine of the database of `system`, which the SQL source in qmgr.toml also reads."""
    url = os.environ.get("RETAIL_DATABASE", "sqlite:///{system}.db").replace("{system}", system)
    return sa.create_engine(url, poolclass=sa.NullPool)


@contextmanager
def open_transaction(system: str) -> Iterator[Transaction]:
    """Yield a transaction that commits at the end. Any exception rolls it back, `qmgr.Retry` included."""
    with get_engine(system).begin() as connection:
        yield Transaction(connection)


def register_change(db: Transaction, object_type: str, reference: str) -> None:
    """Insert a registration into the outbox. It is sent if the transaction commits, and only afterwards."""
    insert = "INSERT INTO qmgr_outbox (message_class, body, is_registration) VALUES (:type, :reference, true)"
    db.execute(insert, type=object_type, reference=reference.encode())


def mark_applied(db: Transaction, message: qmgr.Message) -> bool:
    """Record the message id in the current transaction. Return False if the message was already applied."""
    return (
        db.execute("INSERT INTO applied VALUES (:id) ON CONFLICT DO NOTHING RETURNING 1", id=message.id).scalar() == 1
    )


def save_product(db: Transaction, sku: str, name: str) -> None:
    """Insert the product, or update its name."""
    upsert = "INSERT INTO products VALUES (:sku, :name, NULL) ON CONFLICT (sku) DO UPDATE SET name = excluded.name"
    db.execute(upsert, sku=sku, name=name)


def require_product(db: Transaction, sku: str) -> None:
    """Raise `qmgr.Retry` unless the product `sku` exists."""
    if not db.execute("SELECT 1 FROM products WHERE sku = :sku", sku=sku).first():
        raise qmgr.Retry(reason=f"the product {sku} has not arrived yet")
