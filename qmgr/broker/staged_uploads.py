"""Stores the content that one session uploads before the put that uses it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from xxhash import xxh3_64, xxh3_128

from qmgr.api.messaging import Put
from qmgr.broker.upload_tracker import PendingUpload
from qmgr.errors import BadRequest, QmgrError
from qmgr.store.store import Store

#: The maximum number of errors that one session keeps for puts that have not yet arrived.
MAX_UPLOAD_ERRORS: Final = 10_000


@dataclass(eq=False)
class StagedUpload:
    """The uploaded content of one batch."""

    blob: int
    size: int = 0
    #: `size`, plus the overhead of storing each chunk.
    charged_bytes: int = 0
    hasher: xxh3_64 = field(default_factory=xxh3_64)
    #: The size of the first chunk, which is normally the segment, and the hash of the content after it.
    body_offset: int = 0
    body_hasher: xxh3_128 = field(default_factory=xxh3_128)


class StagedUploads:
    """The uploads of one session, and the errors of those that failed, by batch id."""

    def __init__(self) -> None:
        self._uploads: dict[bytes, StagedUpload] = {}
        self._errors: dict[bytes, QmgrError] = {}
        #: The quota and timeout of all of `_uploads`. None while there are no uploads.
        self._accounting: PendingUpload | None = None

    def get(self, batch_id: bytes) -> StagedUpload | None:
        """Return the batch's upload, or None if it has none."""
        return self._uploads.get(batch_id)

    def require_upload(self, batch_id: bytes) -> StagedUpload:
        """Return the batch's upload. Raises the error that it failed with, or `BadRequest` if there was none."""
        self.raise_recorded_error(batch_id)
        upload = self._uploads.get(batch_id)
        if upload is None:
            raise BadRequest(f"Invalid batch {batch_id.hex()}: content is empty, and no upload has that id.")
        return upload

    def raise_recorded_error(self, batch_id: bytes) -> None:
        """Raise the error that the batch's upload failed with, if it has failed."""
        error = self._errors.get(batch_id)
        if error:
            raise error

    def append_chunk(
        self,
        store: Store,
        batch_id: bytes,
        chunk: bytes | memoryview,
        *,
        charged_bytes: int,
        create_accounting: Callable[[], PendingUpload],
    ) -> None:
        """Append `chunk` to the batch's upload. `create_accounting` is called if the session has no upload yet."""
        if self._accounting is None:
            self._accounting = create_accounting()
        upload = self._uploads.get(batch_id)
        if upload is None:
            upload = self._uploads[batch_id] = StagedUpload(store.allocate_number())
            store.blobs.begin_upload(upload.blob)
        store.blobs.write(upload.blob, upload.size, chunk)
        upload.hasher.update(chunk)
        if upload.size:
            upload.body_hasher.update(chunk)
        else:
            upload.body_offset = len(chunk)
        upload.size += len(chunk)
        upload.charged_bytes += charged_bytes
        self._accounting.adjust_size(charged_bytes)
        self._accounting.record_progress(len(chunk))

    def record_progress(self, received_bytes: int) -> None:
        """Extend the uploads' timeout for `received_bytes` of a chunk that has not arrived completely."""
        if self._accounting:
            self._accounting.record_progress(received_bytes)

    def take_blob(self, store: Store, batch_id: bytes) -> int:
        """End the batch's upload and return its blob, with one reference that the caller owns."""
        blob = self._uploads[batch_id].blob
        self._end_upload(store, batch_id, keep_blob=True)
        return blob

    def discard_upload(self, store: Store, batch_id: bytes) -> None:
        """Delete the batch's uploaded content or recorded error, if it has either."""
        self._end_upload(store, batch_id, keep_blob=False)

    def discard_for_put(self, store: Store, put: Put) -> None:
        """Delete the uploaded content and recorded errors that remain for the batches of `put`."""
        if self._uploads or self._errors:
            for batch in put.batches:
                self.discard_upload(store, batch.id)

    def discard_all(self, store: Store) -> None:
        """Delete all uploaded content."""
        for batch_id in list(self._uploads):
            self.discard_upload(store, batch_id)

    def fail_upload(self, store: Store, batch_id: bytes, error: QmgrError) -> None:
        """Delete the batch's uploaded content, and record `error` for its put to raise."""
        self.discard_upload(store, batch_id)
        self._errors[batch_id] = error
        if len(self._errors) > MAX_UPLOAD_ERRORS:
            del self._errors[next(iter(self._errors))]

    def fail_all(self, store: Store, error: QmgrError) -> None:
        """Apply `fail_upload` to every upload."""
        for batch_id in list(self._uploads):
            self.fail_upload(store, batch_id, error)

    def _end_upload(self, store: Store, batch_id: bytes, *, keep_blob: bool) -> None:
        self._errors.pop(batch_id, None)
        upload = self._uploads.pop(batch_id, None)
        if upload is None:
            return
        store.blobs.end_upload(upload.blob, keep=keep_blob)
        assert self._accounting
        self._accounting.adjust_size(-upload.charged_bytes)
        if not self._uploads:
            self._accounting.close()
            self._accounting = None
