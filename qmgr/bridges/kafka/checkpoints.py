"""Decides where a source starts or resumes, and which records it marks as replayed.

The checkpoint in the node's store is authoritative. The consumer group's offsets are adopted only if the store has no
checkpoint or the system has been on another node. If they remain ahead of the checkpoint, the records in between have
been stored before, and are marked as replayed.

A network has no stable identity: node names recur in other networks, and a CA can be absent, shared or replaced. A move
is therefore certain only if this store has seen the source on the committing node. Any other commit that causes records
to be skipped or replayed also causes an incident.
"""

from contextlib import closing
from enum import Enum, auto
from typing import Final

from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import replace

from qmgr.bridges.kafka import gaps
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.group_offsets import GroupCommit, fetch_commits
from qmgr.bridges.kafka.offsets import (
    Checkpoint,
    GetCheckpoint,
    GetSourceHistory,
    Position,
    ReplaceCheckpoint,
    SourceState,
)
from qmgr.bridges.kafka.topic import QUERY_TIMEOUT, Interrupted, TopicInfo, create_consumer
from qmgr.client.sync import Client
from qmgr.store.incidents import Incident

#: The kind under which release 0.1.0 recorded in the system's id map that a "latest" source had found its start.
_STARTED: Final = "qmgr.kafka.started"


class _Committer(Enum):
    """The origin of a commit in the group."""

    #: A node with this node's name.
    THIS_NODE = auto()
    #: A node on which this store has seen the source.
    PREDECESSOR = auto()
    #: Another node of the network file, or a node of another network with the same name.
    OTHER_NODE = auto()
    #: A node of another network, or one that was removed before this store was created.
    UNKNOWN_NODE = auto()
    #: Release 0.1.0 on any node, or other software.
    UNKNOWN_SOFTWARE = auto()


def load_checkpoint(context: KafkaContext, client: Client, topic: TopicInfo) -> Checkpoint:
    """Return the source's checkpoint for `topic`, after storing any change to it. Call this before a group commit.

    Raises `Interrupted` if another process changed it meanwhile, and `KafkaException` if a query fails.
    """
    group_id = context.group_id
    stored_checkpoint = client.call(GetCheckpoint(group_id))
    if stored_checkpoint and not topic.partition_count:
        return stored_checkpoint
    with closing(create_consumer(context)) as consumer:
        builder = _CheckpointBuilder(context, client, consumer, topic)
        checkpoint = builder.update_checkpoint(stored_checkpoint) if stored_checkpoint else builder.create_checkpoint()
    if checkpoint != stored_checkpoint and not client.call(
        ReplaceCheckpoint(group_id, stored_checkpoint, checkpoint, builder.incidents)
    ):
        raise Interrupted
    return checkpoint


