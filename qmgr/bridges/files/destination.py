"""Drains a system's inbox into a directory, one file for each message.

1. Write a batch of messages under temporary names, and sync the files.
2. Commit the intent to deliver them.
3. Confirm that the leases still hold. A process that gets the messages later then finds the intent.
4. Rename each file into place, and sync the directory.
5. Ack the messages, and remove the intent.
"""

import errno
import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Final

from qmgr.api.messaging import Verdict
from qmgr.api.operating import ListQueues
from qmgr.bridges.context import BridgeContext
from qmgr.bridges.files import names
from qmgr.bridges.files.bridge import MAX_BATCH_COUNT, DirectoryBridge
from qmgr.bridges.files.directory import Directory
from qmgr.bridges.files.staging import StagingArea
from qmgr.bridges.inbox import Inbox
from qmgr.bridges.report import BridgeReport
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.config.files import FileDestination
from qmgr.errors import Corrupt, LeaseLost
from qmgr.platform.shared_files import sync_files

#: Seconds between the checks for batches whose messages have left the inbox.
CLEANUP_INTERVAL: Final = 1.0


class Destination(DirectoryBridge[FileDestination]):
    """Writes the messages of one inbox to a directory."""

    def __init__(self, context: BridgeContext[FileDestination], client: Client) -> None:
        super().__init__(context, client)
        self._inbox = Inbox(client, context.assignment.system)
        self._staging: StagingArea | None = None
        self._cleanup_at = 0.0
        #: It starts again from 1 after an error, since a nearly full disk may still have space for a smaller batch.
        self._batch_limit = MAX_BATCH_COUNT

    def _load_state(self, directory: Directory) -> None:
        self._staging = StagingArea(directory, self._context.assignment.system)
        self._staging.recover_batches()

    def _discard_state(self) -> None:
        if self._staging is not None:
            self._staging.close()
            self._staging = None
        self._inbox.release_messages()

    def _transfer_batch(self, directory: Directory) -> BridgeReport:
        assert self._staging is not None
        messages = self._inbox.fetch_messages(self._batch_limit, stream=True, with_successors=True)
        if not messages:
            self._discard_stale_batches(self._staging)
        # The directory may have been replaced during the wait.
        elif not directory.is_replaced():
            batch_limit, self._batch_limit = self._batch_limit, 1
            self._deliver_messages(self._staging, messages)
            self._batch_limit = min(2 * batch_limit, MAX_BATCH_COUNT)
        return BridgeReport("running", f"writing to {self._path}")

    def _deliver_messages(self, staging: StagingArea, messages: list[Message]) -> None:
        file_names = {message: self._choose_name(message) for message in messages}
        new_messages = {message.id: message for message in messages if message.id not in staging}
        if new_messages:
            self._stage_messages(staging, list(new_messages.values()))
        staged_messages = [message for message in messages if message.id in staging]
        if staged_messages and self._inbox.confirm_leases():
            names_by_id = {message.id: file_names[message] for message in staged_messages}
            staging.deliver_files(names_by_id)
            if self._inbox.settle_messages(staged_messages, Verdict.ACK):
                staging.mark_acked(names_by_id)

    def _choose_name(self, message: Message) -> bytes:
        try:
            return names.decode_header(message.headers.get(names.FILENAME_HEADER), message.id)
        except Corrupt:
            return message.id.encode()

    def _stage_messages(self, staging: StagingArea, messages: list[Message]) -> None:
        batch = staging.create_batch()
        try:
            with ExitStack() as exit_stack:
                mode, descriptors = int(self._endpoint.mode, 8), []
                for message in messages:
                    descriptor = batch.create_file(mode)
                    exit_stack.callback(os.close, descriptor)
                    if self._write_body(descriptor, message):
                        batch.message_ids.append(message.id)
                        descriptors.append(descriptor)
                sync_files(descriptors, self._inbox.renew_leases)
            if batch.message_ids:
                staging.commit_batch(batch)
        finally:
            # On a full disk this frees space, and needs none.
            if not batch.directory.has_manifest():
                staging.remove_batch(batch)

    def _write_body(self, descriptor: int, message: Message) -> bool:
        """Write the body of `message` to `descriptor`. Returns False if the message is not deliverable."""
        try:
            self._client.read_body(message, partial(self._write_chunk, descriptor))
        except (Corrupt, LeaseLost):
            # Its lease has ended, so the rest of the batch is released too, and no successor overtakes it.
            return False
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            reason = f"its {message.size:,} bytes exceed the size limit of a file in {self._path}"
            self._inbox.settle_messages([message], Verdict.FAIL, reason)
            return False
        return True

    def _write_chunk(self, descriptor: int, chunk: bytes | memoryview) -> None:
        remaining_bytes = memoryview(chunk)
        while remaining_bytes:
            remaining_bytes = remaining_bytes[os.write(descriptor, remaining_bytes) :]
        self._inbox.renew_leases()

    def _discard_stale_batches(self, staging: StagingArea) -> None:
        """Remove the batches that a crash after the ack has left, once the inbox has no message that they may list."""
        if staging.has_batches and time.monotonic() >= self._cleanup_at:
            self._cleanup_at = time.monotonic() + CLEANUP_INTERVAL
            system = self._context.assignment.system
            queues = [queue for queue in self._client.call(ListQueues(system)) if queue.name == system]
            if queues and not (queues[0].depth or queues[0].failed or queues[0].scheduled):
                staging.discard_all()
