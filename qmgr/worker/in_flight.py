"""Tracks a worker's jobs, from the start of their handlers until the node has confirmed their outcomes.

The caller holds the connection's lock, as do the callbacks of replies.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Final

from qmgr.api.limits import MAX_INLINE
from qmgr.api.messaging import Settlement, Verdict
from qmgr.client.batch_merge import merge_puts
from qmgr.client.connection import Connection
from qmgr.client.message import Message, build_settlements
from qmgr.client.prepared import PreparedPut
from qmgr.client.run_buffer import RunBuffer
from qmgr.client.settlement_batcher import SettlementBatcher
from qmgr.errors import LeaseLost, NoSpace, QmgrError
from qmgr.worker.outcome import Outcome, compute_backoff, log_event

#: This many settlements fit in one request even if every reason has the maximum length.
MAX_SETTLEMENTS: Final = 1000


@dataclass(slots=True, eq=False)
class Job:
    """The processing of one message."""

    #: The message under its latest lease.
    message: Message
    outcome: Outcome | None = None
    #: The message was redelivered under a new lease after its outcome had been sent under the old one.
    has_new_lease: bool = False


class InFlightJobs:
    """The jobs that are running or whose outcomes are unconfirmed. `on_settled` is called after each confirmation."""

    def __init__(self, connection: Connection, buffer: RunBuffer, on_settled: Callable[[], None]) -> None:
        self._buffer = buffer
        self.jobs: set[Job] = set()
        self._batcher = SettlementBatcher(connection, self._send_accumulated, after_reply=on_settled)
        #: The jobs whose leases were lost, by queue and message id.
        self._orphaned_jobs: dict[tuple[str, str], Job] = {}
        self._jobs_by_outcome: dict[Outcome, list[Job]] = {}
        self._publishing_jobs: deque[tuple[Job, Outcome]] = deque()
        #: Whether the node accepts mixed batches.
        self.may_mix = False

    def settle_job(self, job: Job, outcome: Outcome) -> None:
        """Send `outcome` to the node, in a batch with others if an earlier request is in flight."""
        job.outcome = outcome
        if outcome.puts:
            self._publishing_jobs.append((job, outcome))
        else:
            self._jobs_by_outcome.setdefault(outcome, []).append(job)
            if self._buffer.successor_states:
                self._update_run(job, is_acked=outcome.verdict is Verdict.ACK)
        self._batcher.send_if_idle()

    def mark_leases_lost(self) -> None:
        """Record that the connection was lost. The node will redeliver the jobs' messages, possibly to this worker."""
        self._orphaned_jobs = {(job.message.queue, job.message.id): job for job in self.jobs}

    @property
    def has_orphaned_jobs(self) -> bool:
        """Whether a job that has lost its lease is still in flight."""
        return not self.jobs.isdisjoint(self._orphaned_jobs.values())

    def reattach_jobs(self, messages: Iterable[Message]) -> list[Message]:
        """Give each job whose message is redelivered in `messages` the new lease. Return the other messages."""
        new_messages = []
        for message in messages:
            job = self._orphaned_jobs.pop((message.queue, message.id), None)
            if job and job in self.jobs:
                job.message, job.has_new_lease = message, True
            else:
                new_messages.append(message)
        return new_messages

    def _update_run(self, job: Job, *, is_acked: bool) -> None:
        if is_acked:
            self._buffer.advance_run(job.message)
        else:
            self._buffer.end_run(job.message)

    def _send_accumulated(self) -> None:
        jobs_by_outcome, self._jobs_by_outcome = self._jobs_by_outcome, {}
        batch: list[Settlement] = []
        jobs: list[Job] = []
        for number, (outcome, group) in enumerate(jobs_by_outcome.items(), 1):
            batch += build_settlements([job.message for job in group], outcome.verdict, outcome.delay, outcome.reason)
            jobs += group
            if len(batch) >= MAX_SETTLEMENTS or number == len(jobs_by_outcome):
                self._send_request(batch, jobs, puts=())
                batch, jobs = [], []
        # Only one request with puts is sent at a time, so that a rejection cannot reorder publications.
        publishing_jobs: list[tuple[Job, Outcome]] = []
        size = 0
        while self._publishing_jobs and len(publishing_jobs) < MAX_SETTLEMENTS:
            _, outcome = self._publishing_jobs[0]
            size += sum(put.size for put in outcome.puts)
            if publishing_jobs and size > MAX_INLINE:
                break
            publishing_jobs.append(self._publishing_jobs.popleft())
        if publishing_jobs:
            self._send_publications(publishing_jobs)

    def _send_publications(self, publishing_jobs: list[tuple[Job, Outcome]]) -> None:
        puts = merge_puts([put for _, outcome in publishing_jobs for put in outcome.puts], may_mix=self.may_mix)
        message_ids = (message_id for put in puts for message_id in put.get_message_ids())
        job_settlements = []
        for job, outcome in publishing_jobs:
            (settlement,) = build_settlements(job.message, outcome.verdict)
            message_count = sum(batch.count for put in outcome.puts for batch in put.request.batches)
            settlement.published = list(islice(message_ids, message_count))
            job_settlements.append(settlement)
        self._send_request(job_settlements, [job for job, _ in publishing_jobs], puts)

    def _send_request(self, batch: list[Settlement], jobs: list[Job], puts: Sequence[PreparedPut]) -> None:
        for job in jobs:
            job.has_new_lease = False
        self._batcher.send_settlements(batch, partial(self._handle_reply, jobs, bool(puts)), puts)

    def _handle_reply(self, jobs: list[Job], has_puts: bool, error: QmgrError | None) -> None:
        if error and has_puts and len(jobs) > 1:
            # The connection never times out, so the request had no effect. Sent separately, only the faulty jobs fail.
            for job in jobs:
                assert job.outcome
                self._send_publications([(job, job.outcome)])
        else:
            self.jobs.difference_update(jobs)
            # The node can reject a publication, which retries or fails its job, so a successor waits for this reply.
            for job in jobs if has_puts else ():
                self._update_run(job, is_acked=error is None)
            if error:
                self._handle_rejection(jobs, error, has_puts=has_puts)
        if not self.jobs:
            self._orphaned_jobs.clear()

    def _handle_rejection(self, jobs: list[Job], error: QmgrError, *, has_puts: bool) -> None:
        retries = [(job, job.outcome) for job in jobs if job.has_new_lease and job.outcome]
        message = jobs[0].message
        if not retries and has_puts and not isinstance(error, LeaseLost):
            log_event(logging.ERROR, "publish refused", id=message.id, reason=str(error))
            verdict = Verdict.RETRY if isinstance(error, NoSpace) else Verdict.FAIL
            retries = [(jobs[0], Outcome(verdict, str(error), compute_backoff(message.attempt)))]
        elif not retries:
            log_event(logging.WARNING, "outcome not recorded", queue=message.queue, reason=str(error))
        for job, outcome in retries:
            self.jobs.add(job)
            self.settle_job(job, outcome)
