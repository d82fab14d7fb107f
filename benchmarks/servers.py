"""Starts and stops server processes on loopback, allocates their ports, and polls for conditions."""

import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 60.0

# Below the ephemeral port range, where an outgoing connection could take a port while its server is starting.
_PORTS = iter(random.sample(range(10_000, 20_000), 10_000))


def find_free_port() -> int:
    """Return a free loopback port that this process has not returned before."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise BenchmarkError(f"No port is free on {HOST}.")


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit, for this process and its future children."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def is_listening(port: int) -> bool:
    """Return whether the loopback port `port` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def wait_until(condition: Callable[[], object], description: str, *, interval: float = 0.01) -> None:
    """Poll `condition` every `interval` seconds. On timeout, raise a `BenchmarkError` that includes `description`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Timed out after {TIMEOUT_SECONDS:.0f} s waiting for {description}.")
        time.sleep(interval)


def run_subprocess(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    """Run `command` with `env` added to the environment and return its stdout. Raises `BenchmarkError` if it fails."""
    process = subprocess.run(command, env=os.environ | dict(env or {}), capture_output=True, text=True, check=False)
    if process.returncode:
        raise BenchmarkError(f"{Path(command[0]).name} failed:\n{(process.stdout + process.stderr)[-2000:]}")
    return process.stdout


class Server:
    """A process group whose output is appended to `log_file`. The creator must call `kill`."""

    def __init__(self, command: Sequence[str | Path], log_file: Path, env: Mapping[str, str] | None = None) -> None:
        self._log_file = log_file
        with log_file.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                cwd=log_file.parent,
                env=os.environ | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Poll `is_ready` until it is true. Raises `BenchmarkError` on timeout or if the process exits."""

        def check_ready() -> object:
            self.require_running()
            return is_ready()

        wait_until(check_ready, f"{self._log_file.stem} to start")

    def require_running(self) -> None:
        """Raise `BenchmarkError` with the end of the log if the process has exited. A negative status is a signal."""
        status = self._process.poll()
        if status is not None:
            log_tail = self._log_file.read_text(errors="replace")[-8000:]
            raise BenchmarkError(f"{self._log_file.stem} exited with status {status}:\n{log_tail}")

    def stop(self) -> None:
        """Send SIGTERM to the process group and wait for the process to exit."""
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to the process group and wait for the process to exit."""
        self._send_signal(signal.SIGKILL)

    def freeze(self) -> None:
        """Send SIGSTOP to the process group. Its connections stay open, as after the loss of its machine."""
        os.killpg(self.pid, signal.SIGSTOP)

    def _send_signal(self, signal_number: signal.Signals) -> None:
        if self._process.poll() is None:
            os.killpg(self.pid, signal_number)
            self._process.wait(TIMEOUT_SECONDS)
