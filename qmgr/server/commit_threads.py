"""Runs a store's commits on threads, so that the event loop does not wait for the disk."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

from qmgr.store.commits import MAX_PENDING_COMMITS, Commit, CommitExecutor

T = TypeVar("T")

#: A journal commit that takes less than this many seconds is fast. Two thread switches would dominate the latency
#: of such a commit, so the next one runs on the caller's thread, if the limits below allow it.
FAST_DURATION: Final = 0.001
#: This many consecutive commits above `FAST_DURATION` indicate a slow disk. Fewer may have waited for the CPU.
SLOW_COMMIT_COUNT: Final = 4
#: After this many seconds without a commit, the disk may have become slow.
MAX_INLINE_INTERVAL: Final = 0.05
#: After a commit that has taken `STALL_DURATION` seconds, all run on threads for `STALL_BACKOFF` seconds.
STALL_DURATION: Final = 0.25
STALL_BACKOFF: Final = 60.0


class InlinePolicy:
    """Decides from the recent journal commits whether the next may block the event loop. Times are monotonic."""

    def __init__(self) -> None:
        self._slow_count = SLOW_COMMIT_COUNT
        self._last_commit_at = self._backoff_until = -math.inf

    def is_inline_allowed(self, now: float) -> bool:
        """Return whether a commit that starts at `now` is expected to be fast."""
        is_recent = now - self._last_commit_at < MAX_INLINE_INTERVAL
        return is_recent and self._slow_count < SLOW_COMMIT_COUNT and now >= self._backoff_until

    def record_commit(self, started_at: float, ended_at: float) -> None:
        """Record the times of a commit's write and sync."""
        self._last_commit_at = ended_at
        self._slow_count = 0 if ended_at - started_at < FAST_DURATION else self._slow_count + 1
        if ended_at - started_at >= STALL_DURATION:
            self._backoff_until = ended_at + STALL_BACKOFF


class CommitThreads(CommitExecutor):
    """One thread for checkpoints, and a pool for journal commits. A thread starts when it is first needed."""

    def __init__(self, wake: Callable[[], None], *, is_replicated: bool = False) -> None:
        """`wake` is called on a commit's thread once that commit is done. A replicated commit never runs inline."""
        self._is_replicated = is_replicated
        self._wake = wake
        self._writer_thread = ThreadPoolExecutor(1, "checkpoint")
        self._journal_threads = ThreadPoolExecutor(MAX_PENDING_COMMITS, "journal")
        self._commit_done = threading.Condition()
        self._running_count = 0
        self._policy = InlinePolicy()

    def start_commit(self, commit: Commit) -> None:
        needs_thread = commit.is_checkpoint or self._running_count or self._is_replicated
        if not needs_thread and self._policy.is_inline_allowed(time.monotonic()):
            self._run_and_measure(commit)
            commit.is_done = True
            return
        with self._commit_done:
            self._running_count += 1
        threads = self._writer_thread if commit.is_checkpoint else self._journal_threads
        threads.submit(self._run_on_thread, commit)

    def wait_for_commit(self, commit: Commit) -> None:
        with self._commit_done:
            self._commit_done.wait_for(lambda: commit.is_done)

    def call_on_writer_thread(self, function: Callable[[], T]) -> T:
        return self._writer_thread.submit(function).result()

    def close(self) -> None:
        """End the threads. The store must be closed first."""
        self._journal_threads.shutdown()
        self._writer_thread.shutdown()

    def _run_on_thread(self, commit: Commit) -> None:
        if commit.is_checkpoint:
            commit.run()
        else:
            self._run_and_measure(commit)
        with self._commit_done:
            commit.is_done = True
            self._running_count -= 1
            self._commit_done.notify_all()
        self._wake()

    def _run_and_measure(self, commit: Commit) -> None:
        started_at = time.monotonic()
        commit.run()
        self._policy.record_commit(started_at, time.monotonic())
