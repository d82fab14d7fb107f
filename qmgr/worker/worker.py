"""A worker's lifecycle: it connects, runs an app's handlers until a stop signal, and settles what it has started."""

import logging
import signal
import threading
import time
from contextlib import closing
from functools import partial
from typing import Final

from qmgr.api.address import get_outbox_name
from qmgr.api.limits import DEFAULT_LEASE, MAX_DURATION
from qmgr.api.messaging import Hello
from qmgr.client.asynchronous import AsyncClient
from qmgr.client.connection import Connection
from qmgr.client.discovery import DEFAULT_TIMEOUT, ConnectionFactory
from qmgr.client.future import Future
from qmgr.client.local_connection import LocalConnection
from qmgr.client.prepared import PreparedRequest
from qmgr.client.sync import Client
from qmgr.config import Network, names
from qmgr.errors import NodeNotRunning, QuotaExceeded, UnknownSystem
from qmgr.worker.app import App
from qmgr.worker.outcome import log_event
from qmgr.worker.prefetcher import TICK_INTERVAL, Prefetcher
from qmgr.worker.runners import Runners

#: A stopping worker waits this many seconds for a node that does not reply.
SHUTDOWN_TIMEOUT: Final = 5.0
#: Seconds between the attempts to reach a node that has not started.
PROBE_INTERVAL: Final = 0.25
STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)


def get_app_node(app: App, network: Network) -> str:
    """Return the name of the node that hosts the app's system. Raises `UnknownSystem`."""
    if app.system not in network.systems:
        raise UnknownSystem(names.format_unknown_name("system", app.system, network.systems, f" in {network.path}"))
    return network.systems[app.system].node


def create_local_factory(app: App, network: Network) -> ConnectionFactory:
    """Return a factory of connections to the local socket of the app's node. Raises `UnknownSystem`."""
    node = get_app_node(app, network)
    return partial(LocalConnection, network.nodes[node].data, node)


def log_unknown_classes(app: App, network: Network) -> None:
    """Warn of handlers for undefined classes. It is no error: a handler is deployed before its class and route."""
    company = network.systems[app.system].company
    class_names = [message_class.name for message_class in network.classes.values() if message_class.company == company]
    for name in app.incoming_handlers:
        if name not in class_names:
            reason = names.format_unknown_name("class", name, class_names)
            log_event(logging.WARNING, "handler has no class", reason=reason)


class Worker:
    """Runs up to `concurrency` handlers of `app` at once, under leases of `lease` seconds that it renews."""

    def __init__(
        self, app: App, connection_factory: ConnectionFactory, concurrency: int = 1, lease: float = DEFAULT_LEASE
    ) -> None:
        """`connection_factory` connects to the node that hosts the app's system."""
        self._app = app
        self._connection_factory = connection_factory
        self._concurrency = concurrency
        self._connections: list[Connection] = []
        self._connection = self._create_connection()
        queues = [app.system, get_outbox_name(app.system)]
        self._prefetcher = Prefetcher(self._connection, queues, concurrency, lease, {app.system: app.selector})
        self._is_connected = False
        self._stop_event = threading.Event()

    def run(self) -> None:
        """Run until SIGTERM or SIGINT. A second signal terminates the process. Call it in the main thread.

        Raises the error with which the node rejected a get, if there was one.
        """
        app, prefetcher = self._app, self._prefetcher
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._handle_stop_signal)
        timer_thread = threading.Thread(target=self._run_timer, daemon=True)
        try:
            if self._wait_for_node():
                timer_thread.start()
                self._run_handlers()
        finally:
            self._stop_event.set()
            self._close_connections()
            app.attach(None)
        if prefetcher.failure:
            raise prefetcher.failure
        log_event(logging.INFO, "worker stopped", system=app.system)

    def _run_handlers(self) -> None:
        app = self._app
        with (
            Client(self._connection, MAX_DURATION) as lease_client,
            Client(self._create_connection(), MAX_DURATION) as client,
        ):
            self._is_connected = True
            self._prefetcher.set_welcome(lease_client.accumulator.welcome)
            runners = Runners(app, self._prefetcher, lease_client, self._concurrency)
            async_client = AsyncClient(self._create_connection(), MAX_DURATION) if app.is_async else None
            app.attach(client, async_client)
            log_event(
                logging.INFO,
                "worker started",
                system=app.system,
                node=self._connection.node,
                concurrency=self._concurrency,
            )
            if async_client is None:
                runners.run_in_threads()
            elif app.async_library == "trio":
                runners.run_under_trio(async_client)
            else:
                runners.run_under_asyncio(async_client)
            while not self._prefetcher.is_settled:
                time.sleep(TICK_INTERVAL / 10)

    def _handle_stop_signal(self, *_: object) -> None:
        self._prefetcher.is_stopping = True
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)

    def _create_connection(self) -> Connection:
        """Return a connection that never times out: its requests are resent after the node restarts."""
        self._connections.append(self._connection_factory(MAX_DURATION))
        return self._connections[-1]

    def _wait_for_node(self) -> bool:
        """Return True once the node replies, or False at a stop signal. Raises its rejection of the client."""
        is_logged = False
        while not self._prefetcher.is_stopping:
            try:
                return self._probe_node()
            except (NodeNotRunning, QuotaExceeded) as error:
                if not is_logged:
                    log_event(logging.WARNING, "waiting for the node", node=self._connection.node, reason=str(error))
                    is_logged = True
            time.sleep(PROBE_INTERVAL)
        return False

    def _probe_node(self) -> bool:
        with closing(self._connection_factory(DEFAULT_TIMEOUT)) as connection:
            future = connection.open(0)
            connection.start_background_reader()
            while not future.done:
                if self._prefetcher.is_stopping:
                    return False
                time.sleep(TICK_INTERVAL / 10)
            future.get_result()
            return True

    def _run_timer(self) -> None:
        """Drive the prefetcher's ticks, and disconnect if the node does not reply while the worker stops.

        That timeout counts ticks, not elapsed time, so that a handler that holds the GIL is not mistaken for a node
        that is down.
        """
        ping: Future | None = None
        ping_ticks, generation = 0, 0
        while not self._stop_event.wait(TICK_INTERVAL):
            if not self._is_connected and not self._prefetcher.is_stopping:
                continue
            self._prefetcher.run_tick()
            if generation != self._connection.generation and not self._prefetcher.is_stopping:
                generation = self._connection.generation
                log_event(logging.WARNING, "lost the node, and waiting for it", node=self._connection.node)
            if ping and not ping.done:
                ping_ticks += 1
            elif self._prefetcher.is_stopping:
                ping = self._connection.submit_with_callback(PreparedRequest(Hello()))
                ping_ticks = 0
            if ping_ticks * TICK_INTERVAL >= SHUTDOWN_TIMEOUT:
                log_event(logging.WARNING, "stopping without the node", node=self._connection.node)
                self._close_connections()

    def _close_connections(self) -> None:
        for connection in self._connections:
            connection.close()
