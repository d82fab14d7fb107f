"""Shares `max_active_channels` among the sending ends.

Receiving ends use no slot, because two nodes that each waited for the other's slot would deadlock.
"""

from typing import Final, Protocol

from qmgr_channels.timers import Timer, Timers

#: Seconds for which a busy channel keeps its slot while another channel with work waits for one.
TIME_SLICE: Final = 3.0
REBALANCE_INTERVAL: Final = 0.1


class SlotUser(Protocol):
    """A channel that holds a slot or waits for one."""

    #: None unless its last attempt to connect failed.
    failing_since: float | None

    def has_work(self) -> bool:
        """Return whether it needs a connection."""

    def on_slot_granted(self) -> None:
        """Start using the slot."""

    def yield_slot(self, *, even_if_busy: bool) -> bool:
        """Start to release the slot if idle, or if `even_if_busy`. Returns whether it is being released."""


class SlotScheduler:
    """Grants up to `limit` slots, first to channels with work, and preempts their owners when no slot is free."""

    def __init__(self, timers: Timers) -> None:
        self.limit = 0
        self._get_time = timers.now
        #: When each owner was granted its slot.
        self._owners: dict[SlotUser, float] = {}
        self._waiting_channels: dict[SlotUser, None] = {}
        self._timer = Timer(timers, self._rebalance_slots)

    @property
    def used_count(self) -> int:
        return len(self._owners)

    def request_slot(self, channel: SlotUser) -> None:
        """Call `channel.on_slot_granted`, now or once a slot is available."""
        if not self._waiting_channels and len(self._owners) < self.limit and channel.failing_since is None:
            self._grant_slot(channel)
        else:
            self._waiting_channels[channel] = None
            self.schedule_rebalance()

    def release_slot(self, channel: SlotUser) -> None:
        """Free the slot of `channel`, or cancel its request."""
        self._waiting_channels.pop(channel, None)
        if self._owners.pop(channel, None) is not None:
            self.schedule_rebalance()

    def schedule_rebalance(self) -> None:
        """Reassign the slots in the next loop iteration, if a channel is waiting or `limit` is exceeded."""
        if self._waiting_channels or len(self._owners) > self.limit:
            self._timer.schedule_no_later_than(self._get_time())

    def _rebalance_slots(self) -> None:
        now = self._get_time()
        waiting_with_work = dict.fromkeys(channel for channel in self._waiting_channels if channel.has_work())
        # A retry to an unresponsive peer holds its slot until the timeout, so retries get only half of the slots.
        free_retry_slots = max(self.limit // 2, 1) - sum(owner.failing_since is not None for owner in self._owners)
        slot_deficit = max(len(self._owners) - self.limit, 0)
        for channel in waiting_with_work | self._waiting_channels:
            if channel.failing_since is not None:
                free_retry_slots -= 1
                if free_retry_slots < 0:
                    continue
            if len(self._owners) < self.limit:
                del self._waiting_channels[channel]
                self._grant_slot(channel)
            elif channel in waiting_with_work:
                slot_deficit += 1
        if slot_deficit:
            self._timer.schedule_no_later_than(now + REBALANCE_INTERVAL)
        for owner, granted_at in list(self._owners.items()):
            if slot_deficit and owner.yield_slot(even_if_busy=now - granted_at >= TIME_SLICE):
                slot_deficit -= 1

    def _grant_slot(self, channel: SlotUser) -> None:
        self._owners[channel] = self._get_time()
        channel.on_slot_granted()
