"""Parses the URL of a node that is reached over the network."""

from dataclasses import dataclass
from typing import Final

from qmgr.config.units import split_address
from qmgr.errors import BadRequest

_DEFAULT_PORTS: Final = {"qmgr": 5672, "qmgrs": 5671}
_EXAMPLE: Final = 'Write it as in "qmgrs://hq:5671" or "qmgrs://hq-a:5671,hq-b:5671".'


@dataclass(frozen=True, slots=True)
class NodeAddress:
    """One address at which a node may accept clients."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class NodeUrl:
    """The addresses of one node, in the order in which they are tried."""

    addresses: tuple[NodeAddress, ...]
    is_tls: bool


def parse_node_url(url: str) -> NodeUrl:
    """Parse `qmgr://HOST[:PORT][,HOST[:PORT]...]`, or the same with `qmgrs` for TLS. Raises `BadRequest`."""
    scheme, _, authority = url.partition("://")
    scheme, authority = scheme.lower(), authority.removesuffix("/")
    # No error quotes a URL that may contain a secret.
    if scheme not in _DEFAULT_PORTS:
        raise BadRequest(f"Invalid URL: its scheme is {scheme!r:.20}, not qmgr or qmgrs. {_EXAMPLE}")
    if any(character in authority for character in "@/?#"):
        raise BadRequest(
            f"Invalid URL: it takes no user, path or query. {_EXAMPLE} Give the token in `token` or QMGR_TOKEN."
        )
    addresses = []
    for text in map(str.strip, authority.split(",")):
        has_port = ":" in text.rpartition("]")[2]
        try:
            addresses.append(NodeAddress(*split_address(text if has_port else f"{text}:{_DEFAULT_PORTS[scheme]}")))
        except BadRequest:
            raise BadRequest(f"Invalid URL: {text!r:.80} is not a host with an optional port. {_EXAMPLE}") from None
    return NodeUrl(tuple(addresses), is_tls=scheme == "qmgrs")
