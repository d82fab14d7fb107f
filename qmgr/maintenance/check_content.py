"""Verifies blobs: each chunk against its checksum, and each refcount against the actual references."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from xxhash import xxh3_64, xxh3_64_digest

from qmgr.api import segment
from qmgr.errors import Corrupt
from qmgr.maintenance.check_context import CheckContext
from qmgr.maintenance.findings import FindingKind
from qmgr.store.checksums import CHUNK_KEY
from qmgr.store.database import UINT64
from qmgr.store.index_records import ReceiveState
from qmgr.store.records import Entry, SubqueueState


class ContentCheck:
    """Call `add_entry` for every entry, and then `check_blobs`."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        #: By blob number, the subqueue number and end of each entry that refers to the blob.
        self._references: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def add_entry(self, subqueue_number: int, subqueue: SubqueueState, entry: Entry) -> None:
        """Record the blob reference of `entry`, which is in the subqueue `subqueue_number`."""
        if entry.blob:
            self._references[entry.blob].append((subqueue_number, entry.end))
        elif entry.live_mask:
            self._context.add_finding("content", "Their content is missing.", subqueue, entry)

    def check_blobs(self) -> None:
        """Add a finding for each blob that is damaged, missing or miscounted."""
        context = self._context
        # A partial upload or transfer holds a reference. Its client or peer resends the content if it is lost.
        partial_blobs = {int.from_bytes(key) for key, _ in context.iter_rows("state", b"u")}
        partial_blobs |= {
            subqueue.partial_transfer.blob
            for _, subqueue in context.iter_records("state", b"a", ReceiveState)
            if subqueue.partial_transfer
        }
        refcount_rows = (
            context.iter_rows("notes", b"\0shares\0")
            if context.snapshot.format == 1
            else context.iter_rows("refcounts")
        )
        extra_refcounts = {int.from_bytes(key): int.from_bytes(value) for key, value in refcount_rows if any(value)}
        rows = context.iter_rows("blobs", key_size=CHUNK_KEY.size)
        for prefix, chunks in groupby(rows, lambda row: row[0][: UINT64.size]):
            blob = int.from_bytes(prefix)
            references = self._references.pop(blob, [])
            actual_count = len(references) + (blob in partial_blobs)
            stored_count = 1 + extra_refcounts.pop(blob, 0)
            partial_blobs.discard(blob)
            error_text = self._find_content_error(chunks, context.read_entry(*references[0]) if references else None)
            if error_text:
                self._report_blob("content", error_text, blob, references)
            if actual_count != stored_count:
                self._report_blob(
                    "references", f"has {actual_count} references, but its refcount is {stored_count}", blob, references
                )
            if blob > context.snapshot.meta.last_number:
                self._report_blob("references", "has a number that will be allocated again", blob, references)
        for blob in sorted({*self._references, *partial_blobs, *extra_refcounts}):
            self._report_blob("content", "is missing", blob, self._references[blob])

    def _find_content_error(self, chunks: Iterable[tuple[bytes, bytes]], entry: Entry | None) -> str | None:
        size, segment_bytes, hasher = 0, b"", xxh3_64()
        for key, chunk in chunks:
            _, end, checksum = CHUNK_KEY.unpack(key)
            size += len(chunk)
            self._context.result.bytes += len(chunk)
            if end != size:
                return "lacks a chunk"
            if xxh3_64_digest(chunk) != checksum:
                return "does not match its checksum"
            hasher.update(chunk)
            if entry and len(segment_bytes) < entry.envelope.segment_size:
                segment_bytes += chunk
        if entry is None:
            return None
        if size != entry.envelope.size:
            return f"has {size:,} bytes of {entry.envelope.size:,}"
        try:
            bodies = segment.decode(segment_bytes[: entry.envelope.segment_size], entry.envelope.count).bodies
        except Corrupt:
            return "cannot be decoded"
        # Format 1 has no checksum for content that was reduced to a subset of its batch.
        is_reduced = self._context.snapshot.format == 1 and len(bodies) > 1 and not all(bodies)
        if hasher.digest() != entry.envelope.content_checksum and not is_reduced:
            return "does not match its envelope"
        return None

    def _report_blob(self, kind: FindingKind, error_text: str, blob: int, references: list[tuple[int, int]]) -> None:
        context = self._context
        if not references:
            context.add_finding(kind, f"Blob {blob}, which is in no queue, {error_text}.")
        for subqueue_number, end in references:
            subqueue, entry = context.subqueues[subqueue_number], context.read_entry(subqueue_number, end)
            is_pending = entry and subqueue.get_waiting_mask(entry)
            history_suffix = "" if is_pending else " They were sent, and this copy is history."
            context.add_finding(kind, f"Their content {error_text}.{history_suffix}", subqueue, entry)
