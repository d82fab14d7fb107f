"""A machine that runs one node: its process, its disk and its clocks."""

import math
from collections import deque
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from qmgr.api.address import DEAD
from qmgr.broker.core import Broker
from qmgr.config.model import Network
from qmgr.maintenance.verify import verify_database
from qmgr.queues.leases import LeaseTable
from qmgr.queues.message_log import MessageLog
from qmgr.store.database import REPAIR_FILE, Database
from qmgr.store.environment import Environment
from qmgr.store.errors import ReopenRequired
from qmgr.store.files import DATA_FILE
from qmgr.store.journal import JOURNAL_FILE, read_journal
from qmgr.store.records import Entry
from qmgr_channels import bitmap
from qmgr_channels.context import ChannelContext
from tests.harness.brokers import create_broker
from tests.simulation.clocks import Clocks
from tests.simulation.disk import Disk
from tests.simulation.scheduler import Violation

#: More consecutive loop iterations than this without input or a wait indicate a busy loop.
MAX_BUSY_ITERATIONS = 2000


class PowerFailure(BaseException):
    """Aborts a loop iteration at a commit, to simulate a power failure."""


@dataclass
class CommittedState:
    """The state that a store is known to have committed. It is backed up and restored with the store."""

    #: By batch id: the time of the reply to its put, which is the time of its commit.
    accept_times: dict = field(default_factory=dict)
    #: The acks that were sent, and the acks that were confirmed, with the time of the reply.
    acked_messages: set = field(default_factory=set)
    ack_times: dict = field(default_factory=dict)
    is_damaged: bool = False
    is_mirrored_row_damaged: bool = False
    #: The next start must report damage to the journal.
    is_incident_expected: bool = False

    def copy(self):
        return CommittedState(**{name: copy(value) for name, value in vars(self).items()})

    def discard_commit(self, committed_at):
        self.accept_times = {
            batch: replied_at for batch, replied_at in self.accept_times.items() if replied_at != committed_at
        }
        self.ack_times = {
            message: replied_at for message, replied_at in self.ack_times.items() if replied_at != committed_at
        }


@dataclass(eq=False)
class JournalRecord:
    """The byte range of one commit in the journal."""

    start: int
    end: int
    #: The number of records that were durable when it began.
    durable_count: int
    #: When the node completed it and released its replies, or infinity if it has not.
    completed_at: float = math.inf


class Backup(NamedTuple):
    """A copy of the store's files, taken between two commits."""

    content: bytes
    journal: bytes
    committed: CommittedState


