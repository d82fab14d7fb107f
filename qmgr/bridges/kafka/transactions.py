"""Writes records to a destination's topic in Kafka transactions.

Each transaction also commits a token, as the offset of partition 0 in a consumer group that is named like the
transactional id. That is the only value outside a topic that Kafka commits atomically with records.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from qmgr.bridges.context import RETRY_DELAY
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.identifiers import compute_transactional_id
from qmgr.bridges.kafka.topic import POLL_TIMEOUT, QUERY_TIMEOUT, Interrupted
from qmgr.bridges.kafka.topic_limits import fetch_topic_limits
from qmgr.bridges.report import BridgeReport
from qmgr.errors import BadRequest

T = TypeVar("T")
#: Seconds that a stop waits for the open transaction to commit.
STOP_TIMEOUT: Final = 3.0
#: Seconds after which an operation that Kafka has not completed is reported.
_REPORT_DELAY: Final = 5.0
#: Seconds after which a step of a commit ends the process. After an outage, librdkafka may never reconnect to the
#: transaction's coordinator, and only a new producer recovers.
_COMMIT_TIMEOUT: Final = 10.0
#: Errors with which Kafka rejects a whole batch because of one invalid record.
_RECORD_ERRORS: Final = frozenset(
    {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD}
)
_EXCEEDS_BUFFER: Final = KafkaError(KafkaError.MSG_SIZE_TOO_LARGE, "it is too large for queue.buffering.max.kbytes")
_UNACKNOWLEDGED: Final = KafkaError(KafkaError._TIMED_OUT, "Kafka has not acknowledged a write", retriable=True)


class Record(NamedTuple):
    """The contents of one Kafka record."""

    value: bytes | None
    key: bytes | None
    headers: list[tuple[str, str | bytes | None]]


class RecordRejected(BadRequest):
    """Kafka rejected one of a transaction's records, and the transaction has been aborted."""

    #: By index in the transaction: the reason for each record that is known to be invalid. It may be empty.
    reasons: dict[int, str]


class _ResumableCall:
    """Runs `call` in `executor`. Calling it waits for up to `POLL_TIMEOUT`, and calling it again resumes that wait."""

    def __init__(self, executor: ThreadPoolExecutor, call: Callable[[], None]) -> None:
        self._executor = executor
        self._call = call
        self._future: Future[None] | None = None

    def __call__(self) -> None:
        future = self._future = self._future or self._executor.submit(self._call)
        if not wait([future], POLL_TIMEOUT).done:
            raise KafkaException(_UNACKNOWLEDGED)
        self._future = None
        future.result()


