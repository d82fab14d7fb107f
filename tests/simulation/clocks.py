"""A machine's clocks, as its kernel reports them. `scheduler.now` is the true time."""

import math

from qmgr_channels.wire import TimeInterval

EPOCH = 1_800_000_000.0


class Clocks:
    """The monotonic and wall clocks of one machine, with its boot id and synchronization state."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        #: How many seconds the wall clock is ahead.
        self.skew = 0.0
        #: The highest value that `skew` has had.
        self.max_skew = 0.0
        self.has_time_service = False
        self.is_synchronized = False
        self.reboot()

    @property
    def is_suspended(self):
        return self._suspended_at is not None

    def reboot(self):
        """Start a new boot. A time service needs a few seconds to synchronize the clock again."""
        random = self._scheduler.random
        self.boot_id = random.getrandbits(62) + 1
        self._booted_at = self._scheduler.now - random.uniform(0, 1000)
        self._suspended_seconds, self._suspended_at = 0.0, None
        self.is_synchronized = False
        if self.has_time_service:
            self._scheduler.call_later(random.expovariate(0.3), self.synchronize)

    def start_time_service(self):
        self.has_time_service = True
        self.synchronize()

    def synchronize(self):
        self.skew, self.is_synchronized = 0.0, True

    def step_wall_clock(self, seconds):
        """Step the wall clock by `seconds`, after which the kernel no longer reports it as synchronized."""
        self.skew = max(self.skew + seconds, -EPOCH)
        self.max_skew = max(self.max_skew, self.skew)
        self.is_synchronized = False

    def suspend(self):
        if not self.is_suspended:
            self._suspended_at = self._scheduler.now

    def resume(self):
        self._suspended_seconds, self._suspended_at = self.get_suspended_seconds(), None

    def get_suspended_seconds(self):
        return self._suspended_seconds + (self._scheduler.now - self._suspended_at if self.is_suspended else 0.0)

    def get_monotonic_time(self):
        return self._scheduler.now - self._booted_at - self.get_suspended_seconds()

    def get_wall_time(self):
        return EPOCH + self._scheduler.now + self.skew

    def get_synchronized_time(self):
        now = self.get_wall_time() * 1000
        return TimeInterval(math.floor(now) - 2, math.ceil(now) + 2) if self.is_synchronized else None