class Machine:
    """Runs the node `name`. `label` differs from `name` only for a clone or an instance."""

    def __init__(self, simulation, name, label):
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self.name = name
        self.label = label
        self.directory = simulation.root / label
        self.directory.mkdir()
        self.config: Network = simulation.config
        self.broker: Broker | None = None
        self.committed = CommittedState()
        #: The store incarnation, which each restore increments.
        self.incarnation = 0
        self.clocks = Clocks(simulation.scheduler)
        self.free_disk_bytes = 1 << 30
        self.disk = Disk(simulation.scheduler, self._handle_commit_done)
        self.clients = []
        #: For each upcoming commit, last first: whether the power fails "before" it, "after" it, or not (None).
        self.crash_points = []
        #: The commits since the last checkpoint.
        self.journal_records = []
        #: By pending commit: its record.
        self._pending_records = {}
        self._data_file_size = 0
        self._next_iteration_at = math.inf
        self._busy_iteration_count = 0
        #: Input that arrived during a suspend, or while the broker accepted none.
        self._deferred_input = deque()
        self.reconfigure(data=self.directory)

    def boot(self):
        """Start the broker and connect its clients, unless it is running."""
        if self.broker:
            return
        self._scheduler.log_event(self.label, "starts")
        self._attach_broker(self._open_broker(self._create_environment()))
        for client in self.clients:
            client.connect()

    def kill(self, *, silently=False):
        """Stop the broker and discard uncommitted changes.

        If `silently`, simulate a power failure: the machine reboots, and its peers receive no close.
        """
        if self.broker:
            self._scheduler.log_event(self.label, "crashes")
            self._simulation.checker.check_duplicates(self)
            self._drop_pending_commits()
            self._data_file_size = self._get_data_file_size()
            self.broker.store.close()
            self._deferred_input.clear()
            self.broker, self.crash_points, self._next_iteration_at = None, [], math.inf
            for endpoint in self._simulation.network.list_endpoints(self):
                endpoint.abandon(silently=silently)
        self.resume()
        if silently:
            self.clocks.reboot()

    def suspend(self):
        """Pause the node and its monotonic clock until `resume`."""
        self._scheduler.log_event(self.label, "is suspended")
        self.clocks.suspend()

    def resume(self):
        if self.clocks.is_suspended:
            self._scheduler.log_event(self.label, "resumes")
            self.clocks.resume()
            if self.broker:
                self._next_iteration_at = math.inf
                self._schedule_iteration(self._scheduler.now + 0.001)
                self._run_deferred_input()

    def shut_down(self):
        if self.broker:
            self.resume()
            self.crash_points = []
            with suppress(ReopenRequired):
                self.broker.shut_down()
            self.kill()

    def back_up(self):
        size = self._get_data_file_size() if self.broker else self._data_file_size
        if not size:
            return Backup(b"", b"", CommittedState())
        with (self.directory / DATA_FILE).open("rb") as file:
            return Backup(file.read(size), read_journal(self.directory), self.committed.copy())

    def restore(self, backup=None):
        """Replace the store with `backup`, or with an empty store if it is None. The node is left stopped."""
        self.kill(silently=self._scheduler.draw_boolean(0.5))
        content, journal, committed = backup or Backup(b"", b"", CommittedState())
        (self.directory / DATA_FILE).write_bytes(content)
        (self.directory / JOURNAL_FILE).write_bytes(journal)
        self.committed, self._data_file_size = committed.copy(), len(content)
        (self.directory / REPAIR_FILE).unlink(missing_ok=True)
        self.journal_records = []
        self.incarnation += 1
        self._simulation.checker.record_rewind(self.name, emptied=not content)

    def verify_store(self):
        """Raise `Violation` if `verify` has a finding that injected damage does not explain."""
        self.resume()
        self.crash_points = []
        if self.committed.is_damaged:
            # The node repairs damage when it reads it, which it may not have done yet.
            self.shut_down()
            (self.directory / REPAIR_FILE).touch()
            self.boot()
        self.write_checkpoint()
        self._check_findings()

    def _check_findings(self):
        for finding in verify_database(self.broker.store.db).findings:
            if finding.kind not in ("content", "incident") or not self._simulation.checker.damaged_nodes:
                raise Violation(f"the store of {self.label} fails verify: {finding.text}")

    def write_checkpoint(self):
        """Write a checkpoint now, ahead of any deferred input."""
        self._call_broker(self.broker.write_checkpoint)

    def list_dead_letters(self):
        """Return the batch id and index of each message in DEAD."""
        entries = (
            entry
            for subqueue in self.broker.queues.get_local_queue(DEAD).subqueues.values()
            for entry in subqueue.iter_entries()
        )
        return [(entry.envelope.id, index) for entry in entries for index in bitmap.to_indexes(entry.live_mask)]

    def reconfigure(self, **settings):
        """Change `settings` of this node, and apply the config if the broker is running."""
        nodes = self.config.nodes
        self.config = replace(self.config, nodes=nodes | {self.name: replace(nodes[self.name], **settings)})
        if self.broker:
            self.submit_input(self.broker.apply_config, self.config)

    def submit_input(self, action, *arguments):
        """Call `action(*arguments)` as input to the broker. Inputs within 1 ms share a loop iteration."""
        self._deferred_input.append((action, arguments))
        self._run_deferred_input()

    def has_deferred_input(self, action):
        """Return whether a call of `action` is deferred."""
        return any(deferred_action == action for deferred_action, _ in self._deferred_input)

    def _run_deferred_input(self):
        while self._deferred_input and not self.clocks.is_suspended and self.broker.can_accept_input:
            action, arguments = self._deferred_input.popleft()
            self._call_broker(action, *arguments)

    def _call_broker(self, action, *arguments):
        # A failed store accepts no more input, and the next loop iteration raises its error again.
        if not self.broker.store.db.failure:
            with suppress(ReopenRequired):
                action(*arguments)
        self._busy_iteration_count = 0
        self._schedule_iteration(self._scheduler.now + 0.001)

    def _create_environment(self):
        return Environment(
            read_monotonic_time=self.clocks.get_monotonic_time,
            read_wall_time=self.clocks.get_wall_time,
            random=Random(self._scheduler.random.getrandbits(64)),
            read_free_disk_bytes=lambda directory: self.free_disk_bytes,
            read_suspended_seconds=self.clocks.get_suspended_seconds,
            read_boot_id=lambda: self.clocks.boot_id,
            read_synchronized_time=self.clocks.get_synchronized_time,
            commit_executor=self.disk,
        )

    def _open_broker(self, environment: Environment) -> Broker:
        try:
            return create_broker(self.config, self.name, environment, self._dial)
        except ReopenRequired as error:
            self._check_reopening(error)
            return create_broker(self.config, self.name, environment, self._dial)

    def _dial(self, connection, peer, address):
        self._simulation.network.dial(self, connection, address)

    def _attach_broker(self, broker: Broker):
        """Install the checks and faults in `broker`, and start its channels."""
        self.broker, self.journal_records = broker, []
        self._simulation.checker.record_incidents(self)
        self._intercept_commits(broker.store.db)
        self._intercept_removals(broker.queues.message_log)
        for queue in broker.queues.local_queues.values():
            self._intercept_leases(queue.leases)
        if self.name in self._simulation.run_receivers:
            self._decline_mixed_batches(broker.channels.initiator.context)
        self.submit_input(broker.apply_config, self.config)

    def _check_reopening(self, error):
        self._scheduler.log_event(self.label, "reopens its store")
        if not self.committed.is_damaged:
            raise Violation(f"{self.label} finds damage in an undamaged store: {error}")

    def _schedule_iteration(self, scheduled_at):
        if scheduled_at < self._next_iteration_at:
            self._next_iteration_at = scheduled_at
            self._scheduler.call_at(scheduled_at, self._run_iteration, scheduled_at)

    def _handle_commit_done(self):
        self._busy_iteration_count = 0
        self._next_iteration_at = self._scheduler.now
        self._run_iteration(self._scheduler.now)

    def _run_iteration(self, scheduled_at):
        if scheduled_at != self._next_iteration_at or self.clocks.is_suspended:
            return
        self._next_iteration_at, scheduler = math.inf, self._scheduler
        try:
            self.broker.commits.complete_commits()
            self._run_deferred_input()
            timeout = self.broker.run_iteration() - self.broker.timers.now()
            self._run_deferred_input()
        except PowerFailure:
            self.kill(silently=scheduler.draw_boolean(0.3))
            scheduler.call_later(scheduler.random.expovariate(3), self._simulation.boot, self)
            return
        except ReopenRequired as error:
            self._check_reopening(error)
            self.kill()
            self.boot()
            return
        self._check_busy_loop(timeout)
        self._schedule_iteration(scheduler.now + max(timeout, 0) + 1e-6)

    def _check_busy_loop(self, timeout):
        self._busy_iteration_count = self._busy_iteration_count + 1 if timeout <= 0 else 0
        if self._busy_iteration_count > MAX_BUSY_ITERATIONS:
            raise Violation(f"{self.label} is in a busy loop: over {MAX_BUSY_ITERATIONS} iterations without input")

    def _intercept_commits(self, db: Database):
        begin_commit, complete_commit = db.begin_commit, db.complete_commit
        self._pending_records = {}

        def lose_power(crash_point):
            self._scheduler.log_event(self.label, "loses power", crash_point, "a commit")
            raise PowerFailure

        def begin_commit_with_faults(*arguments, **options):
            if self.crash_points[-1:] == ["before"]:
                lose_power("before")
            start, durable_count = db._journal._end, db._journal._sequence - len(db.pending_commits)
            commit = begin_commit(*arguments, **options)
            if not commit.is_checkpoint:
                self._pending_records[commit] = JournalRecord(start, db._journal._end, durable_count)
            self._simulation.checker.record_incidents(self)
            self._simulation.checker.record_gaps(self)
            return commit

        def complete_commit_with_faults():
            commit = complete_commit()
            if commit.is_checkpoint:
                self.journal_records = []
            else:
                self.journal_records.append(self._pending_records.pop(commit))
                self.journal_records[-1].completed_at = self._scheduler.now
            if self.crash_points[-1:] != ["before"] and self.crash_points and self.crash_points.pop():
                lose_power("after")
            return commit

        db.begin_commit, db.complete_commit = begin_commit_with_faults, complete_commit_with_faults

    def _drop_pending_commits(self):
        """Discard the pending commits that the disk has not written, and update `journal_records` with the rest."""
        dropped_commits = self.disk.lose_power()
        for commit in self.broker.store.db.pending_commits:
            if commit in dropped_commits:
                self._scheduler.log_event(self.label, "loses the pending commit", commit.number)
            elif commit.is_checkpoint:
                self.journal_records = []
            else:
                self.journal_records.append(self._pending_records[commit])

    def _intercept_removals(self, message_log: MessageLog):
        checker, log_expiry, log_dead_letters = (
            self._simulation.checker,
            message_log.log_expiry,
            message_log.log_dead_letters,
        )

        def check_expiry(entry: Entry, mask, destination):
            checker.check_expiry(self, entry.envelope.id, mask)
            log_expiry(entry, mask, destination)

        def check_dead_letter(entry: Entry, mask, reason):
            checker.check_dead_letter(self, entry, reason)
            log_dead_letters(entry, mask, reason)

        message_log.log_expiry, message_log.log_dead_letters = check_expiry, check_dead_letter

    def _intercept_leases(self, leases: LeaseTable):
        grant_lease = leases.grant_lease

        def check_lease(candidate, *arguments, **options):
            delivery = grant_lease(candidate, *arguments, **options)
            # Damaged content is dead-lettered, and no lease is granted.
            if delivery:
                self._simulation.checker.check_lease(self, candidate.entry, candidate.mask)
            return delivery

        leases.grant_lease = check_lease

    def _decline_mixed_batches(self, context: ChannelContext):
        create_bind = context.create_bind

        def create_legacy_bind(*arguments, **options):
            return replace(create_bind(*arguments, **options), accepts_mixed_batches=False, features=0)

        context.create_bind = create_legacy_bind

    def _get_data_file_size(self):
        # `db.env` would wait for a pending checkpoint.
        env = self.broker.store.db._env
        return (env.info()["last_pgno"] + 1) * env.stat()["psize"]
