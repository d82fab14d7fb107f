"""Finds messages by dedupe key. The keys are stored in the batch records, and the index holds only their hashes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, repeat
from typing import Final, NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128, xxh3_128_digest

from qmgr.store.blobs import BlobStore
from qmgr.store.database import Database
from qmgr.store.hash_index import HASH_SIZE, HashIndex
from qmgr.store.index_records import BatchRecord
from qmgr_channels.envelope import MAX_BATCH_COUNT, Envelope

BODY_HASH_SIZE: Final = 16
MESSAGE_ID_SIZE: Final = 16
#: A hash has 48 bits of the key and then 16 of the scope, so that `trace` can search by the key alone.
_KEY_BITS: Final = 0xFFFF_FFFF_FFFF_0000
_KEY_PREFIX_SIZE: Final = 6
_READ_SIZE: Final = 4 << 20
_INDEX_SUFFIXES: Final = [index.to_bytes(2) for index in range(MAX_BATCH_COUNT)]

#: Columns with the dedupe key of each message, and the scope in which that key is unique.
Keys = Sequence[str | None]
Scopes = Sequence[bytes]


class KeyMatch(NamedTuple):
    """A stored message that has a given dedupe key."""

    #: The 16 bytes of its id.
    message_id: bytes
    record: BatchRecord
    message_index: int

    def has_body(self, body_hash: bytes) -> bool:
        """Return whether its body has this hash. A key from format 1 has no hash, and matches every body."""
        hashes = self.record.body_hashes
        return not hashes or get_body_hash(hashes, self.message_index) == body_hash


def hash_bodies(bodies: Sequence[bytes | memoryview]) -> bytes:
    """Return the concatenated hashes of `bodies`."""
    return b"".join(map(xxh3_128_digest, bodies))


def hash_large_body(chunks: Iterable[memoryview]) -> bytes:
    """Return the hash that `hash_bodies` gives for the concatenation of `chunks`."""
    hasher = xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()


def hash_stored_bodies(blobs: BlobStore, blob: int, envelope: Envelope, bodies: Sequence[bytes]) -> bytes:
    """Return the body hashes of a batch whose content is `blob`, and whose segment has `bodies`. Raises `Corrupt`."""
    if not envelope.large_size:
        return hash_bodies(bodies)
    digest = blobs.digests.find_digest(blob)
    if digest and digest.body_hash and digest.checksum == envelope.content_checksum:
        return digest.body_hash
    offsets = range(envelope.segment_size, envelope.size, _READ_SIZE)
    reads = (blobs.read_chunks(blob, offset, min(_READ_SIZE, envelope.size - offset)) for offset in offsets)
    return hash_large_body(chain.from_iterable(reads))


def get_body_hash(body_hashes: bytes, index: int) -> bytes:
    """Return the hash at `index` in `body_hashes`, a result of `hash_bodies`."""
    return body_hashes[index * BODY_HASH_SIZE : (index + 1) * BODY_HASH_SIZE]


def _hash_keys(keys: Keys, scopes: Scopes) -> list[int]:
    """Return a hash for each key that is not None."""
    scope_bits = {scope: xxh3_64_intdigest(scope) & 0xFFFF for scope in set(scopes)}
    return [
        xxh3_64_intdigest(key.encode()) & _KEY_BITS | scope_bits[scope]
        for key, scope in zip(keys, scopes, strict=True)
        if key is not None
    ]


class DedupeKeys:
    """The index from dedupe keys to message ids. `get_record` returns the record of a batch id, or None."""

    def __init__(self, db: Database, get_record: Callable[[bytes], BatchRecord | None]) -> None:
        self._hashes = HashIndex(db, "key_hashes", MESSAGE_ID_SIZE)
        self._get_record = get_record
        #: The columns that `find_matches` received last, and their hashes. `add_keys` usually receives the same.
        self._last_checked: tuple[list[str | None], list[bytes], list[int]] = [], [], []

    @property
    def needs_maintenance(self) -> bool:
        """Whether `run_maintenance_step` should be called before the next periodic sweep."""
        return self._hashes.needs_maintenance

    def add_keys(self, batches: Iterable[tuple[bytes, Keys, Scopes]], now: int) -> None:
        """Index the keys of `batches`, each a batch id and its two columns. `now` is the running time."""
        all_keys: list[str | None] = []
        all_scopes: list[bytes] = []
        message_ids: list[bytes] = []
        for batch_id, keys, scopes in batches:
            all_keys += keys
            all_scopes += scopes
            message_ids += map(operator.add, repeat(batch_id[:14], len(keys)), _INDEX_SUFFIXES)
        if not all(all_keys):
            message_ids = [message_id for message_id, key in zip(message_ids, all_keys, strict=True) if key is not None]
        if message_ids:
            checked_keys, checked_scopes, hashes = self._last_checked
            if all_keys != checked_keys or all_scopes != checked_scopes:
                hashes = _hash_keys(all_keys, all_scopes)
            self._hashes.add(hashes, message_ids, now)

    def find_matches(self, keys: Keys, scopes: Scopes) -> Iterator[tuple[int, Iterator[KeyMatch]]]:
        """Yield the index of each of `keys` that may be known in its scope, with the messages that have that key.

        A key that is not yielded is unknown, and has cost no read.
        """
        hashes = _hash_keys(keys, scopes)
        self._last_checked = list(keys), list(scopes), hashes
        possible_hashes = self._hashes.select_possible(hashes)
        if not possible_hashes:
            return
        get_record = cache(self._get_record)
        indexes: Sequence[int] = range(len(keys))
        if len(hashes) < len(keys):
            indexes = [index for index, key in enumerate(keys) if key is not None]
        for offset in compress(range(len(hashes)), map(possible_hashes.__contains__, hashes)):
            index = indexes[offset]
            matches = _verify_candidates(self._hashes.iter_values(hashes[offset]), keys[index] or "", get_record)
            yield index, _select_scope(matches, scopes[index])

    def find_in_any_scope(self, key: str) -> Iterator[KeyMatch]:
        """Yield the messages that have the dedupe key `key`."""
        prefix = xxh3_64_digest(key.encode())[:_KEY_PREFIX_SIZE]
        return _verify_candidates(self._hashes.iter_values_by_prefix(prefix), key, self._get_record)

    def run_maintenance_step(self, now: int, expired_before: int, is_unarchived: Callable[[bytes], bool]) -> bool:
        """See `HashIndex.run_maintenance_step`. The keys of a batch that is not yet archived do not expire."""
        is_retained = cache(is_unarchived)

        def select_retained_entries(entries: list[bytes]) -> list[bytes]:
            return [entry for entry in entries if is_retained(entry[HASH_SIZE:-2] + b"\0\0")]

        return self._hashes.run_maintenance_step(now, expired_before, select_retained_entries)

    def clear(self) -> None:
        """Delete the hash of every key."""
        self._hashes.clear()


def _select_scope(matches: Iterator[KeyMatch], scope: bytes) -> Iterator[KeyMatch]:
    return (match for match in matches if match.record.get_dedupe_scope(match.message_index) == scope)


def _verify_candidates(
    message_ids: Iterator[bytes], key: str, get_record: Callable[[bytes], BatchRecord | None]
) -> Iterator[KeyMatch]:
    """Yield those of `message_ids` whose record has exactly `key`, which excludes hash collisions."""
    for message_id in message_ids:
        record, index = get_record(message_id[:14] + b"\0\0"), int.from_bytes(message_id[14:])
        if record and record.dedupe_keys and index < record.count and record.dedupe_keys[index] == key:
            yield KeyMatch(message_id, record, index)
