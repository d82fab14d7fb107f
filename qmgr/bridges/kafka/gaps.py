"""Builds the incidents for records that a source could not read, skips or reads again, or that Kafka has lost."""

from collections.abc import Collection, Mapping
from typing import Final

from qmgr.bridges.assignment import Assignment
from qmgr.bridges.kafka.identifiers import compute_group_id
from qmgr.bridges.kafka.offsets import Position
from qmgr.config.model import KafkaBridge
from qmgr.store.incidents import Incident

_MAX_LISTED_PARTITIONS: Final = 20


def describe_deletion(assignment: Assignment[KafkaBridge], partition: int, offset: int, low_offset: int) -> Incident:
    """Return the incident for a partition whose log starts at `low_offset`, past the source's next `offset`."""
    count = low_offset - offset
    topic = assignment.endpoint.topic
    detail = (
        f"Kafka deleted offsets {offset} to {low_offset - 1} of topic {topic}, partition {partition} "
        f"(up to {count:,} records) before the source {assignment.name} stored them. It continues at offset "
        f"{low_offset}. Have the producer write them again, and consider a longer retention.ms."
    )
    return Incident(kind="source_gap", subject=assignment.name, detail=detail, count=count)


def describe_truncation(
    assignment: Assignment[KafkaBridge], partition: int, offset: int, resume_offset: int
) -> Incident:
    """Return the incident for a partition whose log no longer matches what the source read before `offset`."""
    topic = assignment.endpoint.topic
    detail = (
        f"Kafka truncated topic {topic}, partition {partition} below offset {offset}, which the source "
        f"{assignment.name} had reached. It continues at offset {resume_offset}. The messages that it stored are kept, "
        "but records that it had not yet read may be lost. Check the brokers for an unclean election or a restore."
    )
    return Incident(kind="source_gap", subject=assignment.name, detail=detail)


def describe_recreation(assignment: Assignment[KafkaBridge], positions: Mapping[int, Position]) -> Incident:
    """Return the incident for a topic that has a new id.

    `positions` refer to the old topic, whose end offsets can no longer be queried.
    """
    position_texts = [
        f"offset {position.offset} of partition {partition}" for partition, position in sorted(positions.items())
    ]
    positions_text = _join_partitions(position_texts) or "offset 0"
    topic = assignment.endpoint.topic
    detail = (
        f"The topic {topic} was recreated, and the source {assignment.name} reads the new one from its "
        f"start. In the old topic it had reached {positions_text}. If the old topic had records from "
        "there on, have the producer write them again."
    )
    return Incident(kind="source_gap", subject=assignment.name, detail=detail)


def describe_group_offsets(
    assignment: Assignment[KafkaBridge],
    nodes: Collection[str | None],
    replayed_ranges: Mapping[int, range],
    skipped_ranges: Mapping[int, range],
) -> Incident:
    """Return the incident for offsets, by partition, that the group has committed and that the store lacks.

    `nodes` are the committing nodes, with None for a commit that names no node.
    """
    committers = sorted(f"a node named {node}" if node else "qmgr 0.1.0 or other software" for node in nodes)
    sentences = [
        f"The consumer group of the source {assignment.name} has offsets for topic {assignment.endpoint.topic} that "
        f"are ahead of this store, committed by {' and '.join(committers)}. Either a node was restored, reinstalled "
        f"or replaced, or another network uses the group {compute_group_id(assignment.endpoint, assignment.system)}."
    ]
    if replayed_ranges:
        sentences.append(
            f"The source reads {_format_ranges(replayed_ranges)} and marks those messages as replayed: "
            "check that their consumers do not process them twice."
        )
    if skipped_ranges:
        sentences.append(
            f"The source skips {_format_ranges(skipped_ranges)}. If this network has not received those records, "
            'rename the source: with auto_offset_reset = "earliest", it then reads the whole topic.'
        )
    sentences.append("If two networks read this topic, give their sources different names.")
    return Incident(kind="source_offsets", subject=assignment.name, detail=" ".join(sentences))


def _format_ranges(ranges: Mapping[int, range]) -> str:
    return _join_partitions(
        [
            f"offsets {offsets[0]} to {offsets[-1]} of partition {partition}"
            for partition, offsets in sorted(ranges.items())
        ]
    )


def _join_partitions(descriptions: list[str]) -> str:
    omitted_count = len(descriptions) - _MAX_LISTED_PARTITIONS
    suffix = f", and {omitted_count} more partitions" if omitted_count > 0 else ""
    return ", ".join(descriptions[:_MAX_LISTED_PARTITIONS]) + suffix
