"""One consumer of a source: fetches its partitions from their stored positions, and handles offsets out of range."""

import math
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Final

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from qmgr.bridges.context import RETRY_DELAY
from qmgr.bridges.kafka import gaps
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.group_offsets import commit_positions
from qmgr.bridges.kafka.offsets import Checkpoint, Position
from qmgr.bridges.kafka.publisher import Publisher
from qmgr.bridges.kafka.topic import POLL_TIMEOUT, QUERY_TIMEOUT, Interrupted, TopicClient, TopicInfo, create_consumer
from qmgr.bridges.report import BridgeReport
from qmgr.client.sync import Client

BATCH_SIZE: Final = 2000
#: Minimum seconds between commits to the consumer group. After a restore, only committed records are marked.
GROUP_COMMIT_INTERVAL: Final = 0.1
#: Seconds between commits of unchanged offsets, which keep them from expiring.
IDLE_GROUP_COMMIT_INTERVAL: Final = 2.0


class Reader:
    """Reads `partitions` in one thread, starting at their positions in `checkpoint`."""

    def __init__(
        self,
        context: KafkaContext,
        client: Client,
        topic_client: TopicClient,
        checkpoint: Checkpoint,
        partitions: Sequence[int],
    ) -> None:
        self._context = context
        self._topic = context.assignment.endpoint.topic
        self._topic_client = topic_client
        self._state = checkpoint.state
        #: The stored positions. The publisher advances them.
        self._positions = {partition: checkpoint.positions.get(partition, Position()) for partition in partitions}
        self._publisher = Publisher(context, client, checkpoint.state, self._positions)

    def run(self, topic: TopicInfo, interrupt_event: threading.Event) -> None:
        """Read until `interrupt_event` is set, or raise `Interrupted` if the checkpoint must be loaded again."""
        with closing(create_consumer(self._context)) as consumer:
            self._assign_partitions(consumer, self._positions)
            committed_at = -math.inf
            committed_positions: dict[int, Position] = {}
            try:
                while not interrupt_event.is_set():
                    self._context.set_stored_offsets(self._positions)
                    is_idle = self._positions == committed_positions
                    interval = IDLE_GROUP_COMMIT_INTERVAL if is_idle else GROUP_COMMIT_INTERVAL
                    if time.monotonic() >= committed_at + interval:
                        committed_at, committed_positions = time.monotonic(), dict(self._positions)
                        commit_positions(consumer, self._context.assignment, self._state, self._positions)
                    self._read_batch(consumer, topic)
            finally:
                self._context.set_thread_problem(None)
                commit_positions(consumer, self._context.assignment, self._state, self._positions)

    def _read_batch(self, consumer: Consumer, topic: TopicInfo) -> None:
        # `consume` alone would block for its whole timeout unless the batch fills.
        first_message = consumer.poll(POLL_TIMEOUT)
        records: list[Message] = []
        out_of_range_partitions: list[int] = []
        for message in [] if first_message is None else [first_message, *consumer.consume(BATCH_SIZE, 0)]:
            error = message.error()
            if error is None:
                records.append(message)
            elif error.fatal():
                raise KafkaException(error)
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                out_of_range_partitions.append(message.partition() or 0)
            else:
                self._context.set_thread_problem(BridgeReport("retrying", error.str()))
        advanced_positions = self._get_advanced_positions(consumer)
        if not (records or advanced_positions or out_of_range_partitions):
            return
        # librdkafka keeps its offsets when a topic is recreated, and a record does not carry the topic's id. Ids are
        # never reused, so if the id is unchanged after the fetch, the records are of that topic.
        self._require_same_topic(topic)
        self._publisher.publish_records(records, advanced_positions)
        for partition in out_of_range_partitions:
            self._recover_partition(consumer, topic, partition)
        self._context.set_thread_problem(None)

    def _get_advanced_positions(self, consumer: Consumer) -> dict[int, Position]:
        """Return the consumer's positions that are past the stored ones. They also advance over transaction markers."""
        current_positions = consumer.position([TopicPartition(self._topic, partition) for partition in self._positions])
        return {
            topic_partition.partition: Position(topic_partition.offset, topic_partition.leader_epoch)
            for topic_partition in current_positions
            if topic_partition.offset > self._positions[topic_partition.partition].offset
        }

    def _require_same_topic(self, topic: TopicInfo) -> None:
        current_topic = self._topic_client.fetch_info()
        if current_topic.topic_id != topic.topic_id or not current_topic.partition_count:
            raise Interrupted

    def _recover_partition(self, consumer: Consumer, topic: TopicInfo, partition: int) -> None:
        """Store an incident and a valid position for a partition that the consumer has stopped fetching."""
        assignment, offset = self._context.assignment, self._positions[partition].offset
        low_offset, _ = consumer.get_watermark_offsets(TopicPartition(self._topic, partition), QUERY_TIMEOUT)
        resume_offset = low_offset if offset < low_offset else self._find_divergence(partition)
        self._require_same_topic(topic)
        if offset < low_offset:
            gap = gaps.describe_deletion(assignment, partition, offset, low_offset)
            self._publisher.reset_position(partition, low_offset, [gap])
            consumer.incremental_unassign([TopicPartition(self._topic, partition)])
            self._assign_partitions(consumer, [partition])
            return
        if resume_offset < offset:
            gap = gaps.describe_truncation(assignment, partition, offset, resume_offset)
            self._publisher.reset_position(partition, resume_offset, [gap])
        else:
            # The offset is valid, but the broker cannot validate its leader epoch.
            self._publisher.reset_position(partition, offset, [])
            self._context.stopping.wait(RETRY_DELAY)
        # This consumer's position for the partition is past the stored one, so it must be replaced.
        raise Interrupted

    def _find_divergence(self, partition: int) -> int:
        """Return the first offset at which a truncated log may differ from what was read.

        With a reset policy, librdkafka seeks to the end of the stored leader epoch, or to the start of the log if the
        broker cannot tell that end. Its first event has the resulting offset.
        """
        overrides = {"auto.offset.reset": "earliest", "enable.partition.eof": True, "statistics.interval.ms": 0}
        with closing(create_consumer(self._context, overrides)) as consumer:
            self._assign_partitions(consumer, [partition])
            event = consumer.poll(3 * QUERY_TIMEOUT)
            if event is None:
                raise Interrupted
            error = event.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            return event.offset() or 0

    def _assign_partitions(self, consumer: Consumer, partitions: Iterable[int]) -> None:
        """Start fetching `partitions` at their stored positions."""
        positions = {partition: self._positions[partition] for partition in partitions}
        consumer.incremental_assign(
            [TopicPartition(self._topic, partition, position.offset) for partition, position in positions.items()]
        )
        for partition, position in positions.items():
            # librdkafka validates a leader epoch on a seek, but not on an assignment.
            if position.leader_epoch is not None:
                consumer.seek(
                    TopicPartition(self._topic, partition, position.offset, leader_epoch=position.leader_epoch)
                )
