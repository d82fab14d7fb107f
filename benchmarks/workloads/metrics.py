"""The metrics that the workloads report."""

from dataclasses import dataclass

from benchmarks.report.results import Metric

STREAM = Metric("W1", "Stream", "messages/s")
DRAIN = Metric("W2", "Drain", "messages/s")
LATENCY_P50 = Metric("W3.p50", "Latency, median", "ms", lower_is_better=True)
LATENCY_P99 = Metric("W3.p99", "Latency, 99th percentile", "ms", lower_is_better=True)
LARGE = Metric("W4", "Large messages", "MiB/s")
ONE_CALLER = Metric("W5.1", "One caller", "puts/s")
MANY_CALLERS = Metric("W5.64", "64 callers", "puts/s")
LINK_RANDOM = Metric("W6.random", "Bad link, random bytes", "% of the link")
LINK_JSON = Metric("W6.json", "Bad link, JSON", "% of the link")
HUB_TIME = Metric("W7.time", "Hub, until all is stored", "s", lower_is_better=True)
HUB_MEMORY = Metric("W7.memory", "Hub, peak anonymous memory", "MiB", lower_is_better=True)
HUB_IDLE = Metric("W7.idle", "Hub, idle CPU", "% of a core", lower_is_better=True)
FAN_OUT_1_TIME = Metric("W8.time.1", "Fan-out to 1, time", "s", lower_is_better=True)
FAN_OUT_300_TIME = Metric("W8.time.300", "Fan-out to 300, time", "s", lower_is_better=True)
FAN_OUT_1_DISK = Metric("W8.disk.1", "Fan-out to 1, disk in use", "MiB", lower_is_better=True)
FAN_OUT_300_DISK = Metric("W8.disk.300", "Fan-out to 300, disk in use", "MiB", lower_is_better=True)
FAN_OUT_1_FILES = Metric("W8.files.1", "Fan-out to 1, files", "MiB", lower_is_better=True)
FAN_OUT_300_FILES = Metric("W8.files.300", "Fan-out to 300, files", "MiB", lower_is_better=True)
MIXED_STREAM = Metric("W9", "Mixed stream", "messages/s")
UNBATCHED_DRAIN = Metric("W10", "Drain of unbatched puts", "messages/s")
ONE_KEY = Metric("W11", "One ordering key", "messages/s")
AMQP_STREAM = Metric("W12.1", "AMQP 0-9-1, one producer", "messages/s")
AMQP_PRODUCERS = Metric("W12.64", "AMQP 0-9-1, 64 producers", "messages/s")
JMS_ASYNC = Metric("W13.async", "JMS, asynchronous sends", "messages/s")
JMS_SENDERS = Metric("W13.16", "JMS, 16 synchronous senders", "messages/s")
JMS_TRANSACTIONS = Metric("W13.transactions", "JMS, transactions of 100", "messages/s")
REPLICATED = Metric("W14", "Replicated mixed stream", "messages/s")
FAILOVER_KILL = Metric("W15.kill", "Failover after a kill", "s", lower_is_better=True)
FAILOVER_FREEZE = Metric("W15.freeze", "Failover after a freeze", "s", lower_is_better=True)
FILES = Metric("W16.files", "Files of 10 KiB, directory to directory", "files/s")
ROWS_POSTGRES = Metric("W16.postgresql", "Rows of 1 KiB, table to table on PostgreSQL", "rows/s")
ROWS_SQLITE = Metric("W16.sqlite", "Rows of 1 KiB, table to table on SQLite", "rows/s")
TRICKLE_P50 = Metric("trickle.p50", "Trickle latency, median", "ms", lower_is_better=True)
TRICKLE_P99 = Metric("trickle.p99", "Trickle latency, 99th percentile", "ms", lower_is_better=True)
TRICKLE_RATE = Metric("trickle.rate", "Trickle, achieved rate", "puts/s")
BACKLOG_MEMORY = Metric("backlog.memory", "Backlog of 1,000,000, anonymous memory", "MiB", lower_is_better=True)
BACKLOG_START = Metric("backlog.start", "Backlog of 1,000,000, start-up", "s", lower_is_better=True)
EMPTY_PUTS = Metric("backlog.empty", "No backlog, puts", "messages/s")
BACKLOG_PUTS = Metric("backlog.puts", "Backlog of 1,000,000, puts", "messages/s")
SLOW_SYNC_CALLERS = Metric("slow-sync.64", "64 callers, 5 ms added to each sync", "puts/s")
DELAYED_SYNC_TIME = Metric("slow-sync.time", "Sync of 1 KiB with 5 ms added, median", "ms", lower_is_better=True)
SYNC_TIME = Metric("disk.sync", "Sync of 1 KiB, median", "ms", lower_is_better=True)
DISK_APPEND = Metric("disk.append", "Two writers that append and sync", "MiB/s")


@dataclass(frozen=True)
class Measurement:
    """The metric values and the message count of one run."""

    values: dict[Metric, float]
    message_count: int
    seconds: float = 0.0
    """The timed duration, if it is proportional to `message_count`. It calibrates the next run's message count."""
