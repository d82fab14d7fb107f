"""Stores the audit log in the tree "audit". No row is ever rewritten, and only expiry deletes one.

| Key | Value |
|---|---|
| `a`, number | `StoredAction` |
| `a`, number, `r` | the outcome of an action that took several commits |
| `m`, the first 4 bytes of a batch id, number, step | the rest of each such id that the step changed, with its mask |

Numbers are stored inverted, so that a scan finds the newest action first. Four bytes of an id cover 65 seconds of puts,
so a bulk action writes few rows, and the lookup of one message reads few.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Final

import msgspec

from qmgr.api.audit import RETENTION_DAYS
from qmgr.store.clock import Clock
from qmgr.store.database import Database
from qmgr.store.records import Record
from qmgr_channels import bitmap

AUDIT_TREE: Final = "audit"
ACTION_PREFIX: Final = b"a"
_MESSAGES_PREFIX: Final = b"m"
_OUTCOME_SUFFIX: Final = b"r"
_MAX_NUMBER: Final = (1 << 64) - 1
_BUCKET_SIZE: Final = 4
#: The last two bytes of a batch id are zero.
_BATCH_ID_SIZE: Final = 14
_RETENTION_MS: Final = RETENTION_DAYS * 86_400_000
#: The messages of an action's later steps expire with `history`, so that daily purges of many single puts cannot
#: fill the store. A step covers up to 128 batches.
FULLY_RETAINED_STEPS: Final = 8
_MIN_BULK_RETENTION_MS: Final = 7 * 86_400_000


class StoredAction(Record):
    """The stored fields of an `AuditRecord`."""

    #: In Unix milliseconds.
    at: int
    running_time: int
    who: str
    interface: str
    from_node: str
    action: str
    detail: str
    outcome: str | None = None


_decode_action: Final = msgspec.msgpack.Decoder(StoredAction).decode
_decode_masks: Final = msgspec.msgpack.Decoder(dict[bytes, bytes]).decode


def build_action_key(number: int) -> bytes:
    """Return the key of the action `number`."""
    return ACTION_PREFIX + _encode_number(number)


def get_next_number(newest_key: bytes | None, wall_time: int) -> int:
    """Return the number of the action that follows the row `newest_key`, which is None if the log is empty.

    Numbers follow the wall clock, so that a restore can merge the logs of two stores.
    """
    return max(_decode_number(newest_key[1:9]) + 1 if newest_key else 0, wall_time)


def validate_row(key: bytes, value: bytes) -> None:
    """Raise one of `DECODE_ERRORS` if a row of the tree cannot be decoded."""
    if key.startswith(_MESSAGES_PREFIX):
        _decode_masks(value)
    else:
        msgspec.msgpack.decode(value, type=str if key[9:] else StoredAction)


class AuditStore:
    """The rows of the audit log. Writes ignore `max_bytes`, as acks do."""

    def __init__(self, db: Database, clock: Clock) -> None:
        self._table = db.open_table(AUDIT_TREE)
        self._clock = clock

    def append_action(self, action: StoredAction) -> int:
        """Add `action`, and return its number."""
        newest_row = self._table.find_first_row(ACTION_PREFIX)
        newest_key = newest_row[0] if newest_row and newest_row[0].startswith(ACTION_PREFIX) else None
        number = get_next_number(newest_key, self._clock.get_wall_time())
        self._table.put(build_action_key(number), msgspec.msgpack.encode(action))
        return number

    def append_outcome(self, number: int, outcome: str) -> None:
        """Add the outcome of the action `number`, which was appended without one."""
        self._table.put(build_action_key(number) + _OUTCOME_SUFFIX, msgspec.msgpack.encode(outcome))

    def append_messages(self, number: int, step: int, masks: Mapping[bytes, int]) -> None:
        """Record that the action `number` changed the messages `masks`, by batch id. Each call needs a new `step`."""
        buckets: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
        for batch_id, mask in masks.items():
            buckets[batch_id[:_BUCKET_SIZE]][batch_id[_BUCKET_SIZE:_BATCH_ID_SIZE]] = bitmap.pack(mask)
        suffix = _encode_number(number) + step.to_bytes(4)
        for bucket, packed_masks in buckets.items():
            self._table.put(_MESSAGES_PREFIX + bucket + suffix, msgspec.msgpack.encode(packed_masks))

    def get_action(self, number: int) -> StoredAction | None:
        """Return the action `number` with its outcome, or None if it is not stored."""
        key = build_action_key(number)
        value = self._table.get(key)
        if value is None:
            return None
        action = _decode_action(value)
        if action.outcome is None and (outcome := self._table.get(key + _OUTCOME_SUFFIX)):
            action.outcome = msgspec.msgpack.decode(outcome, type=str)
        return action

    def iter_numbers(self, before: int | None = None) -> Iterator[int]:
        """Yield the numbers of the actions below `before`, newest first. The caller may commit between two."""
        for key, _ in self._table.iter_rows(ACTION_PREFIX, ACTION_PREFIX + _encode_bound(before)):
            if not key[9:]:
                yield _decode_number(key[1:])

    def iter_message_numbers(self, batch_id: bytes, index: int, before: int | None = None) -> Iterator[int | None]:
        """As `iter_numbers`, for the actions that changed one message. None marks a row that was only examined."""
        prefix, id_suffix = _MESSAGES_PREFIX + batch_id[:_BUCKET_SIZE], batch_id[_BUCKET_SIZE:_BATCH_ID_SIZE]
        previous_number = None
        for key, value in self._table.iter_rows(prefix, prefix + _encode_bound(before)):
            if id_suffix in value and bitmap.unpack(_decode_masks(value).get(id_suffix, b"")) >> index & 1:
                number = _decode_number(key[len(prefix) : -4])
                yield None if number == previous_number else number
                previous_number = number
            else:
                yield None

    def delete_expired_rows(self, start: bytes, max_rows: int, history_ms: int) -> bytes | None:
        """Examine `max_rows` rows from the key `start` on. Returns the next `start`, or None at the end."""
        bulk_retention_ms = max(history_ms, _MIN_BULK_RETENTION_MS)
        rows = list(islice(self._table.iter_items(start=start), max_rows))
        for key, value in rows:
            if key.startswith(_MESSAGES_PREFIX):
                action_value = self._table.get(ACTION_PREFIX + key[1 + _BUCKET_SIZE : -4])
                is_bulk = int.from_bytes(key[-4:]) >= FULLY_RETAINED_STEPS
                is_expired = action_value is None or (is_bulk and self._is_older(action_value, bulk_retention_ms))
            elif key[9:]:
                is_expired = self._table.get(key[:9]) is None
            else:
                is_expired = self._is_older(value, _RETENTION_MS)
            if is_expired:
                self._table.delete(key)
        return rows[-1][0] + b"\0" if len(rows) == max_rows else None

    def _is_older(self, action_value: bytes, age_ms: int) -> bool:
        """Both the wall clock and the running time must show the age, so that a wrong clock erases nothing."""
        action, clock = _decode_action(action_value), self._clock
        return min(clock.get_wall_time() - action.at, clock.get_running_time() - action.running_time) > age_ms


def _encode_number(number: int) -> bytes:
    return (_MAX_NUMBER - number).to_bytes(8)


def _decode_number(data: bytes) -> int:
    return _MAX_NUMBER - int.from_bytes(data)


def _encode_bound(before: int | None) -> bytes:
    return b"" if before is None else _encode_number(max(before - 1, 0))
