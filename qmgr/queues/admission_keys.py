"""Checks the dedupe keys of a group of arriving entries against the id index, and adds the new keys to it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

import msgspec
from xxhash import xxh3_64_digest

from qmgr.api import segment
from qmgr.api.address import Address
from qmgr.errors import Corrupt
from qmgr.queues.registry import QueueRegistry
from qmgr.store.dedupe_keys import BODY_HASH_SIZE, KeyMatch, get_body_hash, hash_bodies, hash_stored_bodies
from qmgr.store.index_records import SCOPE_SIZE, BatchRecord
from qmgr.store.records import Entry
from qmgr_channels import bitmap


class _BatchKeys(msgspec.Struct, gc=False):
    """The dedupe keys of a batch by message index, the keys' scopes, and the concatenated hashes of its bodies."""

    entry: Entry
    keys: list[str | None]
    scopes: list[bytes]
    body_hashes: bytes


class ArrivingKeys:
    """The dedupe keys of entries that are admitted together. Creating it writes nothing."""

    def __init__(
        self, queues: QueueRegistry, entries: Sequence[Entry], contents: Sequence[memoryview] | None = None
    ) -> None:
        """`contents` has the verified content of each entry, if the caller has it. Otherwise the blobs are read."""
        self._queues = queues
        self._batches: list[_BatchKeys] = []
        #: The columns of all batches, concatenated, and the offset at which each batch starts in them.
        self._keys: list[str | None] = []
        self._scopes: list[bytes] = []
        self._offsets: list[int] = []
        for entry, content in zip_longest(entries, contents or ()):
            envelope = entry.envelope
            if envelope.dedupe_scope or (envelope.parts and any(part.dedupe_scope for part in envelope.parts)):
                self._read_keys(entry, content)

    def has_repeated_key(self) -> bool:
        """Return whether two of the batches may have a key in common, so that one must be admitted before the other."""
        if len(self._batches) < 2 or len(set(self._keys)) == len(self._keys):
            return False
        scoped_keys = [pair for pair in zip(self._keys, self._scopes, strict=True) if pair[0] is not None]
        return len(set(scoped_keys)) < len(scoped_keys)

    def find_duplicates(self, queue_name: str) -> Iterator[tuple[Entry, int, bytes]]:
        """Yield the entry, index and original's id of each message whose dedupe key and body the queue received."""
        if not self._batches:
            return
        for offset, matches in self._queues.store.index.dedupe_keys.find_matches(self._keys, self._scopes):
            batch_index = bisect_right(self._offsets, offset) - 1
            batch, index = self._batches[batch_index], offset - self._offsets[batch_index]
            # A moved or resent copy was explicitly requested, so its dedupe key is not checked.
            if batch.entry.envelope.copy_id or not batch.entry.live_mask >> index & 1:
                continue
            body_hash = get_body_hash(batch.body_hashes, index)
            for match in matches:
                if match.has_body(body_hash) and _was_in_queue(self._queues, match, queue_name):
                    yield batch.entry, index, match.message_id
                    break

    def add_to_index(self, records: dict[bytes, BatchRecord]) -> None:
        """Add the keys of the live messages to the index and to `records`, unless they are there from another queue."""
        new_keys = []
        for batch in self._batches:
            entry = batch.entry
            record = records.get(entry.envelope.id)
            if record is None:
                continue
            keys = bitmap.select_values(batch.keys, entry.live_mask) if entry.removed_mask else batch.keys
            if record.dedupe_keys is None:
                record.dedupe_keys, record.body_hashes = keys, batch.body_hashes
                record.set_dedupe_scopes(batch.scopes)
            else:
                keys = _merge_keys(record, batch, keys)
            new_keys.append((entry.envelope.id, keys, batch.scopes))
        if new_keys:
            store = self._queues.store
            store.index.dedupe_keys.add_keys(new_keys, store.clock.get_running_time())

    def _read_keys(self, entry: Entry, content: memoryview | None) -> None:
        queues, envelope = self._queues, entry.envelope
        try:
            if content is None or envelope.large_size:
                decoded_segment = queues.store.read_segment(entry)
                keys = decoded_segment.dedupe_keys
                body_hashes = hash_stored_bodies(queues.store.blobs, entry.blob, envelope, decoded_segment.bodies)
            else:
                columns = segment.decode_dedupe_columns(content, envelope.count)
                keys, body_hashes = columns.dedupe_keys, hash_bodies(columns.bodies)
        except Corrupt:
            # The first get reports the corruption.
            return
        if keys is None:
            return
        if envelope.dedupe_scope and not envelope.parts:
            scopes = [_get_local_scope(envelope.dedupe_scope, envelope.origin, queues.node)] * envelope.count
        else:
            masked_scopes, keyed_mask = [], 0
            for part in envelope.parts:
                if part.dedupe_scope:
                    masked_scopes.append((part.mask, _get_local_scope(part.dedupe_scope, envelope.origin, queues.node)))
                    keyed_mask |= part.mask
            keys = bitmap.select_values(keys, keyed_mask)
            scopes = bitmap.build_column(envelope.count, masked_scopes, bytes(SCOPE_SIZE))
        self._batches.append(_BatchKeys(entry, keys, scopes, body_hashes))
        self._offsets.append(len(self._keys))
        self._keys += keys
        self._scopes += scopes


@lru_cache(maxsize=1024)
def _get_local_scope(scope: bytes, origin: str, node: str) -> bytes:
    """Return the scope under which `node` indexes a key that has `scope` on `origin`."""
    return scope if origin == node else xxh3_64_digest(scope + origin.encode())


def _merge_keys(record: BatchRecord, batch: _BatchKeys, keys: list[str | None]) -> list[str | None]:
    """Add those of `keys` that `record` lacks to it, and return them."""
    assert record.dedupe_keys is not None
    new_keys = [None if known_key else key for known_key, key in zip(record.dedupe_keys, keys, strict=True)]
    # A reduced copy has empty bodies for the other messages, so each hash is taken from the copy with its body.
    body_hashes = bytearray(record.body_hashes or batch.body_hashes)
    scopes = [record.get_dedupe_scope(index) or scope for index, scope in enumerate(batch.scopes)]
    for index, key in enumerate(new_keys):
        if key is not None:
            record.dedupe_keys[index], scopes[index] = key, batch.scopes[index]
            offset = index * BODY_HASH_SIZE
            body_hashes[offset : offset + BODY_HASH_SIZE] = get_body_hash(batch.body_hashes, index)
    record.body_hashes = bytes(body_hashes)
    record.set_dedupe_scopes(scopes)
    return new_keys


def _was_in_queue(queues: QueueRegistry, match: KeyMatch, queue_name: str) -> bool:
    message_bit = 1 << match.message_index
    for name, _, packed_mask in match.record.received_masks:
        if name == queue_name and bitmap.unpack(packed_mask) & message_bit:
            return True
    address = Address(queue_name, queues.node)
    for location in match.record.locations:
        subqueue = queues.store.subqueues.find_subqueue(location.subqueue_number, location.end)
        if (
            subqueue
            and not bitmap.unpack(location.absent_mask) & message_bit
            and queues.get_destination(subqueue) == address
        ):
            return True
    return False
