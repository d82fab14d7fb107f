"""The key `address` of a node or a channel, which is one "host:port" or a list of them."""

import ipaddress
from collections.abc import Sequence
from typing import Final

from qmgr.config import readers, units
from qmgr.errors import BadRequest

MAX_ADDRESS_COUNT: Final = 8


def read_peer_addresses(value: object) -> tuple[str, ...]:
    """Read the addresses that peers dial. Repeated ones are dropped."""
    items = value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= MAX_ADDRESS_COUNT:
        raise BadRequest(f"Expected 1 to {MAX_ADDRESS_COUNT} addresses, not {len(items)}.")
    return tuple(dict.fromkeys(map(_read_peer_address, items)))


def _read_peer_address(value: object) -> str:
    if isinstance(value, str) and "," in value:
        raise BadRequest(f'{value!r:.80} is not one address. Write a list, as in ["hq-a:1414", "hq-b:1414"].')
    address = readers.read_address(value)
    if units.split_address(address)[0] in units.WILDCARD_HOSTS:
        raise BadRequest(f"Peers cannot dial {address}. Set address to the host name, and listen to this value.")
    return address


def build_address_value(addresses: Sequence[str]) -> str | list[str] | None:
    """Return the TOML value of `addresses`, or None if there are none. One is text, which 0.1.0 nodes can read."""
    return list(addresses) if len(addresses) > 1 else next(iter(addresses), None)


def get_default_listen(addresses: Sequence[str], *, has_standby: bool) -> str | None:
    """Return where a node with these `addresses` listens if it has no `listen`.

    The address of another instance or of a load balancer cannot be bound, so a node that has several addresses or a
    standby listens on every interface, at the first address's port. Loopback addresses are never widened.
    """
    if not addresses:
        return None
    hosts = [units.split_address(address)[0] for address in addresses]
    if (len(addresses) == 1 and not has_standby) or all(map(_is_loopback, hosts)):
        return addresses[0]
    wildcard_host = "[::]" if any(":" in host for host in hosts) else "0.0.0.0"
    return f"{wildcard_host}:{units.split_address(addresses[0])[1]}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
