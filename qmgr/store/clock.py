"""Keeps the node's own time scales, in milliseconds. Changes to the wall clock do not affect them.

Deadlines are stored in *elapsed time*, which counts only measured intervals: running time, suspends,
and downtime within one boot, which `CLOCK_BOOTTIME` measures. Downtime across a boot can be measured only by comparing
a confirmed time from before it with one from after it. The kernel's time synchronization or a peer supplies those.

The second reading may come long after the start, when newer messages have been stored that the downtime must not age.
So elapsed time does not jump. The downtime becomes a `DowntimeCredit`, which applies to the messages stored before
it. An entry's `stored_at`, `deadline` and retry time are all in its *message time*: elapsed time plus its credits.
"""

from bisect import bisect_left
from copy import deepcopy
from datetime import UTC, datetime
from typing import Final

from qmgr.store.database import Database
from qmgr.store.environment import Environment
from qmgr.store.key_value import KeyValueTable
from qmgr.store.meta import DowntimeCredit, Meta, TimeReference, UnmeasuredDowntime
from qmgr.store.records import Entry
from qmgr_channels.wire import MAX_TIME, TimeInterval

#: The running time for which messages are withheld while the node waits for a confirmed time.
CONFIRMATION_TIMEOUT: Final = 300_000
#: The machine's oscillator is assumed to drift by at most one part in this many.
DRIFT_DIVISOR: Final = 10_000
MAX_CREDITS: Final = 1000
CREDITS_NAMESPACE: Final = "clock"
CREDITS_NAME: Final = "credits"


def to_datetime(wall_time: float) -> datetime:
    """Convert `wall_time`, in Unix milliseconds, to a datetime in UTC."""
    return datetime.fromtimestamp(int(wall_time) / 1000, UTC)


