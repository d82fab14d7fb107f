"""Read-only access to the undelivered messages of a store that no node has open, and that may be damaged."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Final

from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_digest, xxh3_128_hexdigest

from qmgr.api import segment
from qmgr.api.address import Address, is_reserved
from qmgr.broker.objects.records import OBJECTS_NAMESPACE, QueueRecord
from qmgr.errors import BadRequest, Corrupt, InUse, NotFound, StoreFailed
from qmgr.maintenance import archive
from qmgr.maintenance.check_context import try_decode
from qmgr.platform import fsutil
from qmgr.store import recovery
from qmgr.store.checksums import CHUNK_KEY, STATE, append_checksum, get_mirror_key
from qmgr.store.clock import CREDITS_NAME, CREDITS_NAMESPACE, Clock
from qmgr.store.database import UINT64
from qmgr.store.environment import Environment
from qmgr.store.files import DATA_FILE, LOCK_FILE
from qmgr.store.journal import read_journal
from qmgr.store.meta import DowntimeCredit
from qmgr.store.page_reader import PageReader
from qmgr.store.records import Entry, SubqueueKind, SubqueueState
from qmgr.store.snapshot import Snapshot
from qmgr.store.subqueues import ENTRY_KEY
from qmgr_channels.envelope import Envelope
from qmgr_channels.wire import TimeInterval

_SUBQUEUE_PREFIX: Final = b"l"


class _TreesWithoutCheckpointId:
    """Substitutes a placeholder for a lost checkpoint id. No journal matches it, so only the checkpoint is read."""

    def __init__(self, pages: PageReader) -> None:
        self._pages = pages

    def get(self, tree: str, key: bytes) -> bytes | None:
        if (tree, key) == ("state", recovery.CHECKPOINT_ID_KEY):
            return append_checksum(STATE, key, bytes(8))
        return self._pages.get(tree, key)

    def iter_rows(self, tree: str, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._pages.iter_rows(tree, prefix)


class SalvageSource:
    """An open source of a salvage. Create one with `open_source`."""

    def __init__(self, store_file: Path, pages: PageReader, rows: Snapshot) -> None:
        self.store_file = store_file
        self.source_id = get_source_id(store_file)
        self.node = rows.meta.node
        self._pages = pages
        self._rows = rows
        #: Every subqueue whose state is readable, by number.
        self.subqueues: dict[int, SubqueueState] = {}
        keys = {key for key, _ in rows.iter_rows("state", _SUBQUEUE_PREFIX)}
        # A state on a damaged page is read from its mirror.
        mirror_prefix = get_mirror_key(STATE, _SUBQUEUE_PREFIX)
        keys.update(key.removeprefix(mirror_prefix) for key, _ in pages.iter_rows("mirror", mirror_prefix))
        for key in sorted(keys):
            state = try_decode(rows.get("state", _SUBQUEUE_PREFIX + key), SubqueueState)
            if state:
                self.subqueues[int.from_bytes(key)] = state
        object_rows = rows.iter_rows("notes", OBJECTS_NAMESPACE.encode() + b"\0queue ")
        queue_records = filter(None, (try_decode(value, QueueRecord) for _, value in object_rows))
        self._queue_records = {record.name: record for record in queue_records}
        is_contiguous = list(self.subqueues) == list(range(1, len(keys) + 1))
        self._may_lack_subqueues = not is_contiguous or bool(rows.damaged_rows or pages.damaged_pages)

    def get_destination(self, subqueue: SubqueueState) -> Address:
        """Return the queue and node to which the messages of `subqueue` are addressed."""
        return subqueue.get_destination(self.node)

    def find_declaration(self, subqueue: SubqueueState) -> QueueRecord | None:
        """Return the definition of the declared queue to which `subqueue` belongs, or None for any other queue."""
        return None if subqueue.send_state else self._queue_records.get(subqueue.queue)

    def list_undelivered_subqueues(self) -> list[tuple[int, SubqueueState]]:
        """Return the subqueues that hold users' undelivered messages, in the order of delivery.

        Replies that wait for their caller are omitted, because those calls ended when the node stopped. So are the
        messages of declared queues that were deleted or not durable.
        """
        subqueues = [
            (number, subqueue)
            for number, subqueue in self.subqueues.items()
            if subqueue.depth
            and subqueue.kind is not SubqueueKind.REPLY
            and not is_reserved(self.get_destination(subqueue).queue)
            and not self._is_discarded_at_restart(subqueue)
        ]
        return sorted(subqueues, key=lambda item: item[1].kind)

    def _is_discarded_at_restart(self, subqueue: SubqueueState) -> bool:
        record = self.find_declaration(subqueue)
        return record is not None and (record.is_deleted or not record.is_persistent)

    def count_undelivered(self) -> int:
        """Return the number of users' undelivered messages, according to the subqueues' counters."""
        return sum(subqueue.depth for _, subqueue in self.list_undelivered_subqueues())

    def iter_entries(self, subqueue_number: int) -> Iterator[Entry]:
        """Yield the subqueue's readable entries in order."""
        for key, value in self._rows.iter_rows("entries", ENTRY_KEY.pack(subqueue_number, 0)[:4]):
            entry = try_decode(value, Entry)
            if entry and entry.end == int.from_bytes(key):
                yield entry

    def find_subqueues_without_state(self) -> list[int]:
        """Return the numbers of the subqueues that have entries but no readable state, and so no known destination."""
        if not self._may_lack_subqueues:
            return []
        numbers = {int.from_bytes(key[:4]) for key, _ in self._rows.iter_rows("entries")}
        return sorted(numbers - self.subqueues.keys())

    def iter_content(self, entry: Entry) -> Iterator[bytes]:
        """Yield the readable chunks of the entry's content. Call `check_content` first."""
        for _, chunk in self._rows.iter_rows("blobs", UINT64.pack(entry.blob)):
            yield chunk

    def check_content(self, entry: Entry) -> Envelope:
        """Return the envelope under which the entry's content is valid. Raises `Corrupt` if it is damaged."""
        envelope = entry.envelope
        hasher = xxh3_64()
        size = 0
        segment_bytes = b""
        for chunk in self.iter_content(entry):
            hasher.update(chunk)
            size += len(chunk)
            if len(segment_bytes) < envelope.segment_size:
                segment_bytes += chunk
        if size != envelope.size:
            raise Corrupt(f"Their content has {size:,} readable bytes of {envelope.size:,}.")
        bodies = segment.decode(segment_bytes[: envelope.segment_size], envelope.count).bodies
        if hasher.digest() == envelope.content_checksum:
            return envelope
        if self._is_reduced_copy_of_format_1(entry, bodies):
            return replace(envelope, reduced_checksum=hasher.digest())
        raise Corrupt("Their content does not match its checksum.")

    def create_clock(self, confirmed_time: TimeInterval | None) -> Clock:
        """Return the store's clock as it would be now, counting only the time that has certainly passed."""
        stored_credits = self._rows.get("notes", f"{CREDITS_NAMESPACE}\0{CREDITS_NAME}".encode())
        credits = try_decode(stored_credits, list[DowntimeCredit]) or []
        return Clock.from_stopped_store(self._rows.meta, credits, Environment(), confirmed_time)

    def list_file_damage(self) -> list[str]:
        """Describe each kind of damage, detected so far, that may hide messages that no subqueue counts."""
        descriptions = []
        damaged_trees = self._pages.damaged_pages.keys()
        if "" in damaged_trees or ("state" in damaged_trees and (self._rows.format == 1 or "mirror" in damaged_trees)):
            descriptions.append("Pages that list the store's queues are damaged, so it may hold other messages.")
        if _is_checkpoint_id_lost(self._pages, self.store_file):
            descriptions.append("The checkpoint id is damaged, so the commits in the journal cannot be read.")
        lost_count = sum(lost_range.commit_count for lost_range in self._rows.journal.lost_commits)
        if lost_count:
            descriptions.append(f"The journal is damaged. Commits that cannot be read: {lost_count:,}.")
        return descriptions

    def _is_reduced_copy_of_format_1(self, entry: Entry, bodies: list[bytes]) -> bool:
        """Format 1 has no envelope checksum for content that was reduced to some messages, so use the chunks'."""
        if self._rows.format != 1 or entry.envelope.count == 1 or all(bodies):
            return False
        end = 0
        for chunk in self.iter_content(entry):
            end += len(chunk)
            if self._rows.get("blobs", CHUNK_KEY.pack(entry.blob, end, xxh3_64_digest(chunk))) is None:
                return False
        return True


