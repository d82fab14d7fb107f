"""The daemon's handlers for a source's offsets, which commit together with the messages."""

import msgspec

from qmgr.api.messaging import Settle
from qmgr.bridges.kafka.identifiers import compute_group_id
from qmgr.bridges.kafka.offsets import (
    Checkpoint,
    CommitRecords,
    GetCheckpoint,
    GetSourceHistory,
    Position,
    ReplaceCheckpoint,
    SourceHistory,
    SourceState,
)
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.config.model import KafkaSource
from qmgr.handlers import settlement
from qmgr.store.key_value import KeyValueTable


def get_checkpoint(
    context: HandlerContext, request: GetCheckpoint | ReplaceCheckpoint, call: Call
) -> Checkpoint | None:
    """Read the state and every position of the source `request.group_id`."""
    state = _open_states(context).get(request.group_id)
    if state is None:
        return None
    positions = _open_positions(context, request.group_id).read_all()
    return Checkpoint(state, {int(partition): position for partition, position in positions.items()})


def replace_checkpoint(context: HandlerContext, request: ReplaceCheckpoint, call: Call) -> bool:
    """Handle `ReplaceCheckpoint`."""
    if get_checkpoint(context, request, call) != request.expected:
        return False
    table = _open_positions(context, request.group_id)
    for name in table.read_all():
        table.delete(name)
    for partition, position in request.checkpoint.positions.items():
        table.put(str(partition), position)
    _open_states(context).put(request.group_id, request.checkpoint.state)
    for gap in request.gaps:
        context.store.incidents.add_incident(gap)
    return True


def commit_records(context: HandlerContext, request: CommitRecords, call: Call) -> bool:
    """Handle `CommitRecords`. If a put is refused, its error is raised and no position changes."""
    state = _open_states(context).get(request.group_id)
    table = _open_positions(context, request.group_id)
    stored_positions = {partition: table.get(str(partition)) or Position() for partition in request.expected}
    if state is None or state.topic_id != request.topic_id or stored_positions != request.expected:
        for put in request.puts:
            call.session.uploads.discard_for_put(context.store, put)
        return False
    settlement.settle_messages(context, Settle([], request.puts), call, is_replayed=request.is_replayed)
    for partition, position in request.positions.items():
        table.put(str(partition), position)
        if position.offset < stored_positions.get(partition, position).offset:
            state = _record_truncation(state, partition)
            _open_states(context).put(request.group_id, state)
    for gap in request.gaps:
        context.store.incidents.add_incident(gap)
    return True


def mark_moved_sources(context: HandlerContext) -> None:
    """Set `has_moved` for each stored source whose system is now on another node."""
    states = _open_states(context)
    for group_id, state in states.read_all().items():
        system = context.network.systems.get(state.system)
        if system and system.node != context.name and not state.has_moved:
            states.put(group_id, msgspec.structs.replace(state, has_moved=True))


def record_source_nodes(context: HandlerContext) -> None:
    """Add each source's current node to its history. Call this for every network file that the node applies."""
    network, table = context.network, _open_source_nodes(context)
    stored_nodes, local_group_ids = table.read_all(), []
    for source in (bridge for bridge in network.bridges if isinstance(bridge, KafkaSource)):
        for system in network.get_bridge_systems(source):
            group_id, node = compute_group_id(source, system.name), system.node
            nodes = stored_nodes.get(group_id, [])
            if node not in nodes:
                table.put(group_id, [*nodes, node])
            if node == context.name:
                local_group_ids.append(group_id)
    upgraded_sources = _open_upgraded_sources(context)
    if context.store.restores.is_upgraded_in_place and upgraded_sources.get("") is None:
        upgraded_sources.put("", local_group_ids)


def get_source_history(context: HandlerContext, request: GetSourceHistory, call: Call) -> SourceHistory:
    """Handle `GetSourceHistory`."""
    return SourceHistory(
        source_nodes=_open_source_nodes(context).get(request.group_id) or [],
        network_nodes=list(context.network.nodes),
        predates_upgrade=request.group_id in (_open_upgraded_sources(context).get("") or ()),
    )


def _record_truncation(state: SourceState, partition: int) -> SourceState:
    """Return `state` after a truncation of `partition`, whose offsets will be reused for new records."""
    return msgspec.structs.replace(
        state,
        replay_end_offsets=state.replay_end_offsets | {partition: 0},
        truncation_counts=state.truncation_counts | {partition: state.truncation_counts.get(partition, 0) + 1},
    )


def _open_source_nodes(context: HandlerContext) -> KeyValueTable[list[str]]:
    return KeyValueTable(context.store.db, "kafka source nodes", list[str])


def _open_upgraded_sources(context: HandlerContext) -> KeyValueTable[list[str]]:
    """Its one value has the group ids of the node's sources at its first start after release 0.1.0."""
    return KeyValueTable(context.store.db, "kafka upgraded sources", list[str])


def _open_states(context: HandlerContext) -> KeyValueTable[SourceState]:
    return KeyValueTable(context.store.db, "kafka sources", SourceState)


def _open_positions(context: HandlerContext, group_id: str) -> KeyValueTable[Position]:
    return KeyValueTable(context.store.db, f"kafka positions {group_id}", Position)
