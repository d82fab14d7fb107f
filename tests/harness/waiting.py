"""Waits for conditions, and repeats actions in the background."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def wait_until(condition, description=None, timeout=40):
    """Wait for `condition()` to be true, and return its value. `description` is text, or a function that returns it."""
    deadline, interval = time.monotonic() + timeout, 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(
                f"timed out waiting: {description() if callable(description) else description or condition}"
            )
        time.sleep(interval)
        interval = min(interval * 1.5, 0.05)
    return value


@contextmanager
def repeat_in_background(action, interval):
    """Call `action()` repeatedly in a thread until the block ends, and then raise any exception that it raised."""
    stop_requested = threading.Event()

    def repeat_action():
        while not stop_requested.wait(interval):
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat_action)
        try:
            yield
        finally:
            stop_requested.set()
        future.result()
