"""Stores the messages that arrive in one loop iteration, on any connection, in shared batches.

It serves the protocols whose clients leave the choice of a message's id to the node. A batch is stored only if all of
its messages fit. After a rejection, the next message is tried alone, and each success doubles the size of the next
batch. So a message never fails because of another client's, and never precedes an earlier one.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Final, NamedTuple, Protocol, cast

import trio

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED, SEGMENT_TARGET
from qmgr.api.messaging import Accepted
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import build_message_ids
from qmgr.client.targets import TargetOptions, TargetTuple, convert_expiry, replace_expiry, validate_target
from qmgr.config import Network
from qmgr.errors import Forbidden, NoSpace, NotFound, PutInhibited, QmgrError, QueueFull
from qmgr.handlers.puts import PutPlan
from qmgr.handlers.targets import resolve_target
from qmgr_channels.envelope import MAX_BATCH_COUNT
from qmgr_channels.timers import Timer

#: One loop iteration tries at most this many batches. The remaining messages wait for the next one.
MAX_BATCHES_PER_ITERATION: Final = 64
#: These errors concern a target and not one message, so they reject the rest of a run too.
_TARGET_ERRORS: Final = (Forbidden, NoSpace, NotFound, PutInhibited, QueueFull)


class StoredMessage(NamedTuple):
    """The result of a successful put."""

    id: str
    #: The dedupe key was known, so nothing was stored, and `id` is that of the first message.
    is_duplicate: bool
    #: For a publish, the number of destinations that its routes select. Otherwise None.
    copy_count: int | None


PutResult = StoredMessage | QmgrError


class BatchedMessage(Protocol):
    """A message that is neither a request nor a reply, and whose `body` has at most `MAX_BATCHED` bytes."""

    @property
    def body(self) -> bytes: ...

    @property
    def fields(self) -> Fields: ...

    @property
    def ttl(self) -> int | None:
        """The milliseconds until it expires. With None, the expiry of its target applies."""


class StoredBatch:
    """A shared batch that has been stored."""

    def __init__(self, batch_id: bytes, count: int, put_reply: Accepted) -> None:
        self.count = count
        self._batch_id = batch_id
        self._put_reply = put_reply
        #: By index: the errors of the messages that were left out for a dedupe conflict.
        self.errors = {conflict.index: conflict.to_error() for conflict in put_reply.conflicts}

    @cached_property
    def message_ids(self) -> list[str]:
        """The id of each message. A duplicate has the id of its original."""
        return build_message_ids([(self._batch_id, self.count)], self._put_reply)

    @cached_property
    def duplicate_indexes(self) -> set[int]:
        """The indexes of the messages whose dedupe key was known."""
        return {duplicate.index for duplicate in self._put_reply.duplicates}


class PutRun:
    """Consecutive messages of one client for one target. A subclass receives their results, in order."""

    __slots__ = ("copy_count", "messages", "network", "result_count", "target_options")
    #: The config under which the put was authorized.
    network: Network
    #: As `StoredMessage.copy_count`. It is set before a call of `handle_stored`.
    copy_count: int | None

    def __init__(self, target_options: TargetOptions) -> None:
        self.target_options = target_options
        self.messages: list[BatchedMessage] = []
        #: How many of the messages have a result. It includes those of the current call.
        self.result_count = 0

    def authorize(self) -> None:
        """Raise a `QmgrError` if the put is no longer allowed. It is called only if the config has changed."""
        raise NotImplementedError

    def handle_stored(self, count: int, batch: StoredBatch, start_index: int) -> None:
        """Report that `count` more messages are in `batch` from `start_index`. Release that only after the commit."""
        raise NotImplementedError

    def handle_rejection(self, count: int, error: QmgrError) -> None:
        """Report that `count` more messages were not stored."""
        raise NotImplementedError


@dataclass(slots=True)
class _SingleMessage:
    body: bytes
    fields: Fields
    ttl: None = None


class _SinglePut(PutRun):
    __slots__ = ("_authorize", "_on_result")

    def __init__(
        self, target_options: TargetOptions, authorize: Callable[[], object], on_result: Callable[[PutResult], object]
    ) -> None:
        super().__init__(target_options)
        self._authorize = authorize
        self._on_result = on_result

    def authorize(self) -> None:
        self._authorize()

    def handle_stored(self, count: int, batch: StoredBatch, start_index: int) -> None:
        is_duplicate = start_index in batch.duplicate_indexes
        self._on_result(StoredMessage(batch.message_ids[start_index], is_duplicate, self.copy_count))

    def handle_rejection(self, count: int, error: QmgrError) -> None:
        self._on_result(error)


class PutBatcher:
    """The messages that wait for the next loop iteration, in the order of their arrival."""

    def __init__(self, broker: Broker, wake_driver: Callable[[], None]) -> None:
        self._broker = broker
        self._wake_driver = wake_driver
        self._session = Session("a shared batch", allows_routed_targets=True)
        self._runs: deque[PutRun] = deque()
        self._timer = Timer(broker.timers, self._store_messages)
        self._is_storing = False
        #: The newest run, for as long as its owner may append to its `messages`.
        self.open_run: PutRun | None = None

    def add_run(self, run: PutRun) -> None:
        """Store the messages of `run`, which the caller has authorized, in this loop iteration or a later one."""
        if not self._runs:
            self._timer.schedule_after(0)
            self._wake_driver()
        run.network = self._broker.network
        self._runs.append(run)
        self.open_run = run

    def add_message(
        self,
        target_options: TargetOptions,
        body: bytes,
        fields: Fields,
        authorize: Callable[[], object],
        on_result: Callable[[PutResult], object],
    ) -> None:
        """Put a message that is neither a request nor a reply, and whose `body` has at most `MAX_BATCHED` bytes.

        The caller must have authorized the put. If the config changes before the message is stored, `authorize` is
        called, and may raise a `QmgrError`. `on_result` is called in a later iteration, in the order of the calls, and
        must not release its argument before the next commit. A caller that must keep the order of this message and a
        later request waits for `on_result` before it sends that request.
        """
        assert len(body) <= MAX_BATCHED
        run = _SinglePut(target_options, authorize, on_result)
        run.messages.append(_SingleMessage(body, fields))
        self.add_run(run)

    async def put_message(
        self, target_options: TargetOptions, body: bytes, fields: Fields, authorize: Callable[[], object]
    ) -> StoredMessage:
        """As `add_message`, but return the result once it is durable, or raise it. Cancelling does not undo the put."""
        commit_event = trio.Event()
        results: list[PutResult] = []

        def handle_result(result: PutResult) -> None:
            results.append(result)
            self._broker.call_after_commit(commit_event.set)

        self.add_message(target_options, body, fields, authorize, handle_result)
        await commit_event.wait()
        if isinstance(results[0], QmgrError):
            raise results[0]
        return results[0]

    def store_through(self, last_run: PutRun) -> None:
        """Store the messages up to the end of `last_run` now. Within a result's callback, it does nothing."""
        if not self._is_storing:
            self._store_batches(lambda batch_count: last_run.result_count < len(last_run.messages))

    def _store_messages(self) -> None:
        db = self._broker.store.db
        self._store_batches(
            lambda batch_count: (
                not batch_count or (batch_count < MAX_BATCHES_PER_ITERATION and not db.is_checkpoint_overdue)
            )
        )

    def _store_batches(self, should_continue: Callable[[int], bool]) -> None:
        """Store batches for as long as `should_continue` returns True for the number that have been tried."""
        max_count, batch_count = MAX_BATCH_COUNT, 0
        self._is_storing = True
        while self._runs and should_continue(batch_count):
            batch_count += 1
            self.open_run = None
            first_run = self._runs[0]
            remaining_count = len(first_run.messages) - first_run.result_count
            is_single_message = max_count == 1 or len(self._runs) == remaining_count == 1
            replies: list[object] = []
            self._broker.run_handler_step(Call(self._session, replies.append), partial(self._store_batch, max_count))
            (reply,) = replies
            if isinstance(reply, QmgrError):
                max_count = 1
                if is_single_message:
                    rejected_count = remaining_count if isinstance(reply, _TARGET_ERRORS) else 1
                    self._advance_run(first_run, rejected_count)
                    first_run.handle_rejection(rejected_count, reply)
            else:
                max_count = min(2 * max_count, MAX_BATCH_COUNT)
                self._report_batch(cast(StoredBatch, reply))
        self._is_storing = False
        if self._runs:
            self._timer.schedule_after(0)
        else:
            self._timer.cancel()

    def _advance_run(self, run: PutRun, count: int) -> None:
        run.result_count += count
        if run.result_count == len(run.messages):
            self._runs.popleft()

    def _report_batch(self, batch: StoredBatch) -> None:
        index, message_count, errors = 0, batch.count, batch.errors
        while index < message_count:
            run = self._runs[0]
            if index in errors:
                count = 1
                self._advance_run(run, count)
                run.handle_rejection(count, errors[index])
            else:
                count = min(len(run.messages) - run.result_count, message_count - index)
                if errors:
                    count = next((offset for offset in range(count) if index + offset in errors), count)
                self._advance_run(run, count)
                run.handle_stored(count, batch, index)
            index += count

    def _store_batch(self, max_count: int) -> StoredBatch:
        """Store up to `max_count` of the oldest messages and return their batch, or raise and store none."""
        context, builder = self._broker.context, MixedBatchBuilder()
        network, add_message, bodies = context.network, builder.add_message, builder.bodies
        copy_counts: dict[TargetTuple, int | None] = {}
        for run in self._runs:
            expiry = run.target_options.expiry
            target = run.target_options if expiry is None else replace_expiry(run.target_options, None)
            if len(bodies) == max_count or not builder.has_space_for(target):
                break
            if run.network is not network:
                run.authorize()
            if target not in copy_counts:
                resolved_target = resolve_target(context, validate_target(target), self._session)
                copy_counts[target] = len(resolved_target.destinations) if resolved_target.is_routed else None
            run.copy_count = copy_counts[target]
            default_ttl = None if expiry is None else convert_expiry(expiry)
            first_index = len(bodies)
            for message in run.messages[run.result_count : run.result_count + max_count - first_index]:
                index = add_message(message.body, message.fields)
                if ttl := message.ttl or default_ttl:
                    (builder.ttls or builder.create_ttl_column())[index] = ttl
                if builder.size >= SEGMENT_TARGET:
                    break
            builder.indexes_by_target.setdefault(target, []).extend(range(first_index, len(bodies)))
        message_count = len(bodies)
        put = builder.seal_put()
        put.request.skip_conflicts = True
        return StoredBatch(builder.id, message_count, PutPlan(context, put.request, self._session).execute())
