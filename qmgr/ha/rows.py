"""The rows that the instances of a node share in the database, and the time limits of the lease."""

from enum import StrEnum
from typing import Final, NamedTuple

import msgspec

from qmgr.store.commit_log import LogPosition

#: Seconds from the start of a successful append for which the active instance may release output without another.
OUTPUT_WINDOW: Final = 0.75
#: Seconds after its last append at which a lease ends early, if the holder's database session has ended.
DISCONNECTED_LEASE: Final = 1.0
#: The maximum seconds between two appends. An idle instance thus reconnects before `DISCONNECTED_LEASE` has passed.
RENEWAL_INTERVAL: Final = 0.5
#: An instance that has not reported for this many seconds counts as missing.
REPORT_TIMEOUT: Final = 5.0
#: The position of a log that has no store yet.
NO_POSITION: Final = LogPosition(0, 0)


class DatabaseUnavailable(Exception):
    """A statement failed or timed out. It may or may not have committed."""


class NodeRow(NamedTuple):
    """A node's lease and the head of its log."""

    #: The id of the store that the log continues, or None if no instance has seeded it.
    store_id: int | None
    head: LogPosition
    #: The instance that holds the lease, or held it last.
    holder: str | None
    lease_token: int | None
    #: Whether the lease is released or expired, by the database's clock.
    is_lease_free: bool
    #: Seconds since the lease was last renewed.
    idle_seconds: float
    #: The instance that a switchover has chosen, while that is in progress.
    successor: str | None
    #: The database's cluster and timeline on which the head is known to be complete, and those that it has now.
    verified_timeline: str
    timeline: str
    snapshot_id: int | None
    #: The size of the log that follows the snapshot.
    log_bytes: int
    #: The `Lease.loss_cause` of an earlier takeover, until an active instance has committed its incident.
    loss_cause: str | None


class Activity(StrEnum):
    """What an instance is doing."""

    ACTIVE = "active"
    #: It applies the log, and can take over.
    FOLLOWING = "following"
    #: It has no usable store, and downloads the snapshot or waits for one.
    LOADING = "loading"
    #: Its store has commits that the log lacks, so it is a candidate to replace the log.
    AHEAD = "ahead"
    STOPPED = "stopped"


class InstanceReport(msgspec.Struct, frozen=True, kw_only=True):
    """What an instance says of itself. Add fields only with defaults, since instances are upgraded one at a time."""

    name: str
    version: str
    activity: Activity
    #: A sentence that explains `activity`.
    reason: str = ""
    #: None if its store is empty.
    position: LogPosition | None = None
    #: The database's timeline, as the instance has last seen it.
    timeline: str = ""
    #: Whether its store is empty, or was loaded from a snapshot and may lack commits that the instance once confirmed.
    is_reloading: bool = False
    #: Whether its store was last written as a standby's.
    has_standby_store: bool = False


class InstanceRow(NamedTuple):
    """An instance's last report, with what the database adds to it."""

    report: InstanceReport
    #: Seconds since the report.
    age_seconds: float
    #: The age in seconds of the oldest commit that the instance lacks, or None if it has no store.
    lag_seconds: float | None

    @property
    def is_alive(self) -> bool:
        """Whether the instance is running and reaches the database."""
        return self.age_seconds < REPORT_TIMEOUT and self.report.activity is not Activity.STOPPED


class LogRecord(NamedTuple):
    """Consecutive commits of one run, which lead from `previous` to `position`."""

    previous: LogPosition
    position: LogPosition
    checksum: bytes
    #: A msgpack list that has each commit's list of changes.
    payload: bytes

    def continues(self, position: LogPosition) -> bool:
        """Return whether a store at `position` may apply this record. It may have some of its commits already."""
        is_inside = position.run == self.position.run and self.previous.number < position.number < self.position.number
        return is_inside or position == self.previous


class SnapshotPurpose(StrEnum):
    """Why a store file is in the database."""

    #: The log continues it.
    BASE = "base"
    #: It has diverged from the log, and the active instance is to salvage it.
    SALVAGE = "salvage"


class SnapshotRow(NamedTuple):
    """A store file that is completely uploaded."""

    id: int
    instance: str
    position: LogPosition
    size_bytes: int
    checksum: bytes


class Lease(NamedTuple):
    """The right to act as the node, on a store that is at `head`."""

    token: int
    head: LogPosition
    #: The database's timeline. The lease ends with it, since a promoted replica may lack a later lease.
    timeline: str
    #: If confirmed commits may be missing from the log: a sentence that says why.
    loss_cause: str | None
