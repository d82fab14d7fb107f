"""A commit may block the event loop only while the disk is known to be fast."""

import pytest

from qmgr.server.commit_threads import MAX_INLINE_INTERVAL, SLOW_COMMIT_COUNT, STALL_BACKOFF, InlinePolicy

FAST_DURATION, SLOW_DURATION, STALLED_DURATION = 0.0002, 0.005, 5.0


@pytest.mark.parametrize(
    ("durations", "idle_seconds", "is_allowed"),
    [
        ([], 0, False),
        ([SLOW_DURATION], 0, False),
        ([FAST_DURATION], 0, True),
        ([FAST_DURATION], 2 * MAX_INLINE_INTERVAL, False),
        ([FAST_DURATION] + [SLOW_DURATION] * (SLOW_COMMIT_COUNT - 1), 0, True),
        ([FAST_DURATION] + [SLOW_DURATION] * SLOW_COMMIT_COUNT, 0, False),
        ([SLOW_DURATION] * 100 + [FAST_DURATION], 0, True),
        ([FAST_DURATION, STALLED_DURATION] + [FAST_DURATION] * 100, 0, False),
        ([STALLED_DURATION] + [SLOW_DURATION] * int(STALL_BACKOFF / SLOW_DURATION + 1) + [FAST_DURATION], 0, True),
    ],
)
def test_inline_commit_follows_recent_durations(durations, idle_seconds, is_allowed):
    policy, now = InlinePolicy(), 0.0
    for duration in durations:
        policy.record_commit(now, now + duration)
        now += duration
    assert policy.is_inline_allowed(now + idle_seconds) == is_allowed
