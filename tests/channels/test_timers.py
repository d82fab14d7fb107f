"""Background timers take turns when their steps are long, and delay no other timer."""

from qmgr_channels.timers import BACKGROUND_TIME_SLICE, BackgroundTimer, Timer, Timers


class Steps:
    """Timers on a virtual clock, whose callbacks record their names and take `step_seconds` each."""

    def __init__(self, step_seconds):
        self.time, self.step_seconds, self.names = 0.0, step_seconds, []
        self.timers = Timers(lambda: self.time)

    def start_timer(self, timer_type, name):
        def run_step():
            self.names.append(name)
            self.time += self.step_seconds
            timer.schedule_after(0)

        timer = timer_type(self.timers, run_step)
        timer.schedule_after(0)

    def run_iteration(self):
        self.names = []
        self.timers.run_due_timers()
        return self.names


def test_long_background_steps_take_turns():
    steps = Steps(2 * BACKGROUND_TIME_SLICE)
    for name in "abc":
        steps.start_timer(BackgroundTimer, name)
    steps.start_timer(Timer, "foreground")
    iterations = [steps.run_iteration() for _ in range(6)]
    assert [sorted(names) for names in iterations] == [[name, "foreground"] for name in "abcabc"]


def test_short_background_steps_share_an_iteration():
    steps = Steps(BACKGROUND_TIME_SLICE / 10)
    for name in "abc":
        steps.start_timer(BackgroundTimer, name)
    assert steps.run_iteration() == ["a", "b", "c"]
