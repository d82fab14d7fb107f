"""One instance of a node that has `ha`. It alternates between being a standby and holding the lease."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Final, NamedTuple

import trio
from msgspec.structs import replace

from qmgr.api.ha import Role
from qmgr.api.local_socket import CONTROL_SOCKET
from qmgr.broker.log import Log
from qmgr.config import Network
from qmgr.daemon.systemd import Notifier
from qmgr.errors import ConfigError, Conflict, Corrupt
from qmgr.ha.control import ControlServer
from qmgr.ha.database import NodeDatabase
from qmgr.ha.log_writer import LogWriter
from qmgr.ha.network_file import OutdatedFile, update_own_file
from qmgr.ha.rows import Activity, DatabaseUnavailable, InstanceReport, Lease
from qmgr.ha.service import HaService
from qmgr.ha.settings import InstanceSettings
from qmgr.ha.standby import Standby
from qmgr.ha.status import iter_metrics
from qmgr.maintenance.commit_file import delete_commit_files
from qmgr.platform.system_clock import read_boot_time
from qmgr.protocols.http.standby_server import StandbyHttpServer
from qmgr.server import certificate_store, listeners
from qmgr.server.runtime import Runtime
from qmgr.store.commit_log import LeaseEnded
from qmgr.store.environment import Environment
from qmgr.store.files import lock_directory
from qmgr.store.progress import Progress
from qmgr.tls.credentials import Credentials

#: The store's own lock is free at each change of role, so this one keeps a second process out.
_INSTANCE_LOCK_FILE: Final = "ha.lock"
#: Seconds for which a process that stops waits for the database to record that.
_FINAL_REPORT_TIMEOUT: Final = 1.0


class ActiveRole(NamedTuple):
    """What the daemon needs to run a node under a lease."""

    settings: InstanceSettings
    lease: Lease
    log_writer: LogWriter
    outdated_file: OutdatedFile | None

    def create_service(self, runtime: Runtime, stop_node: Callable[[], None]) -> HaService:
        """Return the service of the active instance. It calls `stop_node` for a switchover."""
        return HaService(runtime, self.settings, self.lease, self.log_writer, self.outdated_file, stop_node)


class Instance:
    """The roles of this process, and its control socket. The caller must close it."""

    def __init__(self, network: Network, name: str, notifier: Notifier, log: Log) -> None:
        """Raises `ConfigError` for a bad connection string or TLS file, and `InUse` if the instance is running."""
        self._settings = InstanceSettings.from_network(network, name)
        self._notifier = notifier
        self._log = log
        self._role: Role = "standby"
        self._last_report: InstanceReport | None = None
        self._store_request = threading.Event()
        self._standby: Standby | None = None
        node = network.nodes[name]
        # Without this check the standby would be reported as ready, and would fail only when it takes over.
        self._credentials = None if network.insecure else Credentials.load(node.tls_dir, name)
        #: The renewed certificate that the standby last found in its store.
        self._stored_renewal = b""
        with ExitStack() as cleanup:
            cleanup.callback(os.close, lock_directory(node.data, _INSTANCE_LOCK_FILE))
            self._control_database = cleanup.enter_context(closing(self._settings.create_database()))
            listener = cleanup.enter_context(listeners.listen_local_socket(node.data, CONTROL_SOCKET))
            cleanup.callback((node.data / CONTROL_SOCKET).unlink, missing_ok=True)
            cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
            listeners.grant_group_access(node.data, node.group, CONTROL_SOCKET)
            self._control = ControlServer(
                self._control_database, lambda: self._role, self._get_standby_error, self._store_request.set
            )
            self._control.start_serving(listener)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        """Report that the instance has stopped, and close its control socket."""
        with self._cleanup:
            thread = threading.Thread(target=self._report_stop, daemon=True)
            thread.start()
            thread.join(_FINAL_REPORT_TIMEOUT)

    @contextmanager
    def hold_lease(
        self, network: Network, progress: Progress, check_signals: Callable[[], None]
    ) -> Iterator[ActiveRole]:
        """Be a standby until this instance has the lease, and release it after the block, which must stop all output.

        `check_signals` is called regularly during the wait, and raises to end it. The file of `network` may be updated.
        """
        settings = self._settings
        # The session that takes the lease also renews it, since the lease ends early without that session.
        with closing(settings.create_database()) as database:
            standby = self._standby = Standby(
                database,
                settings.data_directory,
                settings.listed_instances,
                Environment(),
                self._log,
                progress,
                # They name the diverged commits, so the next takeover would report a restore.
                partial(delete_commit_files, network, settings.node),
            )
            try:
                lease = trio.run(self._serve_as_standby, network, standby, check_signals)
            finally:
                self._last_report = standby.report if standby.report.timeline else self._last_report
            self._log.log_event("lease acquired", instance=settings.instance, commit=lease.head.number)
            self._role, may_hold_lease = "active", True
            try:
                outdated_file = update_own_file(settings.data_directory, network.path, self._log)
                yield ActiveRole(settings, lease, LogWriter(database, lease, read_boot_time), outdated_file)
            except LeaseEnded as error:
                self._log.log_event("lease lost", logging.ERROR, reason=str(error))
                may_hold_lease = False
            finally:
                self._role = "standby"
                if may_hold_lease:
                    self._release_lease(database, lease)

    def _get_standby_error(self) -> str | None:
        return self._standby.database_error if self._standby else None

    def _release_lease(self, database: NodeDatabase, lease: Lease) -> None:
        with suppress(DatabaseUnavailable):
            database.release_lease(lease.token)
            self._log.log_event("lease released")

    def _report_stop(self) -> None:
        if self._last_report:
            self._control_database.discard_closed_connection()
            with suppress(DatabaseUnavailable):
                self._control_database.write_report(replace(self._last_report, activity=Activity.STOPPED, reason=""))

    async def _serve_as_standby(self, network: Network, standby: Standby, check_signals: Callable[[], None]) -> Lease:
        name = self._settings.node
        async with trio.open_nursery() as nursery:
            with suppress(ConfigError):
                # The files may have been replaced while this instance was active.
                self._credentials, self._stored_renewal = Credentials.load(network.nodes[name].tls_dir, name), b""
            nursery.start_soon(self._notifier.notify_standby, standby.describe_state)
            try:
                if network.nodes[name].http:
                    StandbyHttpServer(
                        nursery,
                        network,
                        name,
                        self._credentials,
                        standby.describe_state,
                        lambda: list(iter_metrics(self._control.read_status())),
                    )
                # LMDB binds the store's transaction to one thread.
                outcome: Lease | Exception = await trio.to_thread.run_sync(self._wait_for_lease, standby, check_signals)
            except Exception as error:
                outcome = error
            nursery.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wait_for_lease(self, standby: Standby, check_signals: Callable[[], None]) -> Lease:
        with closing(standby):
            while True:
                check_signals()
                if self._store_request.is_set():
                    self._store_request.clear()
                    with suppress(Conflict, DatabaseUnavailable):
                        standby.create_store()
                if lease := standby.run_step():
                    return lease
                self._follow_renewal(standby)
                time.sleep(standby.step_delay)

    def _follow_renewal(self, standby: Standby) -> None:
        """Serve HTTPS with the certificate that the active instance has renewed."""
        with suppress(Corrupt):
            renewal_pem = standby.get_stored_value(certificate_store.NAMESPACE, certificate_store.RENEWAL_NAME)
            if self._credentials and renewal_pem and renewal_pem != self._stored_renewal:
                self._stored_renewal = renewal_pem
                self._credentials.offer_renewal(renewal_pem)
