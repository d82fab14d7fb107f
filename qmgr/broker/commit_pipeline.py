"""Decides when a commit begins, and holds all output until the commit that it depends on is durable.

The broker continues to run while commits are pending. Output may depend on anything that had been written when it was
produced, so it is tagged with the commit that contains those writes, even if its request changed nothing. Commits
become durable in order, and output is released in order.

A commit begins at once if none is pending. Otherwise it lingers for a fraction of a commit's duration. So on a slow
disk a few syncs overlap at even intervals, and a caller waits for little more than one of them.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from qmgr.store.commit_log import CommitLog
from qmgr.store.commits import MAX_PENDING_COMMITS, Commit
from qmgr.store.store import Store
from qmgr_channels.output_buffer import OutputBuffers, SealedOutput
from qmgr_channels.timers import Timer, Timers

#: A checkpoint follows a write once no commit has begun for this many seconds. So a deferred sync waits no longer.
CHECKPOINT_DELAY: Final = 0.5
#: A checkpoint delays the messages that arrive during it, so commits postpone it, to at most this many seconds.
MAX_CHECKPOINT_DELAY: Final = 5.0
#: Seconds between the commits of an idle node, which persist its clocks.
IDLE_COMMIT_INTERVAL: Final = 60.0
#: The broker takes no input while this much output waits for pending commits.
MAX_HELD_BYTES: Final = 32 << 20
#: A commit that overlaps another begins at least this many seconds after it, since each one costs CPU time.
MIN_LINGER: Final = 0.001
#: The weight of the latest commit in the average duration.
_SMOOTHING: Final = 1 / 8

Callback = Callable[[], object]


class _HeldOutput(NamedTuple):
    commit_number: int
    output: SealedOutput
    callbacks: list[Callback]


class CommitPipeline:
    """The commits of one broker that have begun, and the output that waits for them."""

    def __init__(
        self,
        store: Store,
        timers: Timers,
        output_buffers: OutputBuffers,
        flush_state: Callable[[], None],
        record_commit: Callable[[float], None],
    ) -> None:
        """`flush_state` writes in-memory state before a commit. `record_commit` gets each durable one's duration."""
        self._store = store
        self._db = store.db
        self._pending_commits = store.db.pending_commits
        self._now = timers.now
        self._output_buffers = output_buffers
        self._flush_state = flush_state
        self._record_commit = record_commit
        self._held_outputs: deque[_HeldOutput] = deque()
        #: The callbacks that are not yet tagged with a commit number.
        self.callbacks: list[Callback] = []
        self._average_duration = 0.0
        self._is_checkpoint_due = False
        self._last_commit_at = -math.inf
        #: The latest time for the next checkpoint. It is infinite until a commit has postponed that checkpoint.
        self._checkpoint_deadline = math.inf
        self._checkpoint_timer = Timer(timers, self._request_checkpoint)
        self._checkpoint_timer.schedule_after(IDLE_COMMIT_INTERVAL)

    @property
    def is_paused(self) -> bool:
        """Whether the broker must wait for a commit: a checkpoint has the transaction, or too much output is held."""
        pending_commits = self._pending_commits
        return bool(pending_commits) and (
            pending_commits[-1].is_checkpoint or self._output_buffers.held_bytes > MAX_HELD_BYTES
        )

    def get_pending_duration(self) -> float:
        """Return the seconds for which the oldest pending commit has run, or 0 if there is none."""
        return self._now() - self._pending_commits[0].started_at if self._pending_commits else 0.0

    def advance(self) -> float:
        """Begin a commit if one is due, tag the output, and release what is durable. Call it to end each iteration.

        Returns the monotonic time at which to call again, unless a commit is done first.
        """
        db = self._db
        if db.commit_log and not db.needs_sync and self._is_renewal_due(db.commit_log):
            db.mark_dirty()
        is_checkpoint_due = self._is_checkpoint_due or db.is_checkpoint_overdue
        if is_checkpoint_due or (
            db.needs_sync and (not self._pending_commits or self._get_linger_deadline() <= self._now())
        ):
            self._flush_state()
            self._store.begin_commit(checkpoint=is_checkpoint_due)
            self._is_checkpoint_due = False
            self._postpone_checkpoint()
        if db.written_bytes != db.checkpointed_bytes:
            self._checkpoint_timer.schedule_no_later_than(self._now() + CHECKPOINT_DELAY)
        if not db.needs_sync:
            self._hold_output()
        self.complete_commits()
        if db.needs_sync:
            return self._get_linger_deadline()
        return self._get_renewal_deadline(db.commit_log) if db.commit_log else math.inf

    def complete_commits(self) -> None:
        """Complete the commits that are done, and release their output. Raises `StoreFailed` if one has failed."""
        if self._pending_commits and self._pending_commits[0].is_done:
            self._record_commits(self._store.complete_commits())
        held_outputs, durable_number = self._held_outputs, self._store.durable_commit.number
        while held_outputs and held_outputs[0].commit_number <= durable_number:
            _, output, callbacks = held_outputs.popleft()
            self._output_buffers.release(output)
            for callback in callbacks:
                callback()

    def commit(self, *, checkpoint: bool) -> None:
        """Block until all writes are durable. The next `complete_commits` releases the output so far."""
        self._flush_state()
        self._record_commits(self._store.commit(checkpoint=checkpoint))
        self._postpone_checkpoint()
        self._hold_output()

    def _is_renewal_due(self, commit_log: CommitLog) -> bool:
        """Return whether the lease needs a commit. Output that follows one cannot come from a replaced instance."""
        has_output = bool(self._output_buffers.pending or self.callbacks)
        return (has_output and not commit_log.is_output_allowed()) or self._get_renewal_deadline(
            commit_log
        ) <= self._now()

    def _get_renewal_deadline(self, commit_log: CommitLog) -> float:
        return math.inf if self._pending_commits else self._last_commit_at + commit_log.renewal_interval

    def _get_linger_deadline(self) -> float:
        if not self._pending_commits:
            return -math.inf
        if len(self._pending_commits) >= MAX_PENDING_COMMITS or self._pending_commits[-1].is_checkpoint:
            return math.inf
        return self._pending_commits[-1].started_at + max(self._average_duration / MAX_PENDING_COMMITS, MIN_LINGER)

    def _hold_output(self) -> None:
        """Tag the new output with the last commit that has begun, which must contain every write that needs a sync."""
        if self._output_buffers.pending or self.callbacks:
            self._held_outputs.append(
                _HeldOutput(self._store.meta.commit_number, self._output_buffers.seal(), self.callbacks)
            )
            self.callbacks = []

    def _record_commits(self, commits: list[Commit]) -> None:
        now = self._now()
        for commit in commits:
            duration = now - commit.started_at
            if not commit.is_checkpoint:
                self._average_duration += (duration - self._average_duration) * _SMOOTHING
            self._record_commit(duration)

    def _request_checkpoint(self) -> None:
        now = self._now()
        self._checkpoint_deadline = min(self._checkpoint_deadline, now - CHECKPOINT_DELAY + MAX_CHECKPOINT_DELAY)
        due_at = min(self._last_commit_at + CHECKPOINT_DELAY, self._checkpoint_deadline)
        if now < due_at:
            self._checkpoint_timer.schedule_at(due_at)
        else:
            self._is_checkpoint_due = True

    def _postpone_checkpoint(self) -> None:
        """Record that a commit has begun, and restart the idle interval if it is a checkpoint."""
        self._last_commit_at = self._now()
        if self._db.written_bytes == self._db.checkpointed_bytes:
            self._checkpoint_deadline = math.inf
            self._checkpoint_timer.schedule_after(IDLE_COMMIT_INTERVAL)
