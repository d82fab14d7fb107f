"""Publishes each complete file of a directory once, and then removes it.

1. Rename a batch of files into a new claim, and sync. The application can then use their names again.
2. Read them, and commit their messages together with a record of those files.
3. Remove the files, and sync.

After a crash, a claimed file is sent unless the node's record or the claim's manifest lists it.
"""

import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from xxhash import xxh3_128_hexdigest

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_LABEL
from qmgr.bridges.context import BridgeContext, escape_surrogates
from qmgr.bridges.files import names
from qmgr.bridges.files.arrivals import ArrivalTracker, FileVersion
from qmgr.bridges.files.bridge import MAX_BATCH_COUNT, DirectoryBridge
from qmgr.bridges.files.claim import Claim, PendingFile
from qmgr.bridges.files.commits import CommitFiles, ListSentFiles, SentFiles
from qmgr.bridges.files.directory import Directory, build_prefix, generate_name
from qmgr.bridges.files.foreign_claims import ForeignClaimMonitor
from qmgr.bridges.files.rejections import reject_file, summarize_rejections
from qmgr.bridges.publishing import CAPACITY_ERRORS, publish_inputs
from qmgr.bridges.report import BridgeReport
from qmgr.client.prepared import Outgoing, PreparedRequest, prepare_messages
from qmgr.client.sync import Client
from qmgr.client.targets import TargetOptions
from qmgr.config.files import FileSource, fill_placeholders
from qmgr.errors import TooLarge, Unreachable
from qmgr.platform.fsutil import try_lock_file

MAX_BATCH_BYTES: Final = 2 << 20
POLL_TIMEOUT: Final = 0.1
#: Seconds between claims that are not full. A stream of files then shares each commit and sync among many.
LINGER: Final = 0.05
SCAN_INTERVAL: Final = 1.0
#: Seconds for which a sent file is kept, if the kernel does not tell whether a writer still has it open.
RETENTION: Final = 3600.0
_CLAIM_PREFIX: Final = build_prefix("claim")
#: The errors that concern one file, and not the directory or the process.
_READ_ERRORS: Final = (errno.EACCES, errno.EPERM, errno.EIO, errno.ELOOP, errno.ENXIO, errno.EISDIR)
_RENAME_ERRORS: Final = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY, errno.EINVAL)


class _UnusableFile(Exception):
    """A file can never be sent as it is. The text is the reason."""


