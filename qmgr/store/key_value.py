"""Stores small typed values, such as tokens and channel stops, in the same transaction as messages."""

from typing import Generic, TypeVar

import msgspec

from qmgr.store.database import Database

T = TypeVar("T")


class KeyValueTable(Generic[T]):
    """The values of one namespace, by name. The namespace and a name may take at most 500 bytes together."""

    def __init__(self, db: Database, namespace: str, value_type: type[T]) -> None:
        self._table = db.open_table("notes", namespace.encode() + b"\0")
        self._decode = msgspec.msgpack.Decoder(value_type).decode

    def get(self, name: str) -> T | None:
        """Return the value of `name`, or None if it is not set."""
        value = self._table.get(name.encode())
        return None if value is None else self._decode(value)

    def put(self, name: str, value: T) -> None:
        """Set the value of `name`. It is durable after the next commit."""
        self._table.put(name.encode(), msgspec.msgpack.encode(value))

    def delete(self, name: str) -> None:
        """Delete `name` if it is set."""
        self._table.delete(name.encode())

    def read_all(self) -> dict[str, T]:
        """Return every value of the namespace, by name."""
        return {key.decode(): self._decode(value) for key, value in self._table.items()}
