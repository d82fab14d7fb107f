"""The loop that a file source and a file destination share: it opens the directory, reports, and retries."""

import errno
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Final, Generic, TypeVar

from qmgr.bridges.context import RETRY_DELAY, BridgeContext
from qmgr.bridges.files.directory import Directory
from qmgr.bridges.report import BridgeReport
from qmgr.client.sync import Client
from qmgr.config.files import FileBridge, is_overlapping
from qmgr.errors import ConfigError
from qmgr.platform.fsutil import ensure_directory

F = TypeVar("F", bound=FileBridge)

MAX_BATCH_COUNT: Final = 500
REPORT_INTERVAL: Final = 0.5
#: Seconds that an application has to replace the directory, before the bridge creates it again.
RECREATE_DELAY: Final = 5.0
_SPACE_ERRORS: Final = (errno.ENOSPC, errno.EDQUOT)
_REMEDIES: Final = {
    errno.ENOENT: "Create or mount it",
    errno.EACCES: "Let the node's user read and write it",
    errno.EROFS: "Under systemd, add it to the unit's ReadWritePaths",
    **dict.fromkeys(_SPACE_ERRORS, "Free some space"),
}


class DirectoryBridge(ABC, Generic[F]):
    """Moves batches between the node and one directory. An `OSError` makes it recover as after a crash."""

    def __init__(self, context: BridgeContext[F], client: Client) -> None:
        assignment = context.assignment
        self._context = context
        self._client = client
        self._endpoint = assignment.endpoint
        self._path = self._endpoint.resolve_directory(
            Path(assignment.config_directory), assignment.node, assignment.system
        )
        self._directory: Directory | None = None
        self._create_at = 0.0
        self._reported_state = ""
        self._report_at = 0.0

    def run(self) -> None:
        """Transfer batches until the bridge is stopped."""
        try:
            while not self._context.stopping.is_set():
                report = self.run_step()
                if report.state != self._reported_state or time.monotonic() >= self._report_at:
                    self._reported_state, self._report_at = report.state, time.monotonic() + REPORT_INTERVAL
                    self._context.send_report(report)
                if report.state != "running":
                    self._context.stopping.wait(RETRY_DELAY)
        finally:
            self.close_directory()

    def run_step(self) -> BridgeReport:
        """Transfer one batch, or wait briefly for one. Returns the bridge's state."""
        try:
            if self._directory and self._directory.is_replaced():
                self.close_directory()
            directory = self._directory or self._open_directory()
            self._create_at = time.monotonic() + RECREATE_DELAY
            return self._transfer_batch(directory)
        except OSError as error:
            self.close_directory()
            error_number = error.errno or 0
            remedy = f". {_REMEDIES[error_number]}" if error_number in _REMEDIES else ""
            reason = f"the directory {self._path} cannot be used: {error.strerror}{remedy}"
            return BridgeReport("paused" if error_number in _SPACE_ERRORS else "retrying", reason)

    def close_directory(self) -> None:
        """Close the directory and discard all that is known of it. The next step opens it again."""
        if self._directory:
            self._directory.close()
            self._directory = None
        self._discard_state()

    @abstractmethod
    def _load_state(self, directory: Directory) -> None:
        """Prepare to use `directory`, which has just been opened."""

    @abstractmethod
    def _discard_state(self) -> None:
        """Release whatever `_load_state` and `_transfer_batch` hold, without changing any file."""

    @abstractmethod
    def _transfer_batch(self, directory: Directory) -> BridgeReport:
        """As `run_step`. Raises `OSError`."""

    def _open_directory(self) -> Directory:
        assignment = self._context.assignment
        for private_path in (assignment.data_directory, assignment.tls_directory):
            if is_overlapping(Path(os.path.realpath(self._path)), Path(os.path.realpath(private_path))):
                raise ConfigError(f"the directory {self._path} overlaps {private_path} through a link")
        # An absolute path may be on a share that is not mounted yet, and the mount would hide the files.
        if not os.path.isabs(self._endpoint.directory) and time.monotonic() >= self._create_at:
            ensure_directory(self._path, 0o777, 0o777)
        self._directory = Directory(self._path)
        if not os.access(self._path, os.W_OK | os.X_OK):
            error_number = errno.EROFS if os.statvfs(self._path).f_flag & os.ST_RDONLY else errno.EACCES
            raise OSError(error_number, os.strerror(error_number))
        self._load_state(self._directory)
        return self._directory