class Source(DirectoryBridge[FileSource]):
    """Publishes the files of one directory as messages of a system."""

    def __init__(self, context: BridgeContext[FileSource], client: Client) -> None:
        super().__init__(context, client)
        assignment = context.assignment
        self._is_matching: Callable[[bytes], bool] = names.compile_pattern(self._endpoint.pattern)
        self._target = TargetOptions(None, self._endpoint.message_class, assignment.system, (), None, None)
        self._node_prefix = build_prefix("claim", assignment.node)
        self._own_prefix = build_prefix("claim", assignment.node, assignment.name)
        self._tracker: ArrivalTracker | None = None
        #: The claims that have pending files, oldest first. Each is locked against other processes.
        self._claims: list[Claim] = []
        #: For each claim that has only retained files: since when, and when it is checked next.
        self._retention_times: dict[bytes, tuple[float, float]] = {}
        #: Why each of these files could not be claimed.
        self._rename_errors: dict[bytes, str] = {}
        self._rejections = 0, ""
        self._foreign_claim_monitor = ForeignClaimMonitor(self._is_matching)
        self._scan_at = 0.0
        self._claim_at = 0.0

    def _load_state(self, directory: Directory) -> None:
        self._tracker = ArrivalTracker(directory, self._is_matching, self._endpoint.settle_time)

    def _discard_state(self) -> None:
        if self._tracker is not None:
            self._tracker.close()
        for claim in self._claims:
            claim.directory.close()
        self._tracker, self._claims, self._rename_errors = None, [], {}

    def _transfer_batch(self, directory: Directory) -> BridgeReport:
        assert self._tracker is not None
        tracker, now = self._tracker, time.monotonic()
        if tracker.needs_scan or now >= self._scan_at:
            self._scan_directory(directory, tracker)
        tracker.read_events()
        claim = next((claim for claim in self._claims if claim.has_due_file()), None)
        claim = claim or self._claim_files(directory, tracker)
        refusal = None
        if claim:
            try:
                self._send_files(directory, tracker, claim)
            except (*CAPACITY_ERRORS, Unreachable) as error:
                refusal = str(error)
            self._release_if_done(claim)
        else:
            tracker.wait_for_events(POLL_TIMEOUT)
        lag = len(tracker) + sum(len(claim.pending_files) for claim in self._claims)
        waiting_text = ", and waiting until its files are complete" if lag and not claim else ""
        reason = refusal or f"watching {self._path}{waiting_text}"
        return BridgeReport("paused" if refusal else "running", reason, lag, *self._describe_rejections())

    def _describe_rejections(self) -> tuple[int, str]:
        count, text = self._rejections
        for name, reason in self._rename_errors.items():
            others = f", nor can {len(self._rename_errors) - 1:,} more" if len(self._rename_errors) > 1 else ""
            text += (
                f" The file {names.format_name(name)!r} in {self._path} cannot be renamed{others}: {reason}. "
                "Let the node's user rename it, which the directory's sticky bit would prevent."
            )
            break
        return count + len(self._rename_errors), escape_surrogates(text.strip())

    def _scan_directory(self, directory: Directory, tracker: ArrivalTracker) -> None:
        started_at = time.monotonic()
        entry_names = directory.list_names()
        tracker.add_scanned_names(entry_names)
        self._rename_errors = {name: reason for name, reason in self._rename_errors.items() if name in tracker}
        claim_names = {name for name in entry_names if name.startswith(_CLAIM_PREFIX)}
        node_claim_names = {name for name in claim_names if name.startswith(self._node_prefix)}
        rejected_count, rejected_text = summarize_rejections(directory, self._is_matching)
        foreign_count, foreign_text = self._foreign_claim_monitor.summarize_claims(
            directory, claim_names - node_claim_names, started_at
        )
        self._rejections = rejected_count + foreign_count, f"{rejected_text} {foreign_text}".strip()
        # A long listing must leave most of the time for sending.
        self._scan_at = started_at + max(SCAN_INTERVAL, 10 * (time.monotonic() - started_at))
        self._recover_claims(directory, node_claim_names)

    def _recover_claims(self, directory: Directory, claim_names: set[bytes]) -> None:
        """Take over the claims that no process has locked, and check those with retained files if that is due."""
        now = time.monotonic()
        self._retention_times = {name: times for name, times in self._retention_times.items() if name in claim_names}
        for name in sorted(claim_names - {claim.directory.name for claim in self._claims}):
            retained_at, check_at = self._retention_times.get(name, (now, now))
            claim = self._lock_claim(directory, name) if check_at <= now else None
            if claim is None:
                continue
            is_new = name not in self._retention_times
            commits = self._client.call(ListSentFiles()) if is_new else []
            claim.load_files(commit.versions for commit in commits if commit.claim == name)
            is_expired = now >= retained_at + RETENTION
            final_names = [
                file_name for file_name in claim.retained_versions if self._is_final(claim, file_name, is_expired)
            ]
            for file_name in final_names:
                claim.remove_retained_file(file_name)
            if is_new or final_names:
                claim.save_state()
                directory.sync_entries()
            if claim.pending_files:
                self._retention_times.pop(name, None)
            self._release_if_done(claim)

    def _lock_claim(self, directory: Directory, name: bytes) -> Claim | None:
        try:
            claim = Claim(directory.open_subdirectory(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        self._claims.append(claim)
        # The files of a source that has been renamed belong to the one whose pattern matches them.
        is_own = name.startswith(self._own_prefix) or all(map(self._is_matching, claim.directory.list_input_names()))
        if is_own and try_lock_file(claim.directory.descriptor):
            return claim
        self._claims.pop().directory.close()
        return None

    def _is_final(self, claim: Claim, name: bytes, default: bool) -> bool:
        """Return whether the file `name` has no writer, or `default` if that is unknown."""
        assert self._tracker is not None
        has_writer = None
        with suppress(OSError), open(claim.directory.open_file(name), "rb", buffering=0) as file:
            has_writer = self._tracker.check_for_writer(file.fileno())
        return default if has_writer is None else not has_writer

    def _claim_files(self, directory: Directory, tracker: ArrivalTracker) -> Claim | None:
        self._context.stopping.wait(max(self._claim_at - time.monotonic(), 0))
        files = tracker.take_complete_files(MAX_BATCH_COUNT)
        if not files:
            return None
        self._claim_at = time.monotonic() + LINGER if len(files) < MAX_BATCH_COUNT else 0.0
        claim = Claim(directory.create_subdirectory(generate_name(self._own_prefix)))
        self._claims.append(claim)
        if not try_lock_file(claim.directory.descriptor):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        for file in files:
            try:
                directory.move_entry(file.name, claim.directory, file.name)
            except FileNotFoundError:
                continue
            except OSError as error:
                if error.errno not in _RENAME_ERRORS:
                    raise
                # On a share, EBUSY means that another machine has the file open.
                if error.errno != errno.EBUSY:
                    self._rename_errors[file.name] = os.strerror(error.errno)
                tracker.postpone_file(file, max(self._endpoint.settle_time, SCAN_INTERVAL))
                continue
            self._rename_errors.pop(file.name, None)
            claim.pending_files[file.name] = PendingFile(file.version, file.is_finished)
        claim.directory.sync_entries()
        directory.sync_entries()
        return claim

    def _send_files(self, directory: Directory, tracker: ArrivalTracker, claim: Claim) -> None:
        """Publish and remove a batch of the claim's files. Raises the node's error if it accepts none for now."""
        messages: dict[bytes, Outgoing] = {}
        size, now = 0, time.monotonic()
        for name, file in list(claim.pending_files.items()):
            if file.read_at > now:
                continue
            if messages and size + file.version.size > MAX_BATCH_BYTES:
                break
            try:
                body = self._read_file(tracker, claim, name)
            except _UnusableFile as error:
                self._reject_file(directory, claim, name, str(error))
                continue
            if body is not None:
                messages[name] = Outgoing(body, self._build_fields(claim, name))
                size += len(body)
        if messages:
            publish_inputs(
                list(messages),
                partial(self._commit_files, tracker, claim, messages),
                lambda name, error: self._reject_file(directory, claim, name, str(error)),
                (TooLarge,),
            )

    def _read_file(self, tracker: ArrivalTracker, claim: Claim, name: bytes) -> bytes | None:
        """Return the content of a pending file, or None if it is gone or must wait. Raises `_UnusableFile`."""
        file, limit = claim.pending_files[name], self._context.assignment.max_message_size
        status = claim.directory.get_status(name)
        if status is None:
            del claim.pending_files[name]
            return None
        if not stat.S_ISREG(status.st_mode):
            kind = "a symbolic link" if stat.S_ISLNK(status.st_mode) else "a FIFO, a socket or a device"
            raise _UnusableFile(f"it is {kind}, and not a regular file")
        try:
            descriptor = claim.directory.open_file(name)
            try:
                has_writer = tracker.check_for_writer(descriptor)
                version = FileVersion.from_status(os.fstat(descriptor))
                if version == file.version and not has_writer:
                    if version.size > limit:
                        raise _UnusableFile(f"its size {version.size:,} exceeds max_message_size={limit:,}")
                    body = _read_content(descriptor, version.size)
                    if len(body) == version.size:
                        file.is_finished |= has_writer is False
                        return body
            finally:
                os.close(descriptor)
        except BlockingIOError:
            # A file server holds a lease for a client, and has now been asked to release it.
            version = file.version
        except OSError as error:
            if error.errno not in _READ_ERRORS:
                raise
            if file.read_at:
                raise _UnusableFile(f"it cannot be read ({error.strerror})") from None
            # An application may set the permissions after the rename.
            version = file.version
        claim.postpone_file(name, version, self._endpoint.settle_time)
        return None

    def _build_fields(self, claim: Claim, name: bytes) -> Fields:
        # The dedupe key covers a node that is restored, or whose record another process has replaced.
        identity = repr((claim.directory.name, name, *claim.pending_files[name].version))
        fields: Fields = {
            "headers": {names.FILENAME_HEADER: names.encode_header(name)},
            "dedupe_key": f"file:{xxh3_128_hexdigest(identity.encode())}",
        }
        if self._endpoint.key:
            assignment = self._context.assignment
            key = fill_placeholders(
                self._endpoint.key, filename=names.format_name(name), node=assignment.node, system=assignment.system
            )
            fields["key"] = key if len(key.encode()) <= MAX_LABEL else xxh3_128_hexdigest(key.encode())
        return fields

    def _commit_files(
        self, tracker: ArrivalTracker, claim: Claim, messages: dict[bytes, Outgoing], file_names: list[bytes]
    ) -> None:
        assignment = self._context.assignment
        put = prepare_messages(self._target, [messages[name] for name in file_names], {}, assignment.max_message_size)
        # Only a power loss changes a file's content and not its version, and the stored message is then the intact one.
        put.request.skip_conflicts = True
        files = SentFiles(claim.directory.name, {name: claim.pending_files[name].version for name in file_names})
        # Events are read between the waits for the disk, because an overflow delays all files by `settle_time`.
        tracker.read_events()
        self._context.send_exchange(PreparedRequest(CommitFiles(assignment.name, files, put.request), [put]))
        tracker.read_events()
        for name in file_names:
            claim.mark_sent(name, self._endpoint.settle_time)
        tracker.read_events()
        claim.save_state()

    def _reject_file(self, directory: Directory, claim: Claim, name: bytes, reason: str) -> None:
        reject_file(directory, claim.directory, name, reason)
        del claim.pending_files[name]
        claim.retained_versions.pop(name, None)
        self._scan_at = min(self._scan_at, time.monotonic() + POLL_TIMEOUT)

    def _release_if_done(self, claim: Claim) -> None:
        """Close `claim` if it has no pending file, and remove it unless it retains some."""
        if claim.pending_files:
            return
        assert self._directory
        if claim.retained_versions:
            now = time.monotonic()
            retained_at, _ = self._retention_times.get(claim.directory.name, (now, now))
            self._retention_times[claim.directory.name] = retained_at, now + (now - retained_at) / 2
        else:
            self._directory.remove_subdirectory(claim.directory)
        claim.directory.close()
        self._claims.remove(claim)


def _read_content(descriptor: int, expected_size: int) -> bytes:
    """Read `expected_size` bytes, or fewer at the end of the file, or one more if the file has grown."""
    content = os.read(descriptor, expected_size + 1)
    while len(content) < expected_size and (chunk := os.read(descriptor, expected_size + 1 - len(content))):
        content += chunk
    return content
