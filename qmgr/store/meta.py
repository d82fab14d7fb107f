"""The record that identifies a store and holds its commit number and clock state."""

from typing import Final

from qmgr.store.records import Record

FORMAT: Final = 2


class TimeReference(Record):
    """A confirmed time: at `elapsed`, the Unix time in milliseconds was between `earliest` and `latest`."""

    elapsed: int
    earliest: int
    latest: int


class UnmeasuredDowntime(Record):
    """The reboots since the time was last confirmed, whose duration is not yet known."""

    #: The elapsed time of the last commit before the first of them, and before the last.
    first_at: int
    last_at: int
    #: The running time at which withheld messages are released without a confirmation.
    wait_until: int


class DowntimeCredit(Record):
    """Measured downtime. It ages the messages that were stored no later than the elapsed time `stored_until`."""

    stored_until: int
    duration: int


class Meta(Record):
    """The root record of a store, which every commit writes. Times are in milliseconds, as `clock` defines them."""

    node: str
    store_id: int
    commit_number: int = 0
    #: A random id for each run of the daemon.
    run_id: int = 0
    running_time: int = 0
    elapsed_time: int = 0
    wall_time: int = 0
    #: The last result of `Store.allocate_number`.
    last_number: int = 0
    #: New batch ids, until there are enough for an `IdBucket`, and the running time at which the last was added.
    open_bucket: list[bytes] = []
    open_bucket_at: int = 0
    #: The boot of the machine in which this was written, and elapsed time minus that boot's `CLOCK_BOOTTIME`.
    boot_id: int = 0
    boot_offset: int = 0
    time_reference: TimeReference | None = None
    unmeasured_downtime: UnmeasuredDowntime | None = None
