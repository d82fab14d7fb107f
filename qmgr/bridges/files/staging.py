"""A destination's staged files: each batch is written to a private subdirectory, and renamed from there.

A batch's manifest is the intent to deliver it: it lists the messages' ids, and is written once all files are durable.
From then on, a missing temporary file proves that its message was delivered, even if the application has since taken
the file. The manifest is removed after the ack.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, NamedTuple

from qmgr.bridges.files.directory import Directory, build_prefix, generate_name
from qmgr.bridges.files.names import iter_alternatives

#: The errors with which a file system refuses a name. CIFS reports some as ENOENT.
_NAME_ERRORS: Final = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOENT)


class StagedBatch:
    """A subdirectory of temporary files."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        #: The id of the message in each file, in order.
        self.message_ids: list[str] = []
        #: Those that have not been acked.
        self.unacked_ids: set[str] = set()

    def create_file(self, mode: int) -> int:
        """Create the next file with the permissions `mode`, in place of an incomplete one. Returns its descriptor."""
        name = _format_temporary_name(len(self.message_ids))
        try:
            descriptor = self.directory.create_file(name, mode)
        except FileExistsError:
            self.directory.remove_file(name)
            descriptor = self.directory.create_file(name, mode)
        # This overrides the umask. Some file systems have no permissions.
        with suppress(OSError):
            os.fchmod(descriptor, mode)
        return descriptor


class _StagedFile(NamedTuple):
    batch: StagedBatch
    name: bytes

    def is_delivered(self) -> bool:
        return self.batch.directory.get_status(self.name) is None


class StagingArea:
    """The batches in `directory` that the destination of `system` has staged. The methods raise `OSError`."""

    def __init__(self, directory: Directory, system: str) -> None:
        self._directory = directory
        self._prefix = build_prefix("staged", system)
        self._discarded_prefix = build_prefix("discarded", system)
        self._batches: list[StagedBatch] = []
        self._files: dict[str, _StagedFile] = {}

    def __contains__(self, message_id: str) -> bool:
        return message_id in self._files

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    def close(self) -> None:
        """Close the batches, and leave them on disk."""
        for batch in self._batches:
            batch.directory.close()

    def recover_batches(self) -> None:
        """Load the batches that an earlier process has committed, and remove its other ones."""
        for name in sorted(self._directory.list_names()):
            if name.startswith(self._discarded_prefix):
                self._remove_files(name)
            elif name.startswith(self._prefix):
                batch = StagedBatch(self._directory.open_subdirectory(name))
                self._batches.append(batch)
                batch.message_ids = batch.directory.read_manifest(list[str]) or []
                if batch.message_ids:
                    # The earlier process may have ended before this sync.
                    batch.directory.sync_entries()
                    self._index_files(batch)
                else:
                    self._discard_batch(batch)

    def create_batch(self) -> StagedBatch:
        """Return a new, empty batch."""
        self._batches.append(StagedBatch(self._directory.create_subdirectory(generate_name(self._prefix))))
        return self._batches[-1]

    def commit_batch(self, batch: StagedBatch) -> None:
        """Durably record the intent to deliver `batch`, whose files have been synced."""
        batch.directory.sync_entries()
        self._directory.sync_entries()
        batch.directory.write_manifest(batch.message_ids)
        self._index_files(batch)

    def deliver_files(self, names: dict[str, bytes]) -> None:
        """Durably rename the file of each message id in `names`, unless that has happened. No file is replaced."""
        for message_id, name in names.items():
            file = self._files[message_id]
            try:
                self._rename_file(file, name, message_id)
            except OSError as error:
                if error.errno not in _NAME_ERRORS:
                    raise
                if not file.is_delivered():
                    self._rename_file(file, message_id.encode(), message_id)
        self._directory.sync_entries()
        for batch in {self._files[message_id].batch for message_id in names}:
            batch.directory.sync_entries()
            if not batch.directory.has_manifest():
                raise OSError(errno.ESTALE, "another program has removed its temporary files")

    def mark_acked(self, message_ids: Iterable[str]) -> None:
        """Forget these delivered messages, and remove each batch that has no other."""
        for message_id in message_ids:
            batch = self._files.pop(message_id).batch
            batch.unacked_ids.remove(message_id)
            if not batch.unacked_ids:
                self.remove_batch(batch)

    def remove_batch(self, batch: StagedBatch) -> None:
        """Remove a batch that this process has failed to commit, or whose messages are all acked."""
        self._remove_files(batch.directory.name)
        batch.directory.close()
        self._batches.remove(batch)

    def discard_all(self) -> None:
        """Remove every batch. Call it only if none of their messages can be delivered again."""
        self._files.clear()
        for batch in list(self._batches):
            self._discard_batch(batch)

    def _discard_batch(self, batch: StagedBatch) -> None:
        """Remove a batch that has a manifest, or to which another process may yet add one."""
        # Under another name, its missing files cannot pass for delivered ones after a crash.
        discarded_name = generate_name(self._discarded_prefix)
        with suppress(FileNotFoundError):
            self._directory.move_entry(batch.directory.name, self._directory, discarded_name)
            self._directory.sync_entries()
            self._remove_files(discarded_name)
        batch.directory.close()
        self._batches.remove(batch)

    def _index_files(self, batch: StagedBatch) -> None:
        batch.unacked_ids = set(batch.message_ids)
        for index, message_id in enumerate(batch.message_ids):
            # A process that had lost its leases may have staged the message too. The delivered file counts.
            if message_id not in self._files or not self._files[message_id].is_delivered():
                self._files[message_id] = _StagedFile(batch, _format_temporary_name(index))

    def _rename_file(self, file: _StagedFile, name: bytes, message_id: str) -> None:
        for target_name in iter_alternatives(name, message_id):
            with suppress(FileExistsError):
                file.batch.directory.move_entry(file.name, self._directory, target_name)
                return

    def _remove_files(self, name: bytes) -> None:
        with suppress(FileNotFoundError), self._directory.open_subdirectory(name) as subdirectory:
            for file_name in subdirectory.list_input_names():
                subdirectory.remove_file(file_name)
            self._directory.remove_subdirectory(subdirectory)


def _format_temporary_name(index: int) -> bytes:
    return b".%d.tmp" % index
