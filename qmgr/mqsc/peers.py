"""Resolves the node that a definition refers to. MQSC never names a channel's peer, and may name undefined nodes."""

from collections.abc import Iterator

from qmgr.config import names
from qmgr.errors import BadRequest
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.working_copy import UnresolvedReference, Values, WorkingCopy
from qmgr_channels.spec import ChannelType


def resolve_channel_peer(
    working_copy: WorkingCopy,
    parameters: Parameters,
    values: Values,
    addresses: tuple[str, ...],
    previous_peer: str | None,
) -> str | None:
    """Return the channel's peer, which is added to the file if it is new. Only a receiver may have none."""
    channel_type, xmitq = ChannelType(values["type"]), values["xmitq"]
    named_peer = _get_peer_from_name(parameters.read_name(), working_copy.node, channel_type)
    candidates = (
        named_peer,
        xmitq,
        *_iter_opposite_ends(working_copy, parameters.read_name(), channel_type),
        *_iter_nodes_at(working_copy, addresses),
        previous_peer,
    )
    for peer in candidates:
        if peer and peer != working_copy.node and working_copy.get_node_table(peer) is not None:
            return peer
    served_nodes = working_copy.nodes_by_xmitq.get(xmitq, set())
    only_node = next(iter(served_nodes)) if len(served_nodes) == 1 else None
    if (
        new_peer := working_copy.default_peer
        or (xmitq if xmitq in served_nodes else None)
        or named_peer
        or only_node
        or xmitq
    ):
        _add_node(working_copy, parameters, new_peer, None)
        return new_peer
    if channel_type is not ChannelType.RECEIVER:
        raise BadRequest("The script does not identify the peer node. Run the script with --peer NODE.")
    return None


def resolve_remote_node(working_copy: WorkingCopy, parameters: Parameters, manager: str) -> str:
    """Return the node that RQMNAME, `manager`, refers to. Raises `UnresolvedReference`."""
    xmitq = parameters.read_reference("XMITQ")
    if working_copy.get_node_table(manager) is not None:
        if xmitq and xmitq != manager and _find_xmitq_peer(working_copy, xmitq) != manager:
            parameters.add_note(f"XMITQ is ignored: the route to {manager} is derived from the file's via keys.")
        return manager
    hop = _find_xmitq_peer(working_copy, xmitq or manager)
    if hop is None:
        error_text = names.format_unknown_name("node", manager, working_copy.document.get_tables(("nodes",)))
        raise UnresolvedReference(f"{error_text} To add one, define a channel with XMITQ({xmitq or manager}).")
    if xmitq and xmitq != manager:
        _add_node(working_copy, parameters, manager, via=hop)
        return manager
    parameters.add_note(f"{manager} resolves to {hop}, where the transmission queue of that name leads.")
    return hop


def _get_peer_from_name(channel: str, node: str, channel_type: ChannelType) -> str | None:
    origin, _, destination = channel.partition(names.CHANNEL_SEPARATOR)
    local_node, remote_node = (origin, destination) if channel_type.is_sending else (destination, origin)
    return remote_node if local_node == node else None


def _iter_opposite_ends(working_copy: WorkingCopy, channel: str, channel_type: ChannelType) -> Iterator[str]:
    for node in working_copy.network.nodes.values():
        entry = node.channels.get(channel)
        if (
            entry
            and entry.type
            and entry.type.is_sending != channel_type.is_sending
            and entry.peer in (None, working_copy.node)
        ):
            yield node.name


def _iter_nodes_at(working_copy: WorkingCopy, addresses: tuple[str, ...]) -> Iterator[str]:
    for node in working_copy.network.nodes.values():
        if any(address.lower() in addresses for address in node.addresses):
            yield node.name


def _find_xmitq_peer(working_copy: WorkingCopy, xmitq: str) -> str | None:
    for channel, entry in working_copy.document.get_tables(("nodes", working_copy.node, "channels")).items():
        if entry.get("xmitq") == xmitq:
            peer: str = entry.get("peer") or channel.partition(names.CHANNEL_SEPARATOR)[2]
            return peer
    return xmitq if working_copy.get_node_table(xmitq) is not None else None


def _add_node(working_copy: WorkingCopy, parameters: Parameters, name: str, via: str | None) -> None:
    if working_copy.get_node_table(names.check_node_name(name)) is None:
        working_copy.document.update_table(("nodes", name), {"via": via})
        parameters.add_note(
            f"The file had no node {name}, so it was added" + (f", reached through {via}." if via else ".")
        )
