"""Hashes large blobs in steps, so that checking one does not block the node, and caches the results."""

from collections.abc import Callable
from typing import Final, NamedTuple

from xxhash import xxh3_64, xxh3_128

#: One step hashes about this many bytes. A blob of at most this size is not hashed in steps.
STEP_BYTES: Final = 8 << 20
_MAX_CACHED_DIGESTS: Final = 256

#: Takes a blob and an offset. Returns the end offset and the content of the first chunk that ends after it.
ChunkReader = Callable[[int, int], tuple[int, memoryview]]


class BlobDigest(NamedTuple):
    """The XXH3-64 digest of a whole blob, and the XXH3-128 digest of its large body if that was requested."""

    checksum: bytes
    body_hash: bytes | None


class _Progress:
    def __init__(self, body_offset: int | None) -> None:
        self.offset = 0
        self.body_offset = body_offset
        self.hasher = xxh3_64()
        self.body_hasher = xxh3_128()


class BlobDigests:
    """The digests of recently hashed blobs, and the progress of those that are being hashed."""

    def __init__(self, read_chunk: ChunkReader) -> None:
        self._read_chunk = read_chunk
        self._progress_by_blob: dict[int, _Progress] = {}
        self._digests: dict[int, BlobDigest] = {}

    def find_digest(self, blob: int) -> BlobDigest | None:
        """Return the digest of `blob`, or None unless `hash_step` has completed it recently."""
        return self._digests.get(blob)

    def hash_step(self, blob: int, size: int, stored_size: int, body_offset: int | None = None) -> bool:
        """Hash the next part of `blob`, and return whether its digest is complete.

        The blob will have `size` bytes, of which `stored_size` are stored so far. If `body_offset` is given at the
        first step, the content from there on is also hashed as the body.
        """
        if blob in self._digests:
            return True
        progress = self._progress_by_blob.get(blob)
        if progress is None:
            progress = self._progress_by_blob[blob] = _Progress(body_offset)
        end_offset = min(progress.offset + STEP_BYTES, stored_size)
        while progress.offset < end_offset:
            start_offset = progress.offset
            progress.offset, data = self._read_chunk(blob, start_offset)
            progress.hasher.update(data)
            if progress.body_offset is not None:
                progress.body_hasher.update(data[max(progress.body_offset - start_offset, 0) :])
        if progress.offset < size:
            return False
        del self._progress_by_blob[blob]
        body_hash = None if progress.body_offset is None else progress.body_hasher.digest()
        self._digests[blob] = BlobDigest(progress.hasher.digest(), body_hash)
        if len(self._digests) > _MAX_CACHED_DIGESTS:
            del self._digests[next(iter(self._digests))]
        return True

    def discard_blob(self, blob: int) -> None:
        """Discard the digest and progress of `blob`, which has been deleted."""
        self._progress_by_blob.pop(blob, None)
        self._digests.pop(blob, None)
