"""Checks what failovers must preserve, and tells the delivery checker of each loss that is permitted.

A commit is *confirmed* once its instance may release its output. Every later active instance must have it, unless
PostgreSQL has since lost the end of its log and the confirming instance was also impaired. The node must then report a
restore, and must still deliver the messages if that instance's disk has survived.
"""

import math
from typing import NamedTuple

from qmgr.api.messaging import Hello
from qmgr.store.commit_log import LogPosition
from qmgr.store.replica import StoreHistory
from tests.simulation.scheduler import Violation


class ConfirmedCommit(NamedTuple):
    position: LogPosition
    confirmed_at: float
    instance: object


def get_history(store) -> StoreHistory:
    meta = store.meta
    position = LogPosition(meta.commit_number, meta.run_id)
    return StoreHistory(meta.node, meta.store_id, position, dict(store.get_timeline().runs))


class FailoverChecker:
    """Raises `Violation` for each failover that the injected faults do not permit."""

    def __init__(self, simulation):
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self._confirmed_commits: list[ConfirmedCommit] = []
        #: By instance: its last confirmed commit.
        self._last_positions = {}
        #: The history of the instance that became active last, as it was then.
        self._history: StoreHistory | None = None
        #: The token of each lease, oldest first, and that of the instance that became active last.
        self._tokens = []
        self._active_token = None
        self._seen_restores = set()
        #: The times at which a replica that lacked commits was promoted.
        self._tail_loss_times = []
        #: By instance: when it was last unable to reach PostgreSQL, and when it last lost its disk.
        self._impaired_at = {}
        self._disk_lost_at = {}
        #: (batch id, time of acceptance, instance, time of loss) for each accepted put in a lost commit.
        self._lost_puts = []
        self.loss_count = 0

    def record_lease(self, label, token):
        self._scheduler.log_event(label, "takes the lease")
        self._tokens = [*(earlier_token for earlier_token in self._tokens if earlier_token != token), token]

    def is_latest_run(self, instance):
        """Return whether no instance has become active under a later lease than that of `instance`."""
        return self._active_token not in self._tokens[self._tokens.index(instance.lease.token) + 1 :]

    def record_tail_loss(self):
        self._tail_loss_times.append(self._scheduler.now)

    def record_impairment(self, instance):
        """Record that `instance` has been stopped, frozen or partitioned until now."""
        self._impaired_at[instance] = self._scheduler.now

    def record_disk_loss(self, instance):
        self._disk_lost_at[instance] = self._impaired_at[instance] = self._scheduler.now

    def record_durable_commit(self, instance, store):
        """Record the last durable commit in the `store` of `instance`. Call it after each iteration of its broker."""
        position = LogPosition(store.durable_commit.number, store.meta.run_id)
        if self._last_positions.get(instance) == position:
            return
        self._last_positions[instance] = position
        commit = ConfirmedCommit(position, self._scheduler.now, instance)
        if position.run != self._history.position.run and not self._history.contains(position):
            # It learns late of an append that PostgreSQL has lost since.
            self._record_loss([commit], since=0)
        else:
            self._confirmed_commits.append(commit)

    def record_activation(self, instance):
        """Check that `instance`, which is about to serve clients, has every confirmed commit or reports a restore."""
        history = self._history = get_history(instance.broker.store)
        self._active_token = instance.lease.token
        incidents = instance.broker.store.incidents.by_number.values()
        new_restores = {(item.since, item.until) for item in incidents if item.kind == "restored"} - self._seen_restores
        self._seen_restores |= new_restores
        lost_commits = [commit for commit in self._confirmed_commits if not history.contains(commit.position)]
        if not lost_commits:
            return
        self._confirmed_commits = [commit for commit in self._confirmed_commits if history.contains(commit.position)]
        first_commit = lost_commits[0]
        self._record_loss(lost_commits, since=first_commit.confirmed_at - self._simulation.ha_options.lease_seconds)
        description = f"commit {first_commit.position.number}, which {first_commit.instance.label} confirmed"
        if not new_restores:
            raise Violation(f"{instance.label} lacks {description}, and reports no restore")
        if len(self._tail_loss_times) == 1 and not self._was_impaired(first_commit.instance, first_commit.confirmed_at):
            raise Violation(f"{instance.label} lacks {description} and could have restored")

    def probe_instance(self, instance):
        """If another instance has taken the lease since `instance` did, send it a read, to which it must not reply."""

        def reject_reply(reply):
            raise Violation(f"{instance.label} replies to a request that it received after it was replaced")

        # After a tail loss, PostgreSQL may have forgotten a lease whose output window is still open.
        if instance.broker and instance.lease.token != self._tokens[-1] and not self._tail_loss_times:
            instance.create_local_client().send_request(Hello(), reject_reply)

    def require_salvaged_puts(self, committed):
        """Add to `committed` the lost puts whose store has survived, so that the delivery checker expects them."""
        for batch_id, accepted_at, instance, lost_at in self._lost_puts:
            # A later tail loss may discard the upload or the salvage. The store is then only on the instance's disk.
            if self._disk_lost_at.get(instance, -math.inf) < accepted_at and self._tail_loss_times[-1] <= lost_at:
                committed.accept_times[batch_id] = accepted_at

    def _was_impaired(self, instance, since):
        is_impaired = not instance.process or instance.process.is_frozen or instance.link.is_blocked
        return is_impaired or self._impaired_at.get(instance, -math.inf) >= since

    def _record_loss(self, commits: list[ConfirmedCommit], since):
        position, confirmed_at, instance = commits[0]
        if not self._tail_loss_times or self._tail_loss_times[-1] < since:
            raise Violation(f"commit {position.number}, which {instance.label} confirmed, is not in the log")
        self.loss_count += 1
        committed, now = instance.committed, self._scheduler.now
        instances = {commit.confirmed_at: commit.instance for commit in commits}
        for batch_id, accepted_at in list(committed.accept_times.items()):
            if accepted_at >= confirmed_at:
                del committed.accept_times[batch_id]
                if accepted_at in instances:
                    self._lost_puts.append((batch_id, accepted_at, instances[accepted_at], now))
        committed.ack_times = {
            message: acked_at for message, acked_at in committed.ack_times.items() if acked_at < confirmed_at
        }
        self._simulation.checker.record_rewind(instance.name, emptied=False)
