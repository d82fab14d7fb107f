"""The quotas that the tokens of one HTTP server share."""

from contextlib import ExitStack
from weakref import WeakKeyDictionary

import trio

from qmgr.errors import QuotaExceeded
from qmgr.protocols.http import limits
from qmgr.server.authentication import Identity
from qmgr.server.quotas import Quota, QuotaMonitor


class TokenQuotas:
    """Bounds each token's concurrent requests, long polls, buffered bytes and large transfers."""

    def __init__(self, monitor: QuotaMonitor) -> None:
        self._monitor = monitor
        request_capacity = limits.MAX_CONNECTIONS - limits.UNAUTHENTICATED_CONNECTIONS
        self.requests = Quota("HTTP requests", request_capacity, reserved=256, guaranteed=8)
        #: Smaller than `requests`, so that a token that has exhausted its long polls can still put and settle.
        self.long_polls = Quota("HTTP long polls", request_capacity - 128, reserved=256, guaranteed=4)
        self.buffered_bytes = Quota(
            "buffered HTTP request bytes",
            limits.MAX_BUFFERED_BYTES,
            reserved=64 << 20,
            guaranteed=limits.MAX_JSON_BYTES,
        )
        self._large_bodies = Quota(
            "large HTTP bodies", 2 * limits.LARGE_BODY_PERMITS, reserved=limits.LARGE_BODY_PERMITS, guaranteed=1
        )
        self._large_body_waiters = trio.lowlevel.ParkingLot()
        self._permits_by_identity: WeakKeyDictionary[Identity, trio.Semaphore] = WeakKeyDictionary()

    def acquire(self, quota: Quota, identity: Identity, amount: int = 1) -> None:
        """Charge `amount` of `quota` to `identity`, or raise `QuotaExceeded`."""
        if not quota.try_acquire(identity.session.principal, amount):
            reason = self._monitor.record_rejection(quota, identity.session.principal)
            raise QuotaExceeded(f"{reason} Retry when one of its requests has finished.")

    def acquire_permit(self, quota: Quota, identity: Identity, cleanup: ExitStack) -> None:
        """Acquire one unit of `quota` until `cleanup` unwinds."""
        self.acquire(quota, identity)
        cleanup.callback(quota.release, identity.session.principal)

    async def acquire_large_body_permit(self, identity: Identity, cleanup: ExitStack) -> None:
        """Wait for a permit to transfer a large body, and hold it until `cleanup` unwinds."""
        permits = self._permits_by_identity.setdefault(identity, trio.Semaphore(limits.LARGE_BODY_PERMITS_PER_TOKEN))
        await permits.acquire()
        cleanup.callback(permits.release)
        while not self._large_bodies.try_acquire(identity.session.principal):
            await self._large_body_waiters.park()
        cleanup.callback(self._large_body_waiters.unpark_all)
        cleanup.callback(self._large_bodies.release, identity.session.principal)
