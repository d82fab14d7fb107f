"""A running node: its broker, sockets and services, and the reloading of its network file."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing

import trio

from qmgr import config
from qmgr.api import local_socket
from qmgr.api.metrics import MetricFamily
from qmgr.api.operating import Reload
from qmgr.api.reports import NodeStatus, PartInfo, Problem
from qmgr.broker import log_writer
from qmgr.broker.audit import Actor
from qmgr.broker.context import BrokerHost, HandlerContext
from qmgr.broker.core import Broker
from qmgr.broker.session import Call
from qmgr.config import Network
from qmgr.errors import ConfigError, QmgrError
from qmgr.handlers.status import get_node_status
from qmgr.handlers.table import HANDLERS
from qmgr.server import listeners
from qmgr.server.certificate_store import CertificateStore
from qmgr.server.client_registry import ClientRegistry
from qmgr.server.commit_threads import CommitThreads
from qmgr.server.config_audit import ConfigAudit
from qmgr.server.crl_history import CrlHistory
from qmgr.server.driver import Driver
from qmgr.server.listener_health import iter_listener_problems, list_bound_addresses
from qmgr.server.peers import PeerConnections
from qmgr.server.poller import Poller
from qmgr.server.put_batcher import PutBatcher
from qmgr.server.quotas import QuotaMonitor
from qmgr.server.service import Service
from qmgr.server.tcp_listener import TcpListener, rebind_listeners
from qmgr.store.commit_log import CommitLog
from qmgr.store.environment import Environment
from qmgr.tls.credentials import Credentials
from qmgr_channels.connection import PeerConnection


class Runtime(BrokerHost):
    """Owns the broker, its sockets and its services, and applies the network file to all of them."""

    def __init__(
        self, network: Network, name: str, nursery: trio.Nursery, cleanup: ExitStack, commit_log: CommitLog | None
    ) -> None:
        #: It lasts as long as the node runs. An error in any of its tasks stops the node.
        self.nursery = nursery
        self._services: list[Service] = []
        #: The services that override `record_commit`. Every reply waits for those calls.
        self._commit_observers: list[Service] = []
        self._config_error: str | None = None
        self._config_path = network.path
        #: The node's own file, as it was last active. A pushed file is kept in the store.
        self.local_network = network
        credentials = _load_credentials(network, name)
        poller = cleanup.enter_context(closing(Poller()))
        commit_threads = cleanup.enter_context(
            closing(CommitThreads(poller.wake_from_thread, is_replicated=commit_log is not None))
        )
        environment = Environment(commit_executor=commit_threads, commit_log=commit_log)
        self.broker = Broker(network, name, environment, self._dial, self)
        cleanup.callback(self.broker.store.close)
        self.driver = Driver(self.broker, poller)
        self.put_batcher = PutBatcher(self.broker, self.driver.wake)
        self.peers = PeerConnections(nursery, credentials, self.driver)
        self.broker.register_handlers(HANDLERS | {Reload: self._handle_reload})
        self._peer_listener = TcpListener(nursery, "listen", lambda node: node.listen, self.peers.serve_connection)
        self._crl_history = CrlHistory(self.broker.store.db, self.broker.log)
        self._config_audit = ConfigAudit(self.broker)
        self.certificate_store = CertificateStore(self.broker.store.db)
        self.quota_monitor = QuotaMonitor(self.broker.log, self.broker.timers.now)
        self.client_registry = ClientRegistry(self.broker, self.quota_monitor)
        data_directory = network.nodes[name].data
        self.local_listener = cleanup.enter_context(listeners.listen_local_socket(data_directory))
        cleanup.callback((data_directory / local_socket.NAME).unlink, missing_ok=True)

    def set_initial_config(self, network: Network) -> None:
        """Use `network` instead of the configuration that the store was opened with. Call this before `start`."""
        self.peers.set_credentials(_load_credentials(network, self.broker.name))
        self.broker.configure_queues(network)

    async def start_service(self, service: Service) -> None:
        """Register what `service` adds to the broker, and start it. Call this before `start`."""
        self._services.append(service)
        if type(service).record_commit is not Service.record_commit:
            self._commit_observers.append(service)
        self.broker.register_handlers(service.get_handlers())
        self.broker.register_origin_guards(service.get_origin_guards())
        await service.start()

    async def stop_services(self) -> None:
        for service in self._services:
            await service.stop()

    def start(self) -> None:
        """Bind the listeners, and start the channels and the event loop."""
        self._activate_config(self.broker.network, self.peers.credentials)
        self.nursery.start_soon(self.driver.run)

    def read_network(self) -> Network:
        """Return the configuration that a reload would apply. Raises `ConfigError`."""
        network = config.load_network(self._config_path)
        for service in self._services:
            network = service.select_network(network)
        return network

    def record_config_error(self, error: QmgrError) -> None:
        """Show in `status` that a configuration was rejected, until the next one is applied."""
        self._config_error = str(error)

    def get_config_error(self) -> str | None:
        return self._config_error

    def get_certificate_expiry(self) -> float | None:
        credentials = self.peers.credentials
        return credentials.expires_at if credentials else None

    def get_bound_addresses(self) -> dict[str, list[str]]:
        return list_bound_addresses(self._list_listeners())

    def get_states(self) -> Iterator[PartInfo]:
        for service in self._services:
            yield from service.get_states()

    def get_problems(self) -> Iterator[Problem]:
        yield from iter_listener_problems(self._list_listeners())
        yield from log_writer.iter_problems()
        for source in self._crl_history, self.quota_monitor, *self._services:
            yield from source.get_problems()

    def get_metrics(self) -> Iterator[MetricFamily]:
        yield log_writer.build_drop_metric()
        for source in self.quota_monitor, *self._services:
            yield from source.get_metrics()

    def record_commit(self, duration: float) -> None:
        for service in self._commit_observers:
            service.record_commit(duration)

    def reload_config(self) -> None:
        """Apply the network file as it is now. On a `QmgrError` the old one stays active, and `status` reports it."""
        try:
            self.apply_config(self.read_network())
        except QmgrError as error:
            self.record_config_error(error)
            self.broker.log.log_event("reload refused", logging.ERROR, reason=str(error))
            raise

    def reload_on_signal(self) -> None:
        """As `reload_config`, with an audit record of its own."""
        with self.broker.audit.record_action("reload", "", Actor("qmgr", "signal")):
            self.reload_config()

    def apply_config(self, network: Network) -> None:
        """Activate `network` and the certificates now on disk. On a `QmgrError` nothing has changed."""
        broker = self.broker
        if broker.name not in network.nodes:
            raise ConfigError(f"{network.path} no longer has this node, {broker.name}.")
        if network.nodes[broker.name].data != broker.queues.config.data:
            raise ConfigError(f"`data` of {broker.name} cannot change while it runs. Stop it, and move the directory.")
        if (network.nodes[broker.name].ha is None) != (broker.queues.config.ha is None):
            raise ConfigError(f"`ha` of {broker.name} cannot be turned on or off while it runs. Restart the node.")
        self._activate_config(network, _load_credentials(network, broker.name))
        broker.log.log_event("reloaded", digest=network.digest)

    def _activate_config(self, network: Network, credentials: Credentials | None) -> None:
        node = network.nodes[self.broker.name]
        commit_steps = [service.reconfigure(network) for service in self._services]
        with rebind_listeners(self._list_listeners(), node):
            # This is the last step that can reject the file, so clients never get access that is then revoked.
            listeners.grant_group_access(node.data, node.group)
        self.certificate_store.synchronize(credentials)
        self._crl_history.synchronize(credentials, node.tls_dir)
        self._config_audit.import_spooled_commands()
        self._config_audit.record_changes(network, credentials)
        self.peers.set_credentials(credentials)
        self._config_error = None
        if network.pushed is None:
            self.local_network = network
        self.broker.apply_config(network)
        for commit in filter(None, commit_steps):
            commit()
        self.driver.wake()

    def _list_listeners(self) -> list[TcpListener]:
        return [self._peer_listener, *(listener for service in self._services for listener in service.get_listeners())]

    def _dial(self, connection: PeerConnection, peer: str, address: str) -> None:
        self.peers.dial(connection, peer, address)

    def _handle_reload(self, context: HandlerContext, request: Reload, call: Call) -> NodeStatus:
        self.reload_config()
        return get_node_status(context)


@asynccontextmanager
async def open_runtime(network: Network, name: str, commit_log: CommitLog | None = None) -> AsyncIterator[Runtime]:
    """Open the store, and yield a runtime that the caller starts. Leaving the block normally stops the node cleanly."""
    with ExitStack() as cleanup:
        async with trio.open_nursery() as nursery:
            runtime = Runtime(network, name, nursery, cleanup, commit_log)
            yield runtime
            await runtime.stop_services()
            runtime.broker.shut_down()
            nursery.cancel_scope.cancel()
        runtime.broker.write_checkpoint()


def _load_credentials(network: Network, name: str) -> Credentials | None:
    return None if network.insecure else Credentials.load(network.nodes[name].tls_dir, name)
