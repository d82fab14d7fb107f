"""How connections share the time slice of a loop iteration. Each step takes a quarter of one, on a virtual clock."""

import pytest

from qmgr_channels.input_scheduler import SMALL_READ_SIZE, TIME_SLICE, InputBacklog, InputScheduler
from qmgr_channels.timers import Timers

LARGE_READ_SIZE = SMALL_READ_SIZE + 1


class FakeEventLoop:
    def __init__(self):
        self.now = 0.0
        self.timers = Timers(lambda: self.now)
        self.scheduler = InputScheduler(self.timers)
        self.handled_items = []

    def submit_items(self, items, size_bytes, backlog=None):
        def iter_steps():
            for item in items:
                self.now += TIME_SLICE / 4 * 1.01
                self.handled_items.append(item)
                yield False

        backlog = backlog or InputBacklog(self.scheduler)
        backlog.submit_steps(iter_steps(), size_bytes)
        return backlog

    def finish_iteration(self):
        """Return the items that this iteration has handled."""
        self.timers.run_due_timers()
        handled_items, self.handled_items = "".join(self.handled_items), []
        return handled_items


@pytest.fixture
def loop():
    return FakeEventLoop()


def test_input_that_fits_the_slice_is_handled_at_once(loop):
    assert not loop.submit_items("abc", LARGE_READ_SIZE).is_backlogged
    assert loop.handled_items == ["a", "b", "c"]


def test_remaining_input_and_callbacks_run_in_order_in_later_iterations(loop):
    backlog = loop.submit_items("abcdef", LARGE_READ_SIZE)
    loop.submit_items("gh", 1, backlog)
    backlog.call_when_drained(lambda: loop.handled_items.append("!"))
    assert [loop.finish_iteration() for _ in range(4)] == ["abcd", "efgh", "!", ""]
    assert not backlog.is_backlogged


def test_backlogged_connections_alternate(loop):
    for name in "abc":
        loop.submit_items(name * 100, LARGE_READ_SIZE)
    slices = [loop.finish_iteration() for _ in range(7)]
    assert slices == ["aaaa", "aaaa", "bbbb", "cccc", "aaaa", "bbbb", "cccc"]


def test_small_read_does_not_wait_for_backlogged_connections(loop):
    for name in "abc":
        loop.submit_items(name * 100, LARGE_READ_SIZE)
    loop.submit_items("s", 1)
    assert loop.finish_iteration() == "aaaas"


def test_many_small_reads_do_not_starve_a_large_one(loop):
    for _ in range(100):
        loop.submit_items("s", 1)
    loop.submit_items("L", LARGE_READ_SIZE)
    assert "L" in loop.finish_iteration() + loop.finish_iteration()


def test_step_that_must_wait_is_polled_once_in_each_iteration(loop):
    def iter_steps():
        while True:
            loop.handled_items.append("w")
            yield True

    InputBacklog(loop.scheduler).submit_steps(iter_steps(), 1)
    loop.finish_iteration()
    assert [loop.finish_iteration() for _ in range(2)] == ["w", "w"]
