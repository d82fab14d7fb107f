"""Writes log lines to a pipe, socket or terminal, whose reader may stop reading at any time."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Final

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.reports import Problem

#: Lines are dropped while this many bytes wait for the reader.
MAX_BUFFERED_BYTES: Final = 1 << 20
#: Seconds for which a process that exits waits for the reader.
FLUSH_TIMEOUT: Final = 2.0
#: Seconds for which a dropped line is reported in `status`, once the reader has resumed.
DROP_REPORT_SECONDS: Final = 600.0


class BackgroundLogHandler(logging.Handler):
    """Writes to `descriptor` on a thread of its own, so `emit` never blocks. Lines that do not fit are counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._condition = threading.Condition()
        #: The first line stays here while it is being written.
        self._lines: deque[bytes] = deque()
        self._buffered_bytes = 0
        self.dropped_count = 0
        #: The lines that have been dropped since the last notice. While there are any, every new line is dropped too.
        self._unreported_count = 0
        self._last_dropped_at = 0.0
        self._is_abandoned = False
        threading.Thread(target=self._write_lines, name="qmgr-log", daemon=True).start()

    @property
    def has_recent_drops(self) -> bool:
        """Whether lines are being dropped, or were within `DROP_REPORT_SECONDS`."""
        is_recent = time.monotonic() < self._last_dropped_at + DROP_REPORT_SECONDS
        return self._unreported_count > 0 or (self.dropped_count > 0 and is_recent)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode_line(record)
        except Exception:
            self.handleError(record)
            return
        with self._condition:
            if self._unreported_count or self._buffered_bytes >= MAX_BUFFERED_BYTES:
                self._unreported_count += 1
                self._record_drop()
            else:
                self._append_line(line)

    def flush(self) -> None:
        """Wait for the buffered lines. After `FLUSH_TIMEOUT`, discard them and all later output to the descriptor."""
        with self._condition:
            if self._is_abandoned or self._condition.wait_for(lambda: not self._lines, FLUSH_TIMEOUT):
                return
            self._is_abandoned = True
        # The process is about to exit, and its final error message must not block either.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), self._descriptor)

    def _encode_line(self, record: logging.LogRecord) -> bytes:
        return self.format(record).encode(errors="backslashreplace") + b"\n"

    def _append_line(self, line: bytes) -> None:
        self._lines.append(line)
        self._buffered_bytes += len(line)
        self._condition.notify_all()

    def _record_drop(self) -> None:
        self.dropped_count += 1
        self._last_dropped_at = time.monotonic()

    def _write_lines(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._lines)
                line = self._lines[0]
            is_written = self._write_line(line)
            with self._condition:
                self._buffered_bytes -= len(self._lines.popleft())
                if not is_written:
                    self._record_drop()
                if self._unreported_count and not self._lines:
                    notice = logging.LogRecord("qmgr", logging.WARNING, "", 0, "log lines dropped", None, None)
                    notice.fields = {"count": self._unreported_count}
                    self._unreported_count = 0
                    self._append_line(self._encode_line(notice))
                self._condition.notify_all()

    def _write_line(self, line: bytes) -> bool:
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True


def iter_problems() -> Iterator[Problem]:
    """Yield a problem if this process's log has recently dropped lines."""
    for handler in _list_handlers():
        if handler.has_recent_drops:
            yield Problem(
                "log",
                f"Standard error was not being read, so log lines were dropped: {handler.dropped_count:,} since the "
                "start. Check the program that reads it.",
            )


def build_drop_metric() -> MetricFamily:
    """Return the counter of the lines that this process's log has dropped."""
    return build_scalar_metric(
        "qmgr_log_lines_dropped_total",
        "Log lines that were dropped because standard error was not being read.",
        sum(handler.dropped_count for handler in _list_handlers()),
    )


def flush_log() -> None:
    """Write the buffered lines, within `FLUSH_TIMEOUT`. Call it before the process prints its last message."""
    for handler in _list_handlers():
        handler.flush()


def _list_handlers() -> list[BackgroundLogHandler]:
    return [handler for handler in logging.getLogger().handlers if isinstance(handler, BackgroundLogHandler)]
