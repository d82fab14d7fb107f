"""Records the upper bounds of expired batch ids, so that the node knows which replays it cannot check for duplicates.

A stamped batch is compared by its origin's run and sequence number. Release 0.1.0 neither stamps a batch nor forwards a
stamp, so an unstamped batch is compared by its id with the highest expired id. That needs no correct clock: an expired
id is never above the maximum, and a client whose clock is wrong only makes the test stricter.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Final

import msgspec
from xxhash import xxh3_128_digest

from qmgr.store.database import Database
from qmgr.store.index_records import BatchRecord, Horizon, OriginIdBounds
from qmgr.store.subqueues import encode_record
from qmgr_channels.envelope import Envelope, Stamp

#: A horizon lists this many runs of its origin. Older ones share one sequence number.
MAX_RUNS: Final = 64
#: A wildcard priority, for a record that does not contain the priority at which its batch arrived.
_ANY_PRIORITY: Final = -1
#: `OriginIdBounds.max_received_id` is rounded up by a minute of id time, so that it is seldom rewritten.
_ID_MARGIN: Final = 60_000 << 80
_MAX_ID: Final = (1 << 128) - 1


class Horizons:
    """The horizon of each origin, queue and priority, and the id bounds of each origin."""

    def __init__(self, db: Database) -> None:
        self._horizons = db.open_table("notes", b"\0horizons\0")
        self._bounds = db.open_table("notes", b"\0origins\0")
        self._incomplete_marker = db.open_table("notes", b"\0incomplete records")
        #: Records may lack messages that have entered a queue, so their outcomes and entries must be consulted too.
        self.are_records_incomplete = self._incomplete_marker.get(b"") is not None
        self._seen_ids: dict[str, bytes] = {}
        self._get_cached_horizon = lru_cache(maxsize=1024)(self._get_horizon)

    def record_arrival(self, origin: str, batch_id: bytes) -> None:
        """Keep an upper bound of the ids from `origin`, for the case that records are lost."""
        if batch_id <= self._seen_ids.get(origin, b""):
            return
        bounds = self._get_bounds(origin)
        if batch_id > bounds.max_received_id:
            bounds.max_received_id = min(int.from_bytes(batch_id) + _ID_MARGIN, _MAX_ID).to_bytes(16)
            self._bounds.put(origin.encode(), encode_record(bounds))
        self._seen_ids[origin] = bounds.max_received_id

    def advance_past(self, expired_batches: Iterable[tuple[bytes, BatchRecord]]) -> None:
        """Advance the horizons past `expired_batches`, whose records are being deleted."""
        changed_horizons: dict[tuple[str, str, int], Horizon] = {}
        for batch_id, record in expired_batches:
            for queue, copy_id, _ in record.received_masks:
                priorities = [priority for name, priority in record.priorities if name == queue]
                for priority in priorities or [_ANY_PRIORITY]:
                    key = record.origin, queue, priority
                    if key not in changed_horizons:
                        changed_horizons[key] = self._get_horizon(*key)
                    # A moved copy arrives out of its origin's order, so its stamp is no bound for other batches.
                    _advance_horizon(changed_horizons[key], batch_id, None if copy_id else record.stamp)
        for key, horizon in changed_horizons.items():
            self._horizons.put(xxh3_128_digest(encode_record(key)), encode_record(horizon))
        self._get_cached_horizon.cache_clear()

    def mark_ids_lost(self, origin: str, max_id: bytes) -> None:
        """Treat every id from `origin` up to `max_id` as possibly missing from the index."""
        bounds = self._get_bounds(origin)
        bounds.max_lost_id = max(bounds.max_lost_id, max_id)
        self._bounds.put(origin.encode(), encode_record(bounds))

    def mark_all_ids_lost(self) -> None:
        """Treat every id that has arrived so far as possibly missing from the index."""
        for key, _ in self._bounds.iter_rows():
            self.mark_ids_lost(key.decode(), self._get_bounds(key.decode()).max_received_id)

    def mark_records_incomplete(self) -> None:
        """Set `are_records_incomplete`, after a loss of commits or of records."""
        self._incomplete_marker.put(b"", b"")
        self.are_records_incomplete = True

    def may_have_expired(self, envelope: Envelope, queue: str, priority: int) -> bool:
        """Return whether the batch may have entered `queue` before, even if the index has no record of that."""
        if envelope.id <= self._get_bounds(envelope.origin).max_lost_id:
            return True
        horizons = (self._get_horizon(envelope.origin, queue, candidate) for candidate in (priority, _ANY_PRIORITY))
        return any(_is_behind_horizon(horizon, envelope) for horizon in horizons)

    def is_any_sequence_expired(self, envelopes: Sequence[Envelope], queue: str, priority: int) -> bool:
        """Return whether one of these batches, or a later one of its run, has entered `queue` and has expired since.

        `envelopes` must have one origin.
        """
        runs = self._get_cached_horizon(envelopes[0].origin, queue, priority).runs
        for envelope in envelopes:
            stamp = envelope.stamp
            if stamp and stamp.sequence <= runs.get((stamp.store, stamp.run), 0):
                return True
        return False

    def _get_horizon(self, origin: str, queue: str, priority: int) -> Horizon:
        value = self._horizons.get(xxh3_128_digest(encode_record((origin, queue, priority))))
        return msgspec.msgpack.decode(value, type=Horizon) if value else Horizon()

    def _get_bounds(self, origin: str) -> OriginIdBounds:
        value = self._bounds.get(origin.encode())
        return msgspec.msgpack.decode(value, type=OriginIdBounds) if value else OriginIdBounds()


def _advance_horizon(horizon: Horizon, batch_id: bytes, stamp: Stamp | None) -> None:
    horizon.max_id = max(horizon.max_id, batch_id)
    if stamp is None:
        horizon.max_unstamped_id = max(horizon.max_unstamped_id, batch_id)
        return
    run = stamp.store, stamp.run
    # Reinsertion keeps the runs in the order in which they were last advanced.
    horizon.runs[run] = max(horizon.runs.pop(run, 0), stamp.sequence)
    if len(horizon.runs) > MAX_RUNS:
        oldest_run = next(iter(horizon.runs))
        sequence = horizon.runs.pop(oldest_run)
        horizon.stores[oldest_run[0]] = max(horizon.stores.get(oldest_run[0], 0), sequence)


def _is_behind_horizon(horizon: Horizon, envelope: Envelope) -> bool:
    stamp = envelope.stamp
    if stamp is None:
        return envelope.id <= horizon.max_id
    sequence = max(horizon.runs.get((stamp.store, stamp.run), 0), horizon.stores.get(stamp.store, 0))
    return stamp.sequence <= sequence or envelope.id <= horizon.max_unstamped_id
