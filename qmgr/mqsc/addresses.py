"""CONNAME and listeners: the addresses at which nodes are dialled and listen."""

import re
import socket
from collections.abc import Iterable
from typing import Final

import tomlkit

from qmgr.config.addresses import build_address_value, get_default_listen, read_peer_addresses
from qmgr.config.units import WILDCARD_HOSTS, split_address
from qmgr.errors import BadRequest
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.report import Status
from qmgr.mqsc.working_copy import Values, WorkingCopy

DEFAULT_PORT: Final = 1414
#: This top-level domain is reserved, so no real host has it.
_PLACEHOLDER_SUFFIX: Final = ".invalid"
_ASSUMED_LISTEN: Final = f"0.0.0.0:{DEFAULT_PORT}"
#: It marks the `listen` of a node whose receiver was defined before its listener.
_ASSUMED_COMMENT: Final = "Assumed for a receiver on {}, until DEFINE LISTENER"
_CONNAME: Final = re.compile(r"(?:<(?P<blank>[\w.-]+)>|(?P<host>[\w.:%-]+))\s*(?:\(\s*(?P<port>[0-9]{1,5})\s*\))?")


def read_conname(parameters: Parameters) -> tuple[str, ...]:
    """Return each "host:port" of CONNAME, or none if the command has none. Raises `BadRequest`."""
    if not (conname := parameters.read_reference("CONNAME")):
        return ()
    return read_peer_addresses([_read_conname_item(parameters, item) for item in conname.split(",")])


def _read_conname_item(parameters: Parameters, item: str) -> str:
    match = _CONNAME.fullmatch(item.strip())
    if not match or (match["host"] or "").count(":") == 1:
        raise BadRequest(f"CONNAME is written 'host(port)', not {item!r:.80}.")
    if match["blank"]:
        parameters.add_note(
            f"CONNAME still contains the placeholder <{match['blank']}>. Replace it with the host name."
        )
    return _format_address(match["host"] or match["blank"] + _PLACEHOLDER_SUFFIX, int(match["port"] or DEFAULT_PORT))


def format_conname(addresses: Iterable[str]) -> str:
    """Return `addresses` in CONNAME's notation."""
    return ",".join("{}({})".format(*split_address(address)) for address in addresses)


def get_table_addresses(table: Values) -> tuple[str, ...]:
    """Return the addresses in the table of a node or a channel."""
    return read_peer_addresses(table["address"]) if table.get("address") else ()


def assign_peer_addresses(
    working_copy: WorkingCopy, parameters: Parameters, peer: str | None, addresses: tuple[str, ...]
) -> str | list[str] | None:
    """Set `addresses` on a peer that has no real one. Returns the channel's own `address` value, if it needs one."""
    if not peer or not addresses:
        return None
    current_addresses = get_table_addresses(working_copy.get_node_table(peer) or {})
    if current_addresses and (tuple(map(str.lower, current_addresses)) == addresses or _are_placeholders(addresses)):
        return None
    text = ", ".join(addresses)
    if _are_placeholders(current_addresses) or _is_derived_address(working_copy, peer, parameters.read_name()):
        if _has_assumed_listener(working_copy, peer):
            _replace_assumed_listener(working_copy, peer, _format_address("0.0.0.0", split_address(addresses[0])[1]))
        working_copy.document.update_table(("nodes", peer), {"address": build_address_value(addresses)})
        parameters.add_note(f"The address of {peer} is now {text}.")
        return None
    parameters.add_note(
        f"Only this channel dials {text}. The others still dial {peer} at {', '.join(current_addresses)}."
    )
    return build_address_value(addresses)


