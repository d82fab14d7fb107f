"""A machine that runs one instance. It follows `qmgr.daemon.instance`, with the real `Standby` and `LogWriter`."""

import dataclasses
import math
import shutil
from contextlib import closing, suppress
from types import SimpleNamespace

from msgspec.structs import replace

from qmgr.broker.log import Log
from qmgr.ha.log_writer import LogWriter
from qmgr.ha.rows import Activity, DatabaseUnavailable
from qmgr.ha.standby import Standby
from qmgr.store.commit_log import LeaseEnded
from qmgr.store.commits import INLINE_EXECUTOR, InlineExecutor
from qmgr.store.progress import ignore_progress
from tests.harness.brokers import create_broker
from tests.simulation.clients import Client
from tests.simulation.ha.postgres import Link, SimulatedDatabase
from tests.simulation.ha.service import SALVAGE_HANDLERS, SimulatedService, run_coroutine
from tests.simulation.ha.threads import Condition, Lock, Process
from tests.simulation.machine import Machine, PowerFailure
from tests.simulation.scheduler import Violation

#: An instance that loads more snapshots than this is in a loop.
MAX_SNAPSHOT_LOADS = 40


class ThreadedDisk(InlineExecutor):
    """Runs each commit on its own thread, after a random delay of up to `max_delay` seconds."""

    def __init__(self):
        self.max_delay = 0.0
        self._process = self._wakeup = None

    def attach_process(self, process: Process | None, wakeup: Condition | None):
        """`wakeup` is notified when a commit is done. Without a process, pending commits are lost."""
        self._process, self._wakeup = process, wakeup

    def start_commit(self, commit):
        self._process.start_thread(self._run_commit, commit)

    def wait_for_commit(self, commit):
        if self._process:
            self._wakeup.wait_until(lambda: commit.is_done)

    def _run_commit(self, commit):
        self._process.sleep(self._process.scheduler.random.uniform(0, self.max_delay))
        commit.run()
        commit.is_done = True
        self._wakeup.notify_all()


