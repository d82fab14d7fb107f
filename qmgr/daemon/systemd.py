"""The daemon's side of systemd's notify socket."""

import logging
import os
import socket
import time
from collections.abc import Callable, MutableMapping
from typing import Final, Self

import trio

from qmgr.api.reports import NodeStatus
from qmgr.broker.log import Log
from qmgr.handlers.status import get_node_status
from qmgr.server.runtime import Runtime

#: The longest interval between two updates of the status line, in seconds.
STATUS_INTERVAL: Final = 10.0
#: Seconds for which a message waits for space in systemd's socket.
SEND_TIMEOUT: Final = 5.0
#: A migration or repair that reports progress is given this many more seconds.
START_EXTENSION: Final = 300
#: In characters. systemd drops a datagram of more than 4 KiB whole.
MAX_STATUS_LENGTH: Final = 500


class Notifier:
    """Sends systemd the node's state. With an empty `address`, it sends nothing."""

    def __init__(self, address: str, watchdog_timeout: float, log: Log) -> None:
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_timeout = watchdog_timeout
        self._log = log
        self._status_line = ""

    @classmethod
    def from_environment(cls, environment: MutableMapping[str, str], node: str) -> Self:
        """Create a notifier from systemd's variables, and remove those, so that no child process inherits them."""
        address = environment.pop("NOTIFY_SOCKET", "")
        microseconds = int(environment.pop("WATCHDOG_USEC", "0"))
        is_for_this_process = environment.pop("WATCHDOG_PID", None) in (None, str(os.getpid()))
        return cls(address, microseconds / 1e6 if is_for_this_process else 0, Log(node, time.monotonic))

    async def notify_ready(self, runtime: Runtime) -> None:
        if self._address:
            self._status_line = await _read_status_line(runtime)
            await self._send_notification("READY=1", status=self._status_line)

    async def notify_reloading(self) -> None:
        await self._send_notification(
            "RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}", status="Reloading"
        )

    async def notify_stopping(self) -> None:
        await self._send_notification("STOPPING=1", status="Stopping")

    async def extend_timeouts(self, status: str) -> None:
        """Tell systemd that a long start is making progress."""
        await self._send_notification("WATCHDOG=1", f"EXTEND_TIMEOUT_USEC={START_EXTENSION * 1_000_000}", status=status)

    async def notify_failed(self, reason: str) -> None:
        await self._send_notification(status=reason)

    async def notify_periodically(self, runtime: Runtime) -> None:
        """Send status and watchdog pings until cancelled.

        A ping waits for the oldest pending commit and for no later one, so a blocked disk stops the pings, and a slow
        one does not.
        """
        pings = ["WATCHDOG=1"] if self._watchdog_timeout else []
        broker = runtime.broker
        while self._address:
            await trio.sleep(self._get_interval())
            await self._wait_for_progress(runtime)
            # A checkpoint would delay the status, so the previous one is repeated.
            if not broker.commits.is_paused:
                self._status_line = await _read_status_line(runtime)
            await self._send_notification(*pings, status=self._status_line)

    async def _wait_for_progress(self, runtime: Runtime) -> None:
        """Wait until the broker has completed one commit, or has run an iteration with none pending."""
        store, commit_event = runtime.broker.store, trio.Event()
        durable_number = store.durable_commit.number
        runtime.broker.call_after_commit(commit_event.set)
        runtime.driver.wake()
        while not commit_event.is_set() and store.durable_commit.number == durable_number:
            with trio.move_on_after(self._get_interval() / 20):
                await commit_event.wait()

    async def notify_standby(self, get_reason: Callable[[], str]) -> None:
        """Report a standby as ready, and send its status and watchdog pings until cancelled."""
        while self._address:
            await self._send_notification("READY=1", "WATCHDOG=1", status=get_reason())
            await trio.sleep(self._get_interval())

    def _get_interval(self) -> float:
        return min(self._watchdog_timeout / 4 or STATUS_INTERVAL, STATUS_INTERVAL)

    async def _send_notification(self, *fields: str, status: str) -> None:
        if not self._address:
            return
        # A line break in the text would start a new field.
        line = "".join(character if character.isprintable() else " " for character in status[:MAX_STATUS_LENGTH])
        try:
            # A connection for each message, since systemd recreates its socket when it is upgraded.
            with trio.fail_after(SEND_TIMEOUT), trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                await sender.connect(self._address)
                await sender.send("\n".join([*fields, f"STATUS={line}"]).encode())
        except (OSError, trio.TooSlowError) as error:
            self._log.log_rate_limited(
                "systemd not notified", "", logging.WARNING, reason=str(error) or "its socket is full"
            )


async def _read_status_line(runtime: Runtime) -> str:
    return format_status_line(await runtime.driver.call_when_ready(lambda: get_node_status(runtime.broker.context)))


def format_status_line(status: NodeStatus) -> str:
    """Return the line that `systemctl status` shows."""
    channels = ", ".join(f"{count} {state}" for state, count in sorted(status.channels.items())) or "none"
    line = f"Channels: {channels}. Messages: {status.waiting:,} to send, {status.depth:,} in local queues."
    if not status.problems:
        return line
    first_problem = status.problems[0]
    return f"{line} Problem 1 of {len(status.problems)}: {first_problem.subject}: {first_problem.text}"
