"""The demo's temporary directory and daemons."""

import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, TypeVar

import click

from qmgr.client.local_connection import LocalConnection
from qmgr.client.sync import Client
from qmgr.errors import InUse, NodeNotRunning, QmgrError, TimedOut

T = TypeVar("T")
WAIT_TIMEOUT: Final = 60.0
_QMGR: Final = (sys.executable, "-m", "qmgr")
_TERMINATION_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_assigned_ports: set[int] = set()


class Cluster:
    """Daemons that run in `directory`. `cleanup` kills them and closes their clients."""

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self.directory = directory
        self.config_path = directory / "qmgr.toml"
        self.cleanup = cleanup
        #: By node, or by "NODE-INSTANCE". That is also the name of the daemon's directory in var/.
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("QMGR_")}

    def launch_daemon(self, node: str, instance: str | None = None) -> None:
        """Start the daemon of `node`, or of one of its instances, without waiting for it."""
        name = _get_daemon_name(node, instance)
        with (self.directory / f"{name}.log").open("ab") as log:
            command = [*_QMGR, "-n", node, *(["--instance", instance] if instance else []), "run"]
            self._daemons[name] = daemon = subprocess.Popen(
                command, cwd=self.directory, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            self.cleanup.callback(_kill_process, daemon)

    def start_nodes(self, *nodes: str) -> list[Client]:
        """Start a daemon for each of `nodes`, and return a connected client for each."""
        for node in nodes:
            self.launch_daemon(node)
        return [wait_until(partial(self._try_connect, node), f"{node} to start") for node in nodes]

    def connect_to_active(self, node: str, instances: Sequence[str]) -> tuple[str, Client]:
        """Wait until one of the `instances` of `node` is active, and return its name and a connected client."""

        def find_active() -> tuple[str, Client] | None:
            return next(((name, client) for name in instances if (client := self._try_connect(node, name))), None)

        return wait_until(find_active, f"an instance of {node} to become active")

    def kill_node(self, node: str, instance: str | None = None) -> None:
        """Kill the daemon of `node`, or of one of its instances, with SIGKILL."""
        _kill_process(self._daemons[_get_daemon_name(node, instance)])

    def get_data_directory(self, node: str, instance: str | None = None) -> Path:
        """Return the data directory of `node`, or of one of its instances."""
        return self.directory / "var" / _get_daemon_name(node, instance)

    def run_command(self, *arguments: str) -> str:
        """Run a qmgr command, and return its output. Raises `QmgrError` if it fails."""
        result = subprocess.run(
            [*_QMGR, *arguments], cwd=self.directory, env=self._environment, capture_output=True, text=True
        )
        if result.returncode:
            raise QmgrError(f"qmgr {shlex.join(arguments)} failed: {result.stderr.strip()}")
        return result.stdout

    def show_command(self, *arguments: str) -> None:
        """As `run_command`, but print the command with its output."""
        output = self.run_command(*arguments)
        click.secho(f"\n   $ qmgr {shlex.join(arguments)}", fg="cyan")
        for line in output.splitlines():
            click.echo(f"   {line}".rstrip())

    def _try_connect(self, node: str, instance: str | None = None) -> Client | None:
        name = _get_daemon_name(node, instance)
        if self._daemons[name].poll() is not None:
            last_line = (self.directory / f"{name}.log").read_text().strip().rpartition("\n")[2]
            raise QmgrError(f"{name} did not start: {last_line}")
        with suppress(NodeNotRunning):
            client = Client(LocalConnection(self.get_data_directory(node, instance), node, WAIT_TIMEOUT), 0)
            self.cleanup.callback(client.disconnect)
            return client
        return None


@contextmanager
def open_cluster() -> Iterator[Cluster]:
    """Yield an empty cluster. On exit, even by a signal, its daemons are killed and its directory is deleted."""
    is_interrupted = False

    def raise_interrupt(signal_number: int, frame: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    with ExitStack() as cleanup:
        for signal_number in _TERMINATION_SIGNALS:
            cleanup.callback(signal.signal, signal_number, signal.signal(signal_number, raise_interrupt))
        try:
            yield Cluster(Path(cleanup.enter_context(TemporaryDirectory(prefix="qmgr-demo-"))), cleanup)
        finally:
            for signal_number in _TERMINATION_SIGNALS:
                signal.signal(signal_number, signal.SIG_IGN)
    # Python discards an exception that a signal handler raises in a finalizer.
    if is_interrupted:
        raise KeyboardInterrupt


def find_free_port() -> int:
    """Return a free port below the ephemeral range, so that it stays free while its node is down."""
    for port in random.sample([port for port in range(30_000, 32_768) if port not in _assigned_ports], 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            _assigned_ports.add(port)
            return port
    raise InUse("The demo found no free port on 127.0.0.1 between 30000 and 32767.")


def wait_until(condition: Callable[[], T | None], description: str) -> T:
    """Poll `condition`, and return its first true value. Raises `TimedOut` after `WAIT_TIMEOUT` seconds."""
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimedOut(f"The demo timed out after {WAIT_TIMEOUT:g}s waiting for {description}.")
        time.sleep(0.02)
    return value


def _get_daemon_name(node: str, instance: str | None) -> str:
    return f"{node}-{instance}" if instance else node


def _kill_process(daemon: subprocess.Popen[bytes]) -> None:
    daemon.kill()
    daemon.wait()
