"""Shares a bounded resource among clients, so that none of them can lock out the others. It is protocol-neutral."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Final, Generic, TypeVar

from qmgr.api.metrics import MetricFamily, build_metric_family
from qmgr.api.reports import Problem
from qmgr.broker.context import StatusSource
from qmgr.broker.log import Log

#: An owner may hold this many times the unreserved capacity that it leaves free: two thirds if it is the only one.
OWNER_SHARE: Final = 2
#: Seconds for which `status` reports a rejection, and how many owners it reports.
REPORT_DURATION: Final = 60.0
MAX_REPORTED_OWNERS: Final = 10

C = TypeVar("C", bound=Hashable)


class Quota:
    """A capacity of which each owner may hold a share that shrinks as the capacity fills.

    The last `reserved` units go only to owners that hold at most `guaranteed`. So however many units the busy owners
    request, `reserved // guaranteed` other owners can still get theirs.
    """

    def __init__(self, resource: str, capacity: int, *, reserved: int, guaranteed: int) -> None:
        """`resource` names the unit in messages and metrics, in the plural."""
        self.resource = resource
        self.capacity = capacity
        self.total = 0
        self._reserved = reserved
        self._guaranteed = guaranteed
        self._usage: dict[str, int] = {}

    def get_usage(self, owner: str) -> int:
        return self._usage.get(owner, 0)

    def try_acquire(self, owner: str, amount: int = 1) -> bool:
        """Charge `amount` to `owner` if its share allows that, and return whether it did."""
        usage, free_count = self.get_usage(owner) + amount, self.capacity - self.total - amount
        if free_count < 0 or usage > max(self._guaranteed, OWNER_SHARE * (free_count - self._reserved)):
            return False
        self._usage[owner] = usage
        self.total += amount
        return True

    def release(self, owner: str, amount: int = 1) -> None:
        """Return `amount`, which `owner` has acquired, to the quota."""
        self.total -= amount
        self._usage[owner] -= amount
        if not self._usage[owner]:
            del self._usage[owner]


class QuotaMonitor(StatusSource):
    """Reports the rejections by a node's quotas in the log, in `status` and as a metric."""

    def __init__(self, log: Log, get_time: Callable[[], float]) -> None:
        self._log = log
        self._get_time = get_time
        self._rejection_counts: Counter[str] = Counter()
        #: The time and the reason of each owner's latest rejection, oldest first.
        self._latest_rejections: dict[str, tuple[float, str]] = {}

    def record_rejection(self, quota: Quota, owner: str) -> str:
        """Record that `quota` rejected `owner`, and return the reason as a sentence."""
        reason = (
            f"The quota of {quota.resource} for {owner} is exhausted: it holds {quota.get_usage(owner):,}, "
            f"and all clients together hold {quota.total:,} of {quota.capacity:,}."
        )
        self._rejection_counts[quota.resource] += 1
        self._latest_rejections.pop(owner, None)
        self._latest_rejections[owner] = self._get_time(), reason
        if len(self._latest_rejections) > MAX_REPORTED_OWNERS:
            del self._latest_rejections[next(iter(self._latest_rejections))]
        self._log.log_rate_limited("quota exceeded", owner, who=owner, reason=reason)
        return reason

    def get_problems(self) -> Iterator[Problem]:
        for rejected_at, reason in self._latest_rejections.values():
            if self._get_time() - rejected_at < REPORT_DURATION:
                yield Problem("quota", f"{reason} Reduce that client's concurrency, or stop it.")

    def get_metrics(self) -> Iterator[MetricFamily]:
        rows = [({"resource": resource}, count) for resource, count in self._rejection_counts.items()]
        yield build_metric_family(
            "qmgr_quota_rejections_total", "Connections and requests that a quota rejected.", rows
        )


class EvictionPool(Generic[C]):
    """The connections that a full listener may close: idle ones, and those that have not authenticated.

    The victim is the oldest connection of the owner that has the most, so a flood displaces only itself.
    """

    def __init__(self, unauthenticated_allowance: int) -> None:
        """While more than `unauthenticated_allowance` connections are unauthenticated, only those are evicted."""
        self._allowance = unauthenticated_allowance
        self._groups: dict[tuple[bool, str], dict[C, None]] = {}
        self._keys: dict[C, tuple[bool, str]] = {}

    def __iter__(self) -> Iterator[C]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, connection: C, owner: str, *, authenticated: bool) -> None:
        """Make `connection` the newest of `owner`, which is a remote host if it has not authenticated."""
        self.discard(connection)
        key = self._keys[connection] = authenticated, owner
        self._groups.setdefault(key, {})[connection] = None

    def discard(self, connection: C) -> None:
        key = self._keys.pop(connection, None)
        if key is not None:
            del self._groups[key][connection]
            if not self._groups[key]:
                del self._groups[key]

    def select_victim(self) -> C | None:
        """Return the connection to close, or None if the pool is empty."""
        unauthenticated_groups = [group for (authenticated, _), group in self._groups.items() if not authenticated]
        authenticated_groups = [group for (authenticated, _), group in self._groups.items() if authenticated]
        is_over_allowance = sum(map(len, unauthenticated_groups)) > self._allowance
        groups = unauthenticated_groups if is_over_allowance or not authenticated_groups else authenticated_groups
        return next(iter(max(groups, key=len))) if groups else None
