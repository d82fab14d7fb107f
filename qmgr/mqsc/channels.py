"""DEFINE, ALTER and DELETE of CHANNEL."""

from typing import Final

from qmgr.config import names
from qmgr.errors import BadRequest, Conflict, NotFound
from qmgr.mqsc import addresses, keywords, peers
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.working_copy import Values, WorkingCopy, get_initial_values
from qmgr.routing import Topology
from qmgr_channels.spec import ChannelSpec, ChannelType

CHANNEL_TYPES: Final = {
    "SDR": ChannelType.SENDER,
    "RCVR": ChannelType.RECEIVER,
    "SVR": ChannelType.SERVER,
    "RQSTR": ChannelType.REQUESTER,
}
#: Each parameter that is a time: its key in the file, and its unit.
DURATION_PARAMETERS: Final = {
    "HBINT": ("heartbeat", "s"),
    "DISCINT": ("disconnect_after", "s"),
    "SHORTTMR": ("retry_min", "s"),
    "LONGTMR": ("retry_max", "s"),
    "MRTMR": ("message_retry", "ms"),
}
#: The keys that MQSC can set. REPLACE does not reset the others, such as max_rate.
_MANAGED_KEYS: Final = (
    *("type", "peer", "address", "xmitq", "description", "retry_limit", "compression"),
    *(key for key, _ in DURATION_PARAMETERS.values()),
)
_IBM_SHORT_RETRIES: Final = 10


def define_channel(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply DEFINE CHANNEL."""
    parameters.require_known(keywords.CHANNEL_PARAMETERS)
    existing_values = working_copy.get_channel_table(parameters.read_name())
    template = (
        _get_current_values(working_copy, template_name)
        if (template_name := parameters.read_reference("LIKE"))
        else None
    )
    values = get_initial_values(parameters, existing_values, template, _MANAGED_KEYS)
    if not (chltype := parameters.read_choice("CHLTYPE", *CHANNEL_TYPES)):
        raise BadRequest("A channel needs CHLTYPE(SDR), CHLTYPE(RCVR), CHLTYPE(SVR) or CHLTYPE(RQSTR).")
    channel_type = CHANNEL_TYPES[chltype]
    if template and template["type"] != channel_type:
        raise Conflict(f"LIKE names {template_name}, which is a {template['type']}, not a {channel_type}.")
    values["type"] = channel_type.value
    if channel_type.is_sending:
        values["xmitq"] = parameters.read_reference("XMITQ") or values["xmitq"]
    peer_addresses: tuple[str, ...] = ()
    if channel_type is not ChannelType.RECEIVER:
        peer_addresses = addresses.read_conname(parameters) or addresses.get_table_addresses(values)
    peer = values["peer"] = peers.resolve_channel_peer(
        working_copy, parameters, values, peer_addresses, (existing_values or {}).get("peer")
    )
    values["address"] = addresses.assign_peer_addresses(working_copy, parameters, peer, peer_addresses)
    if channel_type is ChannelType.RECEIVER:
        addresses.ensure_address(working_copy, parameters)
    if peer is None:
        parameters.add_note(
            "Its peer is the node that defines the sending end in this file, or else the file's only other node. "
            "To specify one, run the script with --peer NODE."
        )
    _write_channel(working_copy, parameters, values)


def alter_channel(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply ALTER CHANNEL."""
    current_values = _require_channel(working_copy, parameters)
    channel_type = ChannelType(current_values["type"])
    if (chltype := parameters.read_choice("CHLTYPE", *CHANNEL_TYPES)) and CHANNEL_TYPES[chltype] is not channel_type:
        raise Conflict(f"{parameters.read_name()} is a {channel_type}. To change its type, use DEFINE with REPLACE.")
    values: Values = {}
    if channel_type.is_sending and "XMITQ" in parameters:
        values["xmitq"] = parameters.read_reference("XMITQ") or None
    if channel_type is not ChannelType.RECEIVER and "CONNAME" in parameters:
        values["address"] = addresses.assign_peer_addresses(
            working_copy, parameters, current_values["peer"], addresses.read_conname(parameters)
        )
    _write_channel(working_copy, parameters, values)


def delete_channel(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply DELETE CHANNEL."""
    _require_channel(working_copy, parameters)
    if working_copy.get_channel_table(name := parameters.read_name()) is None:
        raise Conflict(f"{name} is derived from the rest of the file. To prevent it from running, use STOP CHANNEL.")
    working_copy.document.delete_table(("nodes", working_copy.node, "channels", name))
    parameters.add_note(
        "Neighbours always have a channel, so a derived one replaces it. To stop that one, use STOP CHANNEL."
    )


def _get_channel_specs(working_copy: WorkingCopy) -> dict[str, ChannelSpec]:
    return Topology(working_copy.network, working_copy.node).channels


def _get_current_values(working_copy: WorkingCopy, name: str) -> Values | None:
    """Return the channel's keys as written, with its type and peer even where those are derived."""
    table = working_copy.get_channel_table(name)
    if table and "type" in table and "peer" in table:
        return table
    was_deleted = table is None and name in working_copy.network.nodes[working_copy.node].channels
    if (spec := _get_channel_specs(working_copy).get(name)) and not was_deleted:
        return {"type": spec.type.value, "peer": spec.peer} | (table or {})
    return table


def _require_channel(working_copy: WorkingCopy, parameters: Parameters) -> Values:
    parameters.require_known(keywords.CHANNEL_PARAMETERS)
    if (current_values := _get_current_values(working_copy, parameters.read_name())) is None:
        known_names = [
            *working_copy.document.get_tables(("nodes", working_copy.node, "channels")),
            *_get_channel_specs(working_copy),
        ]
        raise NotFound(
            names.format_unknown_name("channel", parameters.read_name(), known_names, f" on {working_copy.node}")
        )
    return current_values


def _write_channel(working_copy: WorkingCopy, parameters: Parameters, values: Values) -> None:
    parameters.read_choice("TRPTYPE", "TCP")
    if (description := parameters.read_text("DESCR")) is not None:
        values["description"] = description or None
    if (methods := parameters.read_values("COMPMSG")) is not None:
        values["compression"] = {"NONE": "off", "ANY": "auto"}.get(",".join(methods).upper(), "on")
    for parameter, (key, unit) in DURATION_PARAMETERS.items():
        if amount := parameters.read_number(parameter):
            values[key] = f"{amount}{unit}"
        elif amount == 0 and parameter == "DISCINT":
            values[key] = "3650d"
        elif amount == 0:
            values[key] = None
            parameters.add_note(f"{parameter}(0) is not supported, so the default applies.")
    if (long_retries := parameters.read_number("LONGRTY")) is not None:
        short_retries = parameters.read_number("SHORTRTY")
        limit = long_retries + (_IBM_SHORT_RETRIES if short_retries is None else short_retries)
        values["retry_limit"] = limit if limit < keywords.NO_LIMIT else None
    working_copy.document.update_table(("nodes", working_copy.node, "channels", parameters.read_name()), values)
