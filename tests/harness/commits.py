"""Blocks the commits of a node that runs in the test's process, as a hung disk would."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import trio

from qmgr.server.commit_threads import InlinePolicy
from qmgr.store.commits import Commit

#: In seconds. A node that blocks its event loop on a commit fails the test after this timeout.
BLOCK_TIMEOUT = 20


@contextmanager
def block_commits():
    """Block each commit's thread until the context exits. Yields an event that the first blocked commit sets."""
    blocked_event, released_event, token, original_run = (
        trio.Event(),
        threading.Event(),
        trio.lowlevel.current_trio_token(),
        Commit.run,
    )

    def run_when_released(commit):
        token.run_sync_soon(blocked_event.set)
        if released_event.wait(BLOCK_TIMEOUT):
            original_run(commit)
        else:
            commit.error = TimeoutError("the event loop was blocked")

    with (
        patch.object(Commit, "run", run_when_released),
        patch.object(InlinePolicy, "is_inline_allowed", return_value=False),
    ):
        try:
            yield blocked_event
        finally:
            released_event.set()