class TransactionalWriter:
    """Its methods wait until Kafka responds. They raise `Interrupted` after a stop, or `KafkaException`."""

    def __init__(self, context: KafkaContext, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called repeatedly during a wait."""
        self._context = context
        self._on_wait = on_wait
        self._topic = context.assignment.endpoint.topic
        self.transactional_id = compute_transactional_id(context.assignment)
        defaults = {
            "linger.ms": 2,
            "message.max.bytes": min(context.assignment.max_message_size + (1 << 20), 1_000_000_000),
            # The Java client's partitioner, so that a key maps to the same partition for every producer.
            "partitioner": "murmur2_random",
            # A broker asks for a retry while it completes the previous transaction, which takes milliseconds.
            "retry.backoff.ms": 5,
        }
        fixed_settings = {"transactional.id": self.transactional_id, "delivery.report.only.error": True}
        self._settings = context.build_settings(defaults, fixed_settings)
        self._producer = Producer(self._settings)
        self._group_metadata: Any = None
        #: The errors of the open transaction, by the index of their record.
        self._errors: dict[int, KafkaError] = {}
        self._stop_deadline = math.inf
        self._executor = ThreadPoolExecutor(1)

    def start(self) -> int | None:
        """Fence earlier processes and end their transaction. Return the token of the last committed one, or None."""
        self._retry_call(partial(self._producer.init_transactions, RETRY_DELAY))
        # Only a read_committed consumer waits until the offset of a transaction that is being committed is visible.
        settings = {"group.id": self.transactional_id, "enable.auto.commit": False, "isolation.level": "read_committed"}
        with closing(Consumer(self._context.build_settings({}, {**settings, "statistics.interval.ms": 0}))) as consumer:
            self._group_metadata = consumer.consumer_group_metadata()
            (partition,) = self._retry_call(lambda: consumer.committed([TopicPartition(self._topic, 0)], QUERY_TIMEOUT))
        if partition.error and partition.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(partition.error)
        return partition.offset if partition.offset >= 0 else None

    def poll_events(self) -> None:
        """Run the producer's callbacks, which report the bridge's state."""
        self._producer.poll(0)

    def write_records(self, records: list[Record], token: int, before_commit: Callable[[], None]) -> None:
        """Commit `records` with `token`, after `before_commit` has returned. Raises `RecordRejected`."""
        producer = self._producer
        self._errors.clear()
        producer.begin_transaction()
        for index, record in enumerate(records):
            if not self._buffer_record(index, record):
                self._retry_call(self._flush_records)
                if not self._buffer_record(index, record):
                    self._errors[index] = _EXCEEDS_BUFFER
            if self._errors:
                break
        else:
            before_commit()
            self._retry_call(self._flush_records)
        if self._errors:
            self._abort_transaction(records)
        self._commit_transaction(token)

    def write_token(self, token: int) -> None:
        """Commit `token` in a transaction without records."""
        self._retry_call(self._check_topic)
        self._producer.begin_transaction()
        self._commit_transaction(token)

    def _check_topic(self) -> None:
        """Raise unless the topic exists. Unlike an offset's commit, the query lets a broker create it automatically."""
        error = self._producer.list_topics(self._topic, QUERY_TIMEOUT).topics[self._topic].error
        if error:
            raise KafkaException(KafkaError(error.code(), error.str(), retriable=True))

    def _commit_transaction(self, token: int) -> None:
        producer = self._producer
        offsets = [TopicPartition(self._topic, 0, token)]
        # While the coordinator is down, this call ignores its timeout and blocks for `socket.timeout.ms`.
        send_offsets = partial(producer.send_offsets_to_transaction, offsets, self._group_metadata, QUERY_TIMEOUT)
        self._retry_call(_ResumableCall(self._executor, send_offsets), _COMMIT_TIMEOUT)
        self._retry_call(partial(producer.commit_transaction, RETRY_DELAY), _COMMIT_TIMEOUT)

    def _abort_transaction(self, records: list[Record]) -> None:
        record_errors = {index: error for index, error in self._errors.items() if error.code() in _RECORD_ERRORS}
        if not record_errors:
            first_error = next(iter(self._errors.values()))
            # The next process aborts the transaction, if Kafka's timeout has not.
            raise KafkaException(KafkaError(first_error.code(), f"{self._topic}: {first_error.str()}"))
        # After `abort_transaction`, librdkafka can skip sequence numbers, which is fatal. A new producer aborts too.
        self._producer.purge(blocking=False)
        self._producer.poll(0)
        self._producer = Producer(self._settings)
        self._retry_call(partial(self._producer.init_transactions, RETRY_DELAY))
        # If the broker names a batch's invalid records, the others get this error. Otherwise all get the batch's.
        has_named_records = KafkaError._INVALID_DIFFERENT_RECORD in {error.code() for error in self._errors.values()}
        rejection = RecordRejected(_format_rejection(next(iter(record_errors.values())).str()))
        # All records of a rejected batch get their errors in one poll, so a single error is that record's own.
        rejection.reasons = {
            index: _format_rejection(error.str())
            for index, error in record_errors.items()
            if len(record_errors) == 1 or (has_named_records and error.code() == KafkaError.INVALID_RECORD)
        }
        limits = fetch_topic_limits(self._context)
        for index, record in enumerate(records):
            if violation := limits.find_violation(record.key, record.value):
                rejection.reasons[index] = _format_rejection(violation)
        raise rejection

    def _buffer_record(self, index: int, record: Record) -> bool:
        """Add `record` to the producer's buffer. Returns False if the buffer is full."""
        on_delivery = partial(self._on_delivery, index)
        try:
            self._producer.produce(
                self._topic, record.value, record.key, headers=record.headers, on_delivery=on_delivery
            )
        except BufferError:
            return False
        except KafkaException as error:
            # If an earlier record has failed the transaction, its delivery report has the cause.
            self._producer.poll(0)
            self._errors[index] = error.args[0]
        return True

    def _flush_records(self) -> None:
        if self._producer.flush(POLL_TIMEOUT):
            raise KafkaException(_UNACKNOWLEDGED)

    def _on_delivery(self, index: int, error: KafkaError | None, _: Any) -> None:
        if error:
            self._errors[index] = error

    def _retry_call(self, call: Callable[[], T], timeout: float = math.inf) -> T:
        """Repeat `call` while its error is temporary, for up to `timeout` seconds."""
        context, started_at = self._context, time.monotonic()
        while True:
            try:
                result = call()
            except KafkaException as exception:
                error = exception.args[0]
                if not (error.retriable() or error.code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT)):
                    raise
            else:
                context.set_thread_problem(None)
                return result
            self._producer.poll(0.01)
            self._on_wait()
            now = time.monotonic()
            if now - started_at > timeout:
                raise KafkaException(KafkaError(error.code(), f"{self._topic}: {error.str()}"))
            if now - started_at > _REPORT_DELAY:
                context.set_thread_problem(BridgeReport("retrying", f"{self._topic}: {error.str()}"))
            if context.stopping.is_set():
                self._stop_deadline = min(self._stop_deadline, now + STOP_TIMEOUT)
            if now > self._stop_deadline:
                raise Interrupted


def _format_rejection(cause: str) -> str:
    return f"Kafka refused it: {cause}"
