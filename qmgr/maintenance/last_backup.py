"""Records the time of a node's last successful backup in its data directory, and exports it as a metric."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Final

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.platform import fsutil
from qmgr.server.service import Service

#: An empty file. Its modification time is the time at which the backup began.
FILE_NAME: Final = "last-backup"


def record_backup(data_directory: Path, taken_at: datetime) -> None:
    """Record that the store in `data_directory` was backed up at `taken_at`, unless the directory is read-only."""
    # The backup is valid even if this fails, and the alert on the metric's age then reports the failure.
    with suppress(OSError), open(fsutil.open_for_owner(data_directory / FILE_NAME, os.O_WRONLY), "wb") as file:
        os.utime(file.fileno(), (taken_at.timestamp(), taken_at.timestamp()))


class BackupMetrics(Service):
    """The service that exports the time of the last backup. The metric has no sample before the first backup."""

    def __init__(self, data_directory: Path) -> None:
        self._path = data_directory / FILE_NAME

    def get_metrics(self) -> Iterator[MetricFamily]:
        timestamp = None
        with suppress(OSError):
            timestamp = self._path.stat().st_mtime
        yield build_scalar_metric(
            "qmgr_last_backup_timestamp_seconds", "When the last successful backup began.", timestamp
        )