def get_source_id(store_file: Path) -> str:
    """Return an id that changes when the file does, and differs between copies, which may differ in their damage."""
    status = store_file.stat()
    return xxh3_128_hexdigest(f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode())


def find_store_file(path: Path, node: str) -> Path:
    """Return the store that `path` is or holds: a data directory's, the backup of `node`, or the only backup."""
    if path.is_file():
        return path
    for store_file in (path / DATA_FILE, path / f"{node}{archive.SUFFIX}"):
        if store_file.is_file():
            return store_file
    backups = sorted(path.glob(f"*{archive.SUFFIX}"))
    if len(backups) > 1:
        raise BadRequest(f"{path} has the backups of {len(backups)} nodes. Specify one file, such as {backups[0]}.")
    if not backups:
        raise NotFound(f"There is no store in {path}. Specify a data directory, a replaced-TIME directory or a backup.")
    return backups[0]


@contextmanager
def open_source(store_file: Path) -> Iterator[SalvageSource]:
    """Open a store file, with the journal beside it. Raises `Corrupt` if its node name is unreadable."""
    try:
        journal = read_journal(store_file.parent) if store_file.name == DATA_FILE else b""
        pages = PageReader(store_file)
    except OSError as error:
        raise StoreFailed(f"Cannot read {error.filename}: {error.strerror}. Run this as its owner.") from None
    with closing(pages):
        trees = _TreesWithoutCheckpointId(pages) if _is_checkpoint_id_lost(pages, store_file) else pages
        yield SalvageSource(store_file, pages, Snapshot(trees, store_file, journal))


def _is_checkpoint_id_lost(pages: PageReader, store_file: Path) -> bool:
    has_checkpoint_id = recovery.read_format(pages.get, store_file) > 1
    return has_checkpoint_id and recovery.read_mirrored_value(pages.get, recovery.CHECKPOINT_ID_KEY) is None


@contextmanager
def lock_source(store_file: Path) -> Iterator[None]:
    """Prevent a node from starting on `store_file`. Raises `InUse` if one is running on it."""
    lock_file = store_file.with_name(LOCK_FILE)
    with ExitStack() as cleanup:
        if store_file.name == DATA_FILE and os.access(lock_file, os.R_OK):
            file = cleanup.enter_context(lock_file.open("rb"))
            if not fsutil.try_lock_file(file.fileno(), shared=True):
                raise InUse(f"A node is running on {store_file.parent}. Stop it before you salvage its store.")
        yield