def ensure_address(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Give a receiver's node an address, derived from its listener: its own script has only the port.

    A node with no listener gets one on the default port, which a later DEFINE LISTENER replaces.
    """
    node, path = working_copy.node, ("nodes", working_copy.node)
    table = working_copy.get_node_table(node) or {}
    if "address" in table:
        return
    listen = table.get("listen") or working_copy.network.nodes[node].listen
    if listen is None:
        listen = _ASSUMED_LISTEN
        commented_value = tomlkit.item(listen).comment(_ASSUMED_COMMENT.format(node))
        working_copy.document.update_table(path, {"listen": commented_value})
        parameters.add_note(f"{node} had no listener, so it listens at {listen} until DEFINE LISTENER names a port.")
    address = _derive_address(listen)
    working_copy.document.update_table(path, {"address": address})
    parameters.add_note(f"The address of {node} is now {address}. If its peers use another address, correct the file.")


def _has_assumed_listener(working_copy: WorkingCopy, node: str) -> bool:
    """Return whether the node's `listen` and `address` are still as `ensure_address` assumed them."""
    table = working_copy.get_node_table(node) or {}
    is_unchanged = (table.get("listen"), table.get("address")) == (_ASSUMED_LISTEN, _derive_address(_ASSUMED_LISTEN))
    return is_unchanged and _ASSUMED_COMMENT.format(node) in working_copy.document.text


def _replace_assumed_listener(working_copy: WorkingCopy, node: str, listen: str | None) -> None:
    # Removing the key also removes its comment.
    working_copy.document.update_table(("nodes", node), {"listen": None})
    working_copy.document.update_table(("nodes", node), {"listen": listen})


def define_listener(working_copy: WorkingCopy, parameters: Parameters) -> None:
    """Apply DEFINE LISTENER. An existing listener is moved only if it was assumed."""
    parameters.read_choice("TRPTYPE", "TCP")
    parameters.read_flag("REPLACE")
    host, port = parameters.read_reference("IPADDR"), parameters.read_number("PORT", maximum=65535) or DEFAULT_PORT
    table = working_copy.get_node_table(working_copy.node) or {}
    current_address = (
        table.get("listen")
        or working_copy.network.nodes[working_copy.node].listen
        or get_default_listen(get_table_addresses(table), has_standby="ha" in table)
    )
    requested_address = _format_address(host or "0.0.0.0", port)
    if _has_assumed_listener(working_copy, working_copy.node):
        address = _derive_address(requested_address)
        _replace_assumed_listener(working_copy, working_copy.node, requested_address)
        working_copy.document.update_table(("nodes", working_copy.node), {"address": address})
        parameters.add_note(f"{working_copy.node} now listens at {requested_address}, and its address is {address}.")
    elif not current_address:
        working_copy.document.update_table(("nodes", working_copy.node), {"listen": requested_address})
        parameters.add_note(f"{working_copy.node} now listens at {requested_address}.")
    elif current_address == requested_address or (not host and split_address(current_address)[1] == port):
        parameters.add_note(f"{working_copy.node} already listens at {current_address}.")
    else:
        # Moving the listener would disconnect every peer that dials the address in the file.
        parameters.result.set_status(
            Status.IGNORED, f"{working_copy.node} has one listener, at {current_address}. To move it, edit the file."
        )
        if host:
            parameters.result.unenforced.append(f"IPADDR would have restricted the listener to {host}.")


def _format_address(host: str, port: int) -> str:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    split_address(address)
    return address.lower()


def _are_placeholders(addresses: Iterable[str]) -> bool:
    return all(split_address(address)[0].endswith(_PLACEHOLDER_SUFFIX) for address in addresses)


def _is_derived_address(working_copy: WorkingCopy, peer: str, channel: str) -> bool:
    """Return whether `ensure_address` derived the peer's address from this machine's name, for this channel."""
    node = working_copy.network.nodes.get(peer)
    if node is None or channel not in node.channels:
        return False
    return (node.listen,) != node.addresses == (_derive_address(node.listen),)


def _derive_address(listen: str | None) -> str | None:
    if listen is None:
        return None
    host, port = split_address(listen)
    return _format_address(socket.gethostname() if host in WILDCARD_HOSTS else host, port)
