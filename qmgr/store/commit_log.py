"""The replicated log, as a store sees it. Each commit is appended to the log before it is written to the local disk.

A store is therefore never ahead of the log, unless the log has lost commits or the store has run without it.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from qmgr.store.errors import ReopenRequired
from qmgr.store.journal import Change


class LogPosition(NamedTuple):
    """The state of a store after one commit. Commit numbers repeat between diverged stores, and run ids do not."""

    number: int
    run: int


class LeaseEnded(ReopenRequired):
    """The instance may no longer act as the node. It closes its store, and continues as a standby."""


class CommitLog(Protocol):
    """The log of an instance that holds its node's lease."""

    #: The maximum seconds between two commits, since each one renews the lease.
    renewal_interval: float

    def submit_commit(self, position: LogPosition, changes: list[Change]) -> Callable[[], None]:
        """Queue the commit that leads to `position`, and return a function that blocks until it is in the log.

        That function may run on any thread. If it raises `LeaseEnded`, so does that of every later commit.
        """

    def is_output_allowed(self) -> bool:
        """Return whether no other instance can have taken the lease yet. If not, output must wait for a new commit."""
