"""Queues and channels under the attribute names that MQSC gives them."""

from collections.abc import Iterator, Mapping
from typing import Final

from qmgr.api.address import DEAD
from qmgr.api.reports import ChannelInfo, QueueInfo
from qmgr.config import Network
from qmgr.config.writer import create_document
from qmgr.mqsc.addresses import format_conname
from qmgr.mqsc.channels import CHANNEL_TYPES, DURATION_PARAMETERS
from qmgr.mqsc.keywords import NO_LIMIT
from qmgr.mqsc.queues import get_queue_kind
from qmgr.mqsc.report import Row
from qmgr.routing import Topology

_CHLTYPES: Final = {channel_type: keyword for keyword, channel_type in CHANNEL_TYPES.items()}


def build_node_row(network: Network, name: str) -> Row:
    """Return the row of DISPLAY QMGR."""
    return {"QMNAME": name, "DEADQ": DEAD, "MAXMSGL": network.nodes[name].max_message_size}


def iter_queue_rows(network: Network, name: str) -> Iterator[Row]:
    """Yield a row for each queue of the node `name`."""
    node = network.nodes[name]

    def build_local_row(queue: str, usage: str) -> Row:
        return {"QUEUE": queue, "TYPE": "QLOCAL", "USAGE": usage}

    for queue, settings in node.queues.items():
        yield build_local_row(queue, "NORMAL") | {
            "MAXDEPTH": NO_LIMIT if settings.max_depth is None else settings.max_depth,
            "PUT": "ENABLED" if settings.put else "DISABLED",
            "BOTHRESH": settings.max_attempts,
            "DESCR": settings.description,
        }
    used_xmitqs = (spec.xmitq for spec in Topology(network, name).channels.values() if spec.xmitq)
    for queue in dict.fromkeys([*node.declared_xmitqs, *used_xmitqs]):
        yield build_local_row(queue, "XMITQ")
    document = create_document(network)
    for alias in node.aliases:
        table = document.get_table(("nodes", name, "queues", alias)) or {}
        target, _, target_node = table["target"].partition("@")
        target_attributes: Row = {"RNAME": target, "RQMNAME": target_node} if target_node else {"TARGET": target}
        yield {
            "QUEUE": alias,
            "TYPE": get_queue_kind(table),
            **target_attributes,
            "DESCR": table.get("description", ""),
        }


def add_depth(row: Row, depths: Mapping[str, int]) -> Row:
    """Return `row` with CURDEPTH, if it is a local queue that `depths` has."""
    depth = depths.get(str(row["QUEUE"]))
    return row if depth is None or row["TYPE"] != "QLOCAL" else row | {"CURDEPTH": depth}


def iter_channel_rows(network: Network, name: str) -> Iterator[Row]:
    """Yield a row for each channel of the node `name`."""
    entries = network.nodes[name].channels
    specs = Topology(network, name).channels
    for spec in specs.values():
        yield {
            "CHANNEL": spec.name,
            "CHLTYPE": _CHLTYPES[spec.type],
            "RQMNAME": spec.peer,
            "CONNAME": format_conname(spec.addresses),
            "XMITQ": spec.xmitq or "",
            **{
                parameter: round(getattr(spec.settings, key) * (1000 if unit == "ms" else 1))
                for parameter, (key, unit) in DURATION_PARAMETERS.items()
            },
            "DESCR": entries[spec.name].description if spec.name in entries else "",
        }
    for entry in entries.values():
        if entry.type and entry.name not in specs:
            yield {"CHANNEL": entry.name, "CHLTYPE": _CHLTYPES[entry.type], "RQMNAME": "", "DESCR": entry.description}


def build_channel_status_row(info: ChannelInfo) -> Row:
    """Return a row of DISPLAY CHSTATUS."""
    return {
        "CHANNEL": info.name,
        "CHLTYPE": _CHLTYPES[info.type],
        "STATUS": info.state.upper(),
        "RQMNAME": info.peer,
        "CONNAME": format_conname([info.address]) if info.address else "",
        "MSGS": info.messages,
        "BYTSSENT" if info.type.is_sending else "BYTSRCVD": info.bytes,
        "XQMSGSA": info.pending,
        "INDOUBT": "NO",
        "REASON": info.reason,
    }


def build_queue_status_row(info: QueueInfo) -> Row:
    """Return a row of DISPLAY QSTATUS."""
    return {
        "QUEUE": info.name,
        "TYPE": "QUEUE",
        "CURDEPTH": info.depth,
        "IPPROCS": info.consumers,
        "MSGAGE": int(info.oldest_age or 0),
    }
