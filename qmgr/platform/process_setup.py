"""Sets up the command's process, in any state in which a container or a supervisor starts it."""

import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


def handle_early_termination() -> None:
    """If this process is the `qmgr` command, let SIGTERM end it from now on. Other programs are not affected.

    The kernel discards a signal for which PID 1 has no handler, unless the signal is blocked. So the container image
    starts the command with SIGTERM blocked, and one that arrived while Python started is delivered here.
    """
    is_command = sys.orig_argv[1:3] == ["-m", "qmgr"] or os.path.basename((sys.argv or [""])[0]) == "qmgr"
    if is_command and hasattr(signal, "pthread_sigmask"):
        if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _exit_on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> NoReturn:
    os._exit(128 + signal_number)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Run a block that creates only long-lived objects, such as imports. No later collection scans them either."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _ClosedInput(io.RawIOBase):
    """Standard input that was closed. Reading it is an error, since an empty result would be stored as a message."""

    name = "<stdin>"

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: object) -> NoReturn:
        raise OSError(errno.EBADF, "Standard input is closed. Give the input as an argument or a file")


def replace_closed_streams() -> None:
    """Open the null device on each closed standard descriptor, which a store's file or a socket would otherwise get.

    `sys.stdout` stays None if it was closed, so that a command can refuse to consume messages.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            # It is the lowest free descriptor.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_ClosedInput()))
    if sys.stderr is None:
        sys.stderr = open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