class Clock:
    """Reads running time, elapsed time and message time, and converts them to timer deadlines and dates."""

    def __init__(self, meta: Meta, environment: Environment, db: Database | None = None) -> None:
        """Continue from `meta`, and keep it up to date. `db` stores the credits; without it they are not kept."""
        self._meta = meta
        self._read_monotonic_time = environment.read_monotonic_time
        self._read_wall_time = environment.read_wall_time
        self._read_suspended = environment.read_suspended_seconds
        self._suspended_seconds = 0.0
        self._credit_table = db and KeyValueTable(db, CREDITS_NAMESPACE, list[DowntimeCredit])
        self._set_credits((self._credit_table and self._credit_table.get(CREDITS_NAME)) or [])
        self._running_offset = meta.running_time - self._read_monotonic_time() * 1000
        boot_id, boot_time = environment.read_boot_id(), self._get_boot_time()
        if not boot_id or boot_id != meta.boot_id or boot_time + meta.boot_offset < meta.elapsed_time:
            # A new store has no earlier boot. Format 1 recorded none, and an upgrade is no evidence of a reboot.
            has_earlier_boot = bool(meta.commit_number and (meta.boot_id or meta.boot_offset))
            meta.boot_id, meta.boot_offset = boot_id, meta.elapsed_time + 1 - boot_time
            if has_earlier_boot:
                self._record_unmeasured_downtime()

    @classmethod
    def from_stopped_store(
        cls, meta: Meta, credits: list[DowntimeCredit], environment: Environment, now: TimeInterval | None
    ) -> "Clock":
        """Return the clock that a stopped store would have if it were opened now. Nothing is written.

        `credits` is its value `CREDITS_NAME` in `CREDITS_NAMESPACE`, and `now` is a confirmed time, if any.
        """
        clock = cls(deepcopy(meta), environment)
        clock._set_credits(credits)
        if now:
            clock.confirm_time(now, from_kernel=False)
        return clock

    def get_running_time(self) -> int:
        """Return the total time for which the node has run, excluding suspends. History expires by this time."""
        return int(self._read_monotonic_time() * 1000 + self._running_offset)

    def get_elapsed_time(self) -> int:
        """Return running time plus suspends and downtime within one boot. This is the message time of a new message."""
        return self._get_boot_time() + self._meta.boot_offset

    def get_wall_time(self) -> int:
        """Return the Unix time in milliseconds. Use it only for display and timestamps, never for deadlines."""
        return int(self._read_wall_time() * 1000)

    def get_trusted_time(self) -> int:
        """Return the Unix time in milliseconds against which delivery times are compared.

        It is the wall clock's, unless a confirmed time contradicts that. It is then the earliest possible time, as it
        is while the node waits for a confirmation after a reboot.
        """
        wall_time, bounds = self.get_wall_time(), self._extrapolate_reference()
        if bounds is None:
            return wall_time
        is_too_late = self.get_remaining_wait() > 0 if self._meta.unmeasured_downtime else wall_time > bounds.latest
        return bounds.earliest if is_too_late else max(wall_time, bounds.earliest)

    def get_suspended_seconds(self) -> float:
        """Return how long the machine has been suspended since it booted. Timers do not count that time."""
        self._suspended_seconds = max(self._suspended_seconds, self._read_suspended())
        return self._suspended_seconds

    def get_credit(self, stored_at: int) -> int:
        """Return the measured downtime, across boots, since a message was stored at `stored_at`."""
        return self._credit_totals[bisect_left(self._credit_times, stored_at)]

    def get_message_time(self, entry: Entry) -> int:
        """Return the current time on the scale of the entry's `stored_at`, `deadline` and retry time."""
        return self.get_elapsed_time() + self.get_credit(entry.stored_at)

    def get_age_seconds(self, stored_at: int) -> float:
        """Return the age of a message, without downtime that has not been measured."""
        return (self.get_elapsed_time() + self.get_credit(stored_at) - stored_at) / 1000

    def get_ttl_and_age(self, entry: Entry) -> tuple[int | None, int | None]:
        """Return the entry's expiry for another store, as `TransferHeader.ttl` and `TransferHeader.age`."""
        if entry.ttl_base is not None:
            return None, max(self.get_message_time(entry) - entry.ttl_base, 0)
        return max(entry.deadline - self.get_message_time(entry), 0) if entry.deadline else None, None

    def get_schedule_age(self, entry: Entry) -> int | None:
        """Return the `TransferHeader.schedule_age` of the entry, for another store."""
        return max(self.get_message_time(entry) - entry.schedule.put_at, 0) if entry.schedule else None

    def is_expired(self, entry: Entry) -> bool:
        """Return whether the entry's messages share one deadline, and it has certainly passed."""
        return entry.deadline != 0 and entry.ttl_base is None and entry.deadline <= self.get_message_time(entry)

    def is_withheld(self, entry: Entry) -> bool:
        """Return whether messages of the entry may have expired in downtime. See `MessageDeadlines`."""
        downtime = self._meta.unmeasured_downtime
        if downtime is None or not entry.has_expiry or entry.stored_at > downtime.first_at:
            return False
        return self.get_remaining_wait() > 0 and not self.is_expired(entry)

    def has_unmeasured_downtime(self) -> bool:
        """Return whether the machine has rebooted since the time was last confirmed."""
        return self._meta.unmeasured_downtime is not None

    def has_unmeasured_expiry(self, entry: Entry) -> bool:
        """Return whether the entry has a deadline and has been through downtime that is not measured yet."""
        downtime = self._meta.unmeasured_downtime
        return downtime is not None and entry.has_expiry and entry.stored_at <= downtime.last_at

    def get_due_time(self, entry: Entry) -> int:
        """Return the elapsed time before which a retry must not be delivered. A confirmation can make it earlier."""
        due_time = (entry.delivery_state.due_at if entry.delivery_state else 0) - self.get_credit(entry.stored_at)
        return (
            max(due_time, self.get_elapsed_time() + self.get_remaining_wait()) if self.is_withheld(entry) else due_time
        )

    def get_remaining_wait(self) -> int:
        """Return for how much more running time messages are withheld, unless the time is confirmed first."""
        downtime = self._meta.unmeasured_downtime
        # Without a reference from before the downtime, no confirmation could measure it.
        if downtime is None or self._meta.time_reference is None:
            return 0
        return max(downtime.wait_until - self.get_running_time(), 0)

    def get_confirmed_time(self) -> TimeInterval | None:
        """Return the bounds of the current time, or None if it has not been confirmed since the machine booted."""
        return None if self._meta.unmeasured_downtime else self._extrapolate_reference()

    def confirm_time(self, now: TimeInterval, *, from_kernel: bool) -> None:
        """Accept `now` as the bounds of the current time, and measure the downtime that was waiting for it.

        A peer's reading replaces a confirmed time only if it is more precise. Each hop widens an interval, so a
        reading that came from this node never does.
        """
        meta, estimate = self._meta, self._extrapolate_reference()
        if meta.unmeasured_downtime:
            # How the total divides among several boots is unknown, so only messages stored before them all are
            # credited.
            if estimate and now.earliest > estimate.latest:
                self._add_credit(DowntimeCredit(meta.unmeasured_downtime.first_at, now.earliest - estimate.latest))
            meta.unmeasured_downtime = None
        elif estimate and not from_kernel and now.latest - now.earliest >= estimate.latest - estimate.earliest:
            return
        meta.time_reference = TimeReference(self.get_elapsed_time(), now.earliest, now.latest)

    def to_monotonic(self, elapsed_time: int) -> float:
        """Convert `elapsed_time` to a monotonic timer deadline in seconds, assuming no further suspend."""
        return (elapsed_time + 0.5 - self._meta.boot_offset) / 1000 - self.get_suspended_seconds()

    def elapsed_to_datetime(self, elapsed_time: int, stored_at: int | None = None) -> datetime:
        """Convert the message time `elapsed_time` to a datetime. For a deadline or retry time, pass `stored_at`."""
        credit = self.get_credit(elapsed_time if stored_at is None else stored_at)
        return self.monotonic_to_datetime(self.to_monotonic(elapsed_time - credit))

    def monotonic_to_datetime(self, seconds: float) -> datetime:
        """Convert the monotonic time `seconds` to a datetime."""
        # Rounding the offset between the clocks makes repeated conversions of one instant return the same result.
        return to_datetime((seconds + round(self._read_wall_time() - self._read_monotonic_time(), 2)) * 1000)

    def update_meta_times(self, meta: Meta) -> None:
        """Set the running, elapsed and wall time of `meta` to their current values."""
        meta.running_time, meta.elapsed_time, meta.wall_time = (
            self.get_running_time(),
            self.get_elapsed_time(),
            self.get_wall_time(),
        )

    def _get_boot_time(self) -> int:
        return int((self._read_monotonic_time() + self.get_suspended_seconds()) * 1000)

    def _record_unmeasured_downtime(self) -> None:
        meta = self._meta
        if meta.unmeasured_downtime:
            meta.unmeasured_downtime.last_at = meta.elapsed_time
        else:
            meta.unmeasured_downtime = UnmeasuredDowntime(
                meta.elapsed_time, meta.elapsed_time, meta.running_time + CONFIRMATION_TIMEOUT
            )

    def _extrapolate_reference(self) -> TimeInterval | None:
        """Return the current time as it would be if there had been no unmeasured downtime."""
        reference = self._meta.time_reference
        if reference is None:
            return None
        age = self.get_elapsed_time() - reference.elapsed
        drift = age // DRIFT_DIVISOR
        earliest_time, latest_time = reference.earliest + age - drift, reference.latest + age + drift
        return TimeInterval(min(earliest_time, MAX_TIME), min(latest_time, MAX_TIME))

    def _add_credit(self, credit: DowntimeCredit) -> None:
        credits = [*self._credits, credit]
        if len(credits) > MAX_CREDITS:
            # Messages stored between the two oldest lose a credit, so they expire late and never early.
            credits[:2] = [DowntimeCredit(credits[0].stored_until, credits[0].duration + credits[1].duration)]
        if self._credit_table:
            self._credit_table.put(CREDITS_NAME, credits)
        self._set_credits(credits)

    def _set_credits(self, credits: list[DowntimeCredit]) -> None:
        self._credits = credits
        self._credit_times = [credit.stored_until for credit in credits]
        #: At each index, the sum of that credit and all later ones.
        self._credit_totals = [0]
        for credit in reversed(credits):
            self._credit_totals.append(self._credit_totals[-1] + credit.duration)
        self._credit_totals.reverse()