class _CheckpointBuilder:
    """Derives one checkpoint from the group's commits, and collects the `incidents` to store with it."""

    def __init__(self, context: KafkaContext, client: Client, consumer: Consumer, topic: TopicInfo) -> None:
        self._assignment = assignment = context.assignment
        self._group_id = context.group_id
        self._is_latest = context.source.auto_offset_reset == "latest"
        self._client = client
        self._consumer = consumer
        self._topic = topic
        self._history = client.call(GetSourceHistory(context.group_id))
        all_commits = fetch_commits(consumer, assignment.endpoint.topic, topic.partition_count)
        self._commits = {
            partition: commit
            for partition, commit in all_commits.items()
            if commit.metadata is None or commit.metadata.topic_id == topic.topic_id
        }
        #: The partitions whose commit refers to an earlier topic with the same name.
        self._recreated_partitions = all_commits.keys() - self._commits.keys()
        self._skipped_ranges: dict[int, range] = {}
        self.incidents: list[Incident] = []

    def create_checkpoint(self) -> Checkpoint:
        """Return the checkpoint for a store that has none."""
        assignment = self._assignment
        starts_at_end = (
            self._is_latest
            and not (self._commits or self._recreated_partitions)
            and not self._client.local_id(assignment.system, _STARTED, self._group_id)
        )
        offsets = dict.fromkeys(self._recreated_partitions, 0)
        key_suffix = ""
        for partition in range(self._topic.partition_count):
            commit = self._commits.get(partition)
            if commit:
                offsets[partition] = self._choose_first_offset(partition, commit)
                key_suffix = commit.metadata.key_suffix if commit.metadata else key_suffix
            elif partition not in offsets:
                low_offset, high_offset = self._fetch_watermarks(partition)
                offsets[partition] = high_offset if starts_at_end else low_offset
        state = SourceState(assignment.system, self._topic.topic_id, key_suffix, first_offsets=offsets)
        positions = {partition: Position(offset) for partition, offset in offsets.items()}
        return self._mark_replayed_ranges(Checkpoint(state, positions), self._commits)

    def update_checkpoint(self, stored_checkpoint: Checkpoint) -> Checkpoint:
        """Return `stored_checkpoint`, adjusted for a recreated topic, a moved system or a restored store."""
        topic_id, has_moved = self._topic.topic_id, stored_checkpoint.state.has_moved
        if topic_id and stored_checkpoint.state.topic_id not in (None, topic_id):
            state, positions = SourceState(self._assignment.system, topic_id, key_suffix=topic_id), {}
            self.incidents.append(gaps.describe_recreation(self._assignment, stored_checkpoint.positions))
        else:
            state = replace(
                stored_checkpoint.state, topic_id=topic_id or stored_checkpoint.state.topic_id, has_moved=False
            )
            positions = dict(stored_checkpoint.positions)
        commits = {
            partition: commit
            for partition, commit in self._commits.items()
            if self._is_applicable(commit, state.truncation_counts.get(partition, 0), has_moved=has_moved)
        }
        for partition, commit in commits.items() if has_moved else ():
            committer, offset = self._identify_committer(commit), positions.get(partition, Position()).offset
            if commit.offset > offset and committer not in (_Committer.THIS_NODE, _Committer.UNKNOWN_NODE):
                positions[partition] = Position(commit.offset)
                if committer is not _Committer.PREDECESSOR:
                    self._record_skipped_range(partition, offset, commit.offset)
        return self._mark_replayed_ranges(Checkpoint(state, positions), commits)

    def _identify_committer(self, commit: GroupCommit) -> _Committer:
        if commit.metadata is None:
            return _Committer.UNKNOWN_SOFTWARE
        node = commit.metadata.node
        if node == self._assignment.node:
            return _Committer.THIS_NODE
        if node in self._history.source_nodes:
            return _Committer.PREDECESSOR
        return _Committer.OTHER_NODE if node in self._history.network_nodes else _Committer.UNKNOWN_NODE

    def _is_applicable(self, commit: GroupCommit, truncation_count: int, *, has_moved: bool) -> bool:
        """Return whether `commit` can show that a source with a checkpoint has stored more than the checkpoint says."""
        committer = self._identify_committer(commit)
        if commit.metadata and committer is _Committer.THIS_NODE:
            # A commit from before a truncation refers to records that no longer exist.
            return commit.metadata.truncation_count >= truncation_count
        return has_moved or committer in (_Committer.PREDECESSOR, _Committer.OTHER_NODE)

    def _choose_first_offset(self, partition: int, commit: GroupCommit) -> int:
        committer = self._identify_committer(commit)
        is_upgrade = committer is _Committer.UNKNOWN_SOFTWARE and self._history.predates_upgrade
        if is_upgrade or committer is _Committer.PREDECESSOR:
            return commit.offset
        if committer is _Committer.UNKNOWN_NODE:
            # "latest" does not start at the end, which would skip the records that a removed node had yet to read.
            return commit.offset if self._is_latest else self._fetch_watermarks(partition)[0]
        offset = commit.offset
        if commit.metadata and committer is _Committer.THIS_NODE:
            # This node has lost the store into which it read those records.
            offset = commit.metadata.first_offset
        # A new "latest" source would skip these records too.
        if not self._is_latest:
            self._record_skipped_range(partition, 0, offset)
        return offset

    def _record_skipped_range(self, partition: int, start_offset: int, end_offset: int) -> None:
        skipped_range = self._exclude_deleted_offsets(partition, start_offset, end_offset)
        if skipped_range:
            self._skipped_ranges[partition] = skipped_range

    def _mark_replayed_ranges(self, checkpoint: Checkpoint, commits: dict[int, GroupCommit]) -> Checkpoint:
        """Extend `replay_end_offsets` to `commits`, and add one incident for the skipped and the replayed ranges."""
        end_offsets = dict(checkpoint.state.replay_end_offsets)
        replayed_ranges = {}
        for partition, commit in commits.items():
            offset = checkpoint.positions.get(partition, Position()).offset
            if commit.stored_end_offset > max(offset, end_offsets.get(partition, 0)):
                replayed_range = self._exclude_deleted_offsets(partition, offset, commit.stored_end_offset)
                if replayed_range:
                    replayed_ranges[partition], end_offsets[partition] = replayed_range, replayed_range.stop
        affected_commits = [commits[partition] for partition in replayed_ranges | self._skipped_ranges]
        if affected_commits:
            nodes = {commit.metadata.node if commit.metadata else None for commit in affected_commits}
            self.incidents.append(
                gaps.describe_group_offsets(self._assignment, nodes, replayed_ranges, self._skipped_ranges)
            )
        return replace(checkpoint, state=replace(checkpoint.state, replay_end_offsets=end_offsets))

    def _exclude_deleted_offsets(self, partition: int, start_offset: int, end_offset: int) -> range:
        return range(max(start_offset, self._fetch_watermarks(partition)[0]), end_offset)

    def _fetch_watermarks(self, partition: int) -> tuple[int, int]:
        topic_partition = TopicPartition(self._assignment.endpoint.topic, partition)
        return self._consumer.get_watermark_offsets(topic_partition, QUERY_TIMEOUT)
