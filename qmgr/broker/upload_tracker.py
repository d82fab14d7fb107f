"""Enforces the quota and the timeout of content that is uploaded before its put, for every protocol."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.broker.log import Log
from qmgr.config.units import format_duration, format_size
from qmgr.errors import NoSpace
from qmgr.store.capacity import CapacityTracker
from qmgr_channels.timers import Timer, Timers

#: Seconds for which an upload may stall. Each `MIN_UPLOAD_RATE` bytes that arrive restore one second.
UPLOAD_TIMEOUT: Final = 60.0
MIN_UPLOAD_RATE: Final = 1024
#: `status` reports an upload once it has used this fraction of `UPLOAD_TIMEOUT`.
STALLED_FRACTION: Final = 1 / 6
#: All uploads together may take this many times the free space.
MAX_TOTAL_UPLOAD_RATIO: Final = 9
#: One client's uploads may take this many times the free space.
MAX_CLIENT_UPLOAD_RATIO: Final = 4


class UploadTracker:
    """The pending uploads of one node."""

    def __init__(self, node: str, timers: Timers, capacity: CapacityTracker, log: Log) -> None:
        self._node = node
        self.timers = timers
        self.capacity = capacity
        self._log = log
        self.pending_uploads: set[PendingUpload] = set()
        self._bytes_by_client: Counter[str] = Counter()
        self.total_bytes = 0
        self.timeout_count = 0

    def get_problems(self) -> Iterator[Problem]:
        """Report each client whose uploads are stalled or, while space is low, take more than is free."""
        stalled_clients: dict[str, float] = {}
        for upload in self.pending_uploads:
            remaining_seconds = max(upload.deadline - self.timers.now(), 0)
            if remaining_seconds <= UPLOAD_TIMEOUT * (1 - STALLED_FRACTION):
                stalled_clients[upload.client] = min(remaining_seconds, stalled_clients.get(upload.client, math.inf))
        for client, size_bytes in self._bytes_by_client.most_common():
            summary = f"Unfinished uploads from {client} take {format_size(size_bytes)} of the store"
            if client in stalled_clients:
                timeout = format_duration(math.ceil(stalled_clients[client]))
                yield Problem("uploads", f"{summary}. One has stalled, and will be discarded in {timeout}.")
            elif size_bytes > self.capacity.free_bytes:
                yield Problem("uploads", f"{summary}, which is more than is free.")

    def get_metrics(self) -> Iterator[MetricFamily]:
        """Yield the size of the pending uploads, and the number that have timed out."""
        yield build_scalar_metric(
            "qmgr_upload_bytes", "Bytes of uploads whose puts have not finished.", self.total_bytes
        )
        yield build_scalar_metric(
            "qmgr_upload_timeouts_total", "Uploads discarded because they stalled.", self.timeout_count
        )

    def require_capacity(self, client: str, size_bytes: int) -> None:
        """Raise `NoSpace` unless the store can accept `size_bytes` more from `client`."""
        reason = self.capacity.get_rejection_reason(size_bytes)
        if reason:
            raise NoSpace(f"{self._node} rejected the put: {reason}.")
        free_bytes = max(self.capacity.free_bytes - size_bytes, 0)
        for owner, used_bytes, max_ratio in (
            (client, self._bytes_by_client[client], MAX_CLIENT_UPLOAD_RATIO),
            ("all clients", self.total_bytes, MAX_TOTAL_UPLOAD_RATIO),
        ):
            if used_bytes > max_ratio * free_bytes:
                raise NoSpace(
                    f"{self._node} rejected the put: the store is nearly full, with {format_size(free_bytes)} free, "
                    f"and unfinished uploads from {owner} already use {format_size(used_bytes)}. "
                    "Retry later, or split the put."
                )

    def add_upload(self, upload: "PendingUpload") -> None:
        """Start to track `upload`."""
        self.pending_uploads.add(upload)

    def discard_upload(self, upload: "PendingUpload") -> None:
        """Stop tracking `upload`."""
        self.pending_uploads.discard(upload)

    def adjust_usage(self, client: str, delta_bytes: int) -> None:
        """Change the space that `client` is charged for by `delta_bytes`."""
        self.total_bytes += delta_bytes
        self._bytes_by_client[client] += delta_bytes
        if not self._bytes_by_client[client]:
            del self._bytes_by_client[client]

    def record_timeout(self, upload: "PendingUpload") -> None:
        """Count and log the timeout of `upload`."""
        self.timeout_count += 1
        self._log.log_rate_limited("upload timed out", "", who=upload.client, size=upload.size_bytes)


class PendingUpload:
    """Content that one client is sending. Its owner calls `close` when the content is used or discarded."""

    def __init__(self, tracker: UploadTracker, client: str, on_timeout: Callable[[], None]) -> None:
        """`on_timeout` must discard the content. It is called if the upload stalls."""
        self.client = client
        self.size_bytes = 0
        self._tracker = tracker
        self._on_timeout = on_timeout
        self._timer = Timer(tracker.timers, self._handle_timeout)
        self._timer.schedule_after(UPLOAD_TIMEOUT)
        tracker.add_upload(self)

    @property
    def deadline(self) -> float:
        """The monotonic time at which the upload times out."""
        return self._timer.deadline

    def record_progress(self, received_bytes: int) -> None:
        """Extend the deadline for `received_bytes` that have just arrived."""
        now = self._tracker.timers.now()
        self._timer.schedule_at(min(max(self.deadline, now) + received_bytes / MIN_UPLOAD_RATE, now + UPLOAD_TIMEOUT))

    def adjust_size(self, delta_bytes: int) -> None:
        """Change the space that the upload is charged for by `delta_bytes`."""
        self.size_bytes += delta_bytes
        self._tracker.adjust_usage(self.client, delta_bytes)

    def close(self) -> None:
        """Release the upload's quota, and cancel its timeout."""
        self.adjust_size(-self.size_bytes)
        self._timer.cancel()
        self._tracker.discard_upload(self)

    def _handle_timeout(self) -> None:
        self._tracker.record_timeout(self)
        self._on_timeout()
        self.close()
