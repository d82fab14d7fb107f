"""The copy of a source's offsets in its consumer group, which outlives the node's store."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from confluent_kafka import Consumer, KafkaException, TopicPartition

from qmgr.bridges.assignment import Assignment
from qmgr.bridges.kafka.offsets import Position, SourceState
from qmgr.bridges.kafka.topic import QUERY_TIMEOUT
from qmgr.config.model import KafkaBridge


class CommitMetadata(msgspec.Struct, frozen=True):
    """Committed with each offset, as JSON: the committing node, and its `SourceState` for the partition."""

    node: str
    topic_id: str | None
    key_suffix: str
    first_offset: int
    replay_end_offset: int = 0
    truncation_count: int = 0


class GroupCommit(NamedTuple):
    """The group's last commit for one partition."""

    offset: int
    #: None if release 0.1.0 or other software committed the offset.
    metadata: CommitMetadata | None

    @property
    def stored_end_offset(self) -> int:
        """The offset below which records have been stored. It exceeds `offset` while they are being replayed."""
        return max(self.offset, self.metadata.replay_end_offset if self.metadata else 0)


def fetch_commits(consumer: Consumer, topic: str, partition_count: int) -> dict[int, GroupCommit]:
    """Return the group's commits by partition. Partitions without a committed offset are absent."""
    partitions = [TopicPartition(topic, number) for number in range(partition_count)]
    commits = {}
    for topic_partition in consumer.committed(partitions, QUERY_TIMEOUT) if partitions else ():
        if topic_partition.error:
            raise KafkaException(topic_partition.error)
        if topic_partition.offset >= 0:
            commits[topic_partition.partition] = GroupCommit(
                topic_partition.offset, _decode_metadata(topic_partition.metadata)
            )
    return commits


def commit_positions(
    consumer: Consumer, assignment: Assignment[KafkaBridge], state: SourceState, positions: Mapping[int, Position]
) -> None:
    """Copy stored `positions` to the group asynchronously. If that fails, the next call repairs it."""
    offsets = []
    for partition, position in positions.items():
        metadata = CommitMetadata(
            node=assignment.node,
            topic_id=state.topic_id,
            key_suffix=state.key_suffix,
            first_offset=min(state.first_offsets.get(partition, 0), position.offset),
            replay_end_offset=state.replay_end_offsets.get(partition, 0),
            truncation_count=state.truncation_counts.get(partition, 0),
        )
        encoded_metadata = msgspec.json.encode(metadata).decode()
        offsets.append(TopicPartition(assignment.endpoint.topic, partition, position.offset, encoded_metadata))
    consumer.commit(offsets=offsets, asynchronous=True)


def _decode_metadata(text: str | None) -> CommitMetadata | None:
    try:
        return msgspec.json.decode(text or "", type=CommitMetadata)
    except msgspec.DecodeError:
        return None
