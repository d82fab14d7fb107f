"""Stores the content of batches as blobs: immutable, reference-counted sequences of checksummed chunks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_digest

from qmgr.api import segment
from qmgr.errors import Corrupt
from qmgr.store import blob_digests
from qmgr.store.checksums import BLOBS, CHUNK_KEY, get_chunk_checksum, iter_bit_flips, toggle_chunk_seed
from qmgr.store.database import UINT64, Database
from qmgr_channels.envelope import MAX_SEGMENT, Envelope

#: LMDB needs contiguous pages for a value. With its page header, a chunk fills whole pages that another can reuse.
CHUNK_SIZE: Final = (256 << 10) - 16
CHECKSUM_MISMATCH: Final = "Its stored content does not match its checksum."
#: A row of "refcounts" with the value 0. LMDB allocates a new page each time an emptied tree is refilled within a
#: transaction, so without it a reference that is taken and released would cost a page until the next checkpoint.
_PLACEHOLDER_KEY: Final = b"\xff" * UINT64.size


class BlobStore:
    """The blobs of a store, by number.

    A read raises `Corrupt` if content is damaged. It raises `DamagedRecord` if a key is damaged, since that can hide
    other chunks.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._tree = db.trees["blobs"]
        #: By blob: the reference count minus one. A blob with a single reference has no row.
        self._refcounts = db.open_table("refcounts")
        self._uploads = db.open_table("state", b"u")
        self.digests = blob_digests.BlobDigests(lambda blob, offset: self._find_chunk(blob, offset)[1:])

    def write(self, blob: int, offset: int, data: bytes | memoryview, checksum: bytes | None = None) -> None:
        """Store `data` at `offset` of `blob`. A new blob has one reference.

        `checksum` is the XXH3-64 digest of `data`, if the caller has already computed it.
        """
        if len(data) <= MAX_SEGMENT:
            end = offset + len(data)
            seeded_checksum = toggle_chunk_seed(blob, end, checksum or xxh3_64_digest(data))
            self._db.write(BLOBS, CHUNK_KEY.pack(blob, end, seeded_checksum), data)
            return
        view = memoryview(data)
        for chunk_offset in range(0, len(view), CHUNK_SIZE):
            self.write(blob, offset + chunk_offset, view[chunk_offset : chunk_offset + CHUNK_SIZE])

    def write_many(self, first_blob: int, contents: Sequence[memoryview], checksums: Sequence[bytes]) -> None:
        """Store each of `contents` as a new blob, numbered from `first_blob` on. None may exceed `MAX_SEGMENT` bytes.

        `checksums` has the XXH3-64 digest of each.
        """
        blobs, sizes = range(first_blob, first_blob + len(contents)), list(map(len, contents))
        keys = list(map(CHUNK_KEY.pack, blobs, sizes, map(toggle_chunk_seed, blobs, sizes, checksums)))
        self._db.write_rows(BLOBS, keys, contents, append=True)

    def read_single_chunk(self, blob: int, size: int, checksum: bytes) -> memoryview | None:
        """Return the content of `blob` if it is one intact chunk with this `size` and `checksum`, and else None."""
        data = self._db.txn.get(CHUNK_KEY.pack(blob, size, toggle_chunk_seed(blob, size, checksum)), None, self._tree)
        return memoryview(data) if data is not None and xxh3_64_digest(data) == checksum else None

    def read_chunk(self, blob: int, offset: int, size: int) -> tuple[memoryview, bytes]:
        """Return content of `blob` from `offset` on, and its checksum.

        The result ends with the stored chunk at the latest. It may exceed `size` by a quarter, if that lets it be a
        whole chunk, whose checksum is already known.
        """
        key, end, data = self._find_chunk(blob, offset)
        checksum, skipped_bytes = xxh3_64_digest(data), offset - (end - len(data))
        if checksum != get_chunk_checksum(key):
            if checksum in map(get_chunk_checksum, iter_bit_flips(key)):
                self._db.report_damage("blobs")
            raise Corrupt(CHECKSUM_MISMATCH)
        if skipped_bytes < 0:
            raise Corrupt("Its stored content is incomplete.")
        if skipped_bytes == 0 and len(data) <= size + size // 4:
            return data, checksum
        data = data[skipped_bytes : skipped_bytes + size]
        return data, xxh3_64_digest(data)

    def read_chunks(self, blob: int, offset: int, size: int) -> list[memoryview]:
        """Return exactly `size` bytes of `blob` from `offset` on, as one view for each stored chunk."""
        chunks = []
        while size > 0:
            chunk = self.read_chunk(blob, offset, size)[0][:size]
            chunks.append(chunk)
            offset += len(chunk)
            size -= len(chunk)
        return chunks

    def read(self, blob: int, offset: int, size: int) -> memoryview:
        """Return exactly `size` bytes of `blob` from `offset` on."""
        chunks = self.read_chunks(blob, offset, size)
        return chunks[0] if len(chunks) == 1 else memoryview(b"".join(chunks))

    def read_checked_chunk(self, blob: int, envelope: Envelope, offset: int, size: int) -> tuple[memoryview, bytes]:
        """Like `read_chunk`, but at `offset=0` also raise `Corrupt` unless the whole blob matches `envelope`."""
        data, checksum = self.read_chunk(blob, offset, size)
        known_checksum = checksum if len(data) == envelope.size else None
        if offset == 0 and not self.is_content_intact(blob, envelope, known_checksum):
            raise Corrupt(CHECKSUM_MISMATCH)
        return data, checksum

    def prepare_content_check(self, blob: int, envelope: Envelope) -> bool:
        """Hash one step of a large blob. Returns whether `is_content_intact` can now return without a long read."""
        size = envelope.size
        return size <= blob_digests.STEP_BYTES or not blob or self.digests.hash_step(blob, size, size)

    def is_content_intact(self, blob: int, envelope: Envelope, checksum: bytes | None = None) -> bool:
        """Return whether `blob` holds the content of `envelope`. `checksum` is the blob's, if the caller has it."""
        if checksum is not None:
            return checksum == envelope.content_checksum
        digest = self.digests.find_digest(blob)
        if digest and digest.checksum == envelope.content_checksum:
            return True
        hasher, offset, last_offset = xxh3_64(), 0, 0
        while blob and offset < envelope.size:
            last_offset = offset
            _, offset, data = self._find_chunk(blob, offset)
            hasher.update(data)
        if hasher.digest() == envelope.content_checksum:
            return True
        # Reading each chunk raises `DamagedRecord` if the cause of the mismatch is a damaged key.
        with suppress(Corrupt):
            for offset in self._iter_chunk_offsets(blob, last_offset):
                self.read_chunk(blob, offset, 1)
        return False

    def has_damaged_chunk(self, blob: int, size: int) -> bool:
        """Return whether a chunk of `blob`, which has `size` bytes, has changed since it was written."""
        offset = 0
        try:
            while offset < size:
                offset += len(self.read_chunk(blob, offset, size)[0])
        except Corrupt:
            return True
        return False

    def identify_reduced_copy(self, blob: int, envelope: Envelope) -> Envelope:
        """Return `envelope` with its `reduced_checksum`, which release 0.1.0 neither sets nor forwards."""
        if envelope.reduced_checksum is None and envelope.count > 1:
            with suppress(Corrupt):
                content = self.read(blob, 0, envelope.size)
                checksum = xxh3_64_digest(content)
                if checksum != envelope.checksum and not all(segment.decode(content, envelope.count).bodies):
                    return replace(envelope, reduced_checksum=checksum)
        return envelope

    def has_last_chunk(self, blob: int, size: int) -> bool:
        """Return whether the blob has a chunk that ends at offset `size`."""
        return next(self._iter_keys(CHUNK_KEY.pack(blob, size, b"")[:12]), None) is not None

    def has_chunk_after(self, blob: int, offset: int) -> bool:
        """Return whether the blob has a chunk that ends after `offset`."""
        cursor = self._db.txn.cursor(self._tree)
        has_key = cursor.set_range(CHUNK_KEY.pack(blob, offset + 1, b""))
        return has_key and cursor.key().startswith(UINT64.pack(blob))

    def find_blob_from(self, blob: int) -> int | None:
        """Return the lowest number of a stored blob that is at least `blob`, or None."""
        cursor = self._db.txn.cursor(self._tree)
        return int.from_bytes(cursor.key()[: UINT64.size]) if cursor.set_range(UINT64.pack(blob)) else None

    def adjust_refcount(self, blob: int, delta: int) -> None:
        """Add `delta` to the reference count of `blob`, and delete the blob if no reference remains."""
        if not delta:
            return
        key = UINT64.pack(blob)
        extra_references = int.from_bytes(self._refcounts.get(key) or b"") + delta
        if extra_references > 0:
            if self._refcounts.get(_PLACEHOLDER_KEY) is None:
                self._refcounts.put(_PLACEHOLDER_KEY, bytes(4))
            self._refcounts.put(key, extra_references.to_bytes(4))
        elif extra_references == 0:
            self._refcounts.delete(key)
        else:
            self.digests.discard_blob(blob)
            for chunk_key in list(self._iter_keys(key)):
                self._db.write(BLOBS, chunk_key, None)

    def release_reference(self, blob: int) -> None:
        """Release one reference to `blob`."""
        self.adjust_refcount(blob, -1)

    def begin_upload(self, blob: int) -> None:
        """Mark `blob` as incomplete, so that it is deleted if the node restarts before `end_upload`."""
        self._uploads.put(UINT64.pack(blob), b"")

    def end_upload(self, blob: int, *, keep: bool) -> None:
        """Clear the mark of `begin_upload`. The caller takes over the reference if `keep` is set."""
        self._uploads.delete(UINT64.pack(blob))
        if not keep:
            self.release_reference(blob)

    def drop_incomplete_uploads(self) -> None:
        """Delete the blobs of uploads that the previous run did not finish."""
        for key in self._uploads.keys():  # noqa: SIM118
            self.end_upload(int.from_bytes(key), keep=False)

    def _find_chunk(self, blob: int, offset: int) -> tuple[bytes, int, memoryview]:
        """Return the key, end offset and unchecked content of the blob's first chunk that ends after `offset`."""
        if not blob:
            raise Corrupt("Its stored content is missing.")
        cursor = self._db.txn.cursor(self._tree)
        cursor.set_range(CHUNK_KEY.pack(blob, offset + 1, b""))
        key, data = cursor.item()
        found_blob, end, _ = CHUNK_KEY.unpack(key) if len(key) == CHUNK_KEY.size else (0, 0, b"")
        if found_blob != blob or end <= offset:
            self._db.report_damage("blobs")
        return key, end, memoryview(data)

    def _iter_chunk_offsets(self, blob: int, last_offset: int) -> Iterator[int]:
        offset = 0
        while offset <= last_offset:
            yield offset
            offset = self._find_chunk(blob, offset)[1]

    def _iter_keys(self, prefix: bytes) -> Iterator[bytes]:
        cursor = self._db.txn.cursor(self._tree)
        has_row = cursor.set_range(prefix)
        while has_row and cursor.key().startswith(prefix):
            yield cursor.key()
            has_row = cursor.next()