class Instance(Machine):
    """One instance of the node `name`. It has a `broker` from the end of its start until it notices its lease's end."""

    def __init__(self, simulation, name, label):
        super().__init__(simulation, name, label)
        self.scheduler = simulation.scheduler
        self.disk = ThreadedDisk()
        self.link = Link(simulation.scheduler, simulation.ha_options.database_latency)
        self.process: Process | None = None
        self.standby: Standby | None = None
        self.lease = None
        self._databases = []
        self._snapshot_load_count = 0
        self._wakeup: Condition | None = None
        self._is_exit_requested = self._is_node_stop_requested = False

    def boot(self):
        """Start the process. One that is running no longer exits."""
        self._is_exit_requested = False
        if self.process is None:
            self.scheduler.log_event(self.label, "starts")
            self.process = Process(self.scheduler)
            self._wakeup = Condition(self.process)
            self.disk.attach_process(self.process, self._wakeup)
            self.process.start_thread(self._run_process)

    def kill(self, *, silently=False):
        if self.process:
            self.scheduler.log_event(self.label, "crashes")
            if silently:
                for database in self._databases:
                    database.abandon()
            for endpoint in self._simulation.network.list_endpoints(self):
                endpoint.abandon(silently=silently)
            self.disk.attach_process(None, None)
            self.process.kill()
            self.process, self._databases = None, []
            self._record_impairment()
        self.resume()
        if silently:
            self.clocks.reboot()

    def shut_down(self):
        """Ask the process to exit, as SIGTERM does."""
        if self.process:
            self._is_exit_requested = True
            self.stop_node()

    def stop_node(self):
        """Close the broker, and release the lease."""
        self._is_node_stop_requested = True
        self._wakeup.notify_all()

    def freeze(self):
        """Pause the process, but not its clocks, until `resume`."""
        if self.process:
            self.scheduler.log_event(self.label, "is frozen")
            self.process.is_frozen = True

    def suspend(self):
        self.freeze()
        super().suspend()

    def resume(self):
        if self.clocks.is_suspended:
            self.clocks.resume()
        if self.process and self.process.is_frozen:
            self.scheduler.log_event(self.label, "resumes")
            self._record_impairment()
            self.process.thaw()

    def delete_disk(self):
        """Stop the machine, and empty its data directory."""
        self.kill(silently=self.scheduler.draw_boolean(0.5))
        self.scheduler.log_event(self.label, "loses its disk")
        shutil.rmtree(self.directory)
        self.directory.mkdir()
        self._simulation.failover_checker.record_disk_loss(self)

    def verify_store(self):
        is_done = []

        def check_store():
            self.broker.write_checkpoint()
            self._check_findings()
            is_done.append(True)

        self.submit_input(check_store)
        self._simulation.run_until(lambda: is_done, f"{self.label} to verify its store", step=0.05)

    def create_database(self):
        """Return a new session of the running process."""
        lease_seconds = self._simulation.ha_options.lease_seconds
        database = SimulatedDatabase(
            self._simulation.postgres, self.link, self.process, self.name, self.label, lease_seconds
        )
        self._databases.append(database)
        return database

    def wait_for_callback(self, function):
        """Call `function(callback)` in the broker's loop, block until that calls back, and return its arguments."""
        calls, condition = [], Condition(self.process)

        def record_call(*arguments):
            calls.append(arguments)
            condition.notify_all()

        self.submit_input(function, record_call)
        condition.wait_until(lambda: calls)
        return calls[0]

    def call_in_loop(self, function):
        """Block until the broker's loop has called `function`, and return its result."""
        return self.wait_for_callback(lambda callback: callback(function()))[0]

    def create_local_client(self):
        """Return a client of the running broker, which does not follow the node to another instance."""
        client = Client(self._simulation, self)
        self.clients.remove(client)
        client.connect()
        return client

    def create_blocking_client(self):
        client = self.create_local_client()
        return SimpleNamespace(
            call=lambda request: self.wait_for_callback(lambda callback: client.send_request(request, callback))[0]
        )

    def submit_input(self, action, *arguments):
        self._deferred_input.append((action, arguments))
        self._wakeup.notify_all(0.001)

    def _record_impairment(self):
        self._simulation.failover_checker.record_impairment(self)

    def _read_boot_time(self):
        return self.clocks.get_monotonic_time() + self.clocks.get_suspended_seconds()

    def _run_process(self):
        while not self._is_exit_requested:
            with closing(self.create_database()) as database:
                self.lease, report = self._wait_for_lease(database)
                if self.lease:
                    self._hold_lease(database)
        with closing(self.create_database()) as database, suppress(DatabaseUnavailable):
            if report.timeline:
                database.write_report(replace(report, activity=Activity.STOPPED, reason=""))
        self.scheduler.log_event(self.label, "exits")
        self._record_impairment()
        self.process = None
        if not self._is_exit_requested:
            self.boot()

    def _wait_for_lease(self, database):
        """Return the lease, or None if the process is to exit, and the standby's last report."""
        environment = dataclasses.replace(self._create_environment(), commit_executor=INLINE_EXECUTOR)
        log = Log(self.name, environment.read_monotonic_time)
        log.log_event = self._log_standby_event
        labels = tuple(instance.label for instance in self._simulation.instances)
        standby = self.standby = Standby(database, self.directory, labels, environment, log, ignore_progress)
        try:
            while not (lease := standby.run_step()) and not self._is_exit_requested:
                self.process.sleep(standby.step_delay and max(standby.step_delay, self._simulation.poll_interval))
            standby.close()
            return lease, standby.report
        finally:
            self.standby = None
            # A crash discards the changes that are not synced.
            if standby._replica:
                standby._replica.close()

    def _log_standby_event(self, event, *_, path=None, **fields):
        """Trace an event without its `path`, which differs between runs of a seed."""
        self.scheduler.log_event(self.label, event, fields)
        self._snapshot_load_count += event == "snapshot loaded"
        if self._snapshot_load_count > MAX_SNAPSHOT_LOADS:
            raise Violation(f"{self.label} has loaded over {MAX_SNAPSHOT_LOADS} snapshots")

    def _hold_lease(self, database):
        log_writer = LogWriter(database, self.lease, self._read_boot_time, self.process.sleep)
        log_writer._lock = Lock(self.process)
        environment = dataclasses.replace(self._create_environment(), commit_log=log_writer)
        self._is_node_stop_requested = self._is_exit_requested
        try:
            broker = create_broker(self.config, self.name, environment, self._dial)
            with closing(broker.store), closing(SimulatedService(self, broker, self.lease, log_writer)) as service:
                broker.register_handlers(SALVAGE_HANDLERS)
                run_coroutine(service.start())
                broker.store.restores.finish_start()
                broker.commit()
                service.start_threads()
                self._serve_clients(broker)
        except LeaseEnded as error:
            self.scheduler.log_event(self.label, "loses the lease:", error)
        else:
            self.scheduler.log_event(self.label, "releases the lease")
            with suppress(DatabaseUnavailable):
                database.release_lease(self.lease.token)

    def _serve_clients(self, broker):
        self._deferred_input.clear()
        self._attach_broker(broker)
        try:
            for client in self.clients:
                client.connect()
            self._simulation.activate_instance(self)
            while not self._is_node_stop_requested:
                self._wakeup.wait(max(self._run_broker_iteration(), 0) + 1e-6)
            self.crash_points = []
            broker.shut_down()
        except PowerFailure:
            self.scheduler.call_later(0, self._lose_power)
            self.process.sleep(math.inf)
        finally:
            self.broker, self.crash_points = None, []
            for endpoint in self._simulation.network.list_endpoints(self):
                endpoint.abandon(silently=False)
            self.scheduler.call_later(0, self._simulation.move_clients, self)
            self._simulation.failover_checker.record_durable_commit(self, broker.store)

    def _run_broker_iteration(self):
        """Run one iteration, and return the seconds until the next."""
        broker = self.broker
        broker.commits.complete_commits()
        while self._deferred_input and broker.can_accept_input:
            action, arguments = self._deferred_input.popleft()
            action(*arguments)
            self._busy_iteration_count = 0
        timeout = broker.run_iteration() - broker.timers.now()
        self._simulation.record_iteration(self)
        self._simulation.checker.check_duplicates(self)
        self._check_busy_loop(timeout)
        return 0 if self._deferred_input and broker.can_accept_input else timeout

    def _lose_power(self):
        self.kill(silently=self.scheduler.draw_boolean(0.3))
        self.scheduler.call_later(self.scheduler.random.expovariate(1), self.boot)
