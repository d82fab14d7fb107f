"""Structured logging: one JSON object per line on standard error, with optional rate limiting."""

import json
import logging
import os
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final

from qmgr.broker.log_writer import BackgroundLogHandler

LOGGER: Final = logging.getLogger("qmgr")
#: The token bucket of each subject: its capacity in lines, and the seconds that it takes to refill one line.
BURST_SIZE: Final = 8
REFILL_INTERVAL: Final = 600.0
#: Beyond this many token buckets, the new subjects of an event share one.
MAX_SUBJECTS: Final = 10_000
_STDERR_DESCRIPTOR: Final = 2
# JSON does not escape these characters, and a terminal would interpret them.
_UNSAFE_CHARACTERS: Final = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class JsonFormatter(logging.Formatter):
    """Formats a record and its `fields` as one line of JSON that is safe to print on a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        text = json.dumps(line, ensure_ascii=False, default=str)
        return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def log_to_stderr() -> None:
    """Configure the root logger to write JSON lines of level INFO and above to standard error.

    A file is written at once, so a crash loses no line. Anything else may block, and is written in the background.
    """
    is_file = stat.S_ISREG(os.fstat(_STDERR_DESCRIPTOR).st_mode)
    handler = logging.StreamHandler() if is_file else BackgroundLogHandler(_STDERR_DESCRIPTOR)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


@dataclass(slots=True)
class _TokenBucket:
    tokens: float
    updated_at: float
    suppressed_count: int = 0


class Log:
    """Logs the events of the node `node`. `now` returns the monotonic time."""

    def __init__(self, node: str, now: Callable[[], float]) -> None:
        self._node = node
        self._now = now
        self._buckets: dict[tuple[str, str], _TokenBucket] = {}
        self._swept_at = now()

    def log_event(self, event: str, level: int = logging.INFO, **fields: object) -> None:
        """Log `event` with `fields`. A `level` above ERROR includes the current exception's traceback."""
        LOGGER.log(level, event, extra={"fields": {"node": self._node, **fields}}, exc_info=level > logging.ERROR)

    def log_rate_limited(self, event: str, subject: str, /, level: int = logging.WARNING, **fields: object) -> None:
        """Log an event that can repeat without bound, at a limited rate for each `event` and `subject`.

        The next line that is logged reports the number of dropped lines in the field `suppressed`.
        """
        now = self._now()
        if now - self._swept_at > BURST_SIZE * REFILL_INTERVAL:
            # A bucket that has not been used since the previous sweep is full, and need not be kept.
            self._buckets = {key: bucket for key, bucket in self._buckets.items() if bucket.updated_at > self._swept_at}
            self._swept_at = now
        if len(self._buckets) >= MAX_SUBJECTS and (event, subject) not in self._buckets:
            subject = ""
        bucket = self._buckets.setdefault((event, subject), _TokenBucket(BURST_SIZE, now))
        bucket.tokens = min(bucket.tokens + (now - bucket.updated_at) / REFILL_INTERVAL, BURST_SIZE)
        bucket.updated_at = now
        if bucket.tokens < 1:
            bucket.suppressed_count += 1
            return
        if bucket.suppressed_count:
            fields["suppressed"] = bucket.suppressed_count
        bucket.tokens -= 1
        bucket.suppressed_count = 0
        self.log_event(event, level, **fields)
