"""The keys `proxy` and `proxy_credentials` of a node."""

import re
from pathlib import Path
from typing import Final

import msgspec

from qmgr.config import units
from qmgr.config.model import Node, Secret
from qmgr.errors import BadRequest

_URL: Final = re.compile(r"http://(?P<host>\[[^]]*\]|[^:/]*)(?P<port>:[^/]*)?/?", re.IGNORECASE)


class Proxy(msgspec.Struct, frozen=True):
    """An HTTP proxy that supports CONNECT."""

    #: As `read_proxy_url` returns it.
    url: str
    #: The source of "user:password", for Basic authentication.
    credentials: Secret | None = None
    #: The directory that a relative file of `credentials` is in.
    base_directory: Path = Path()

    @property
    def address(self) -> str:
        """The proxy's "host:port"."""
        return self.url.removeprefix("http://")


def read_proxy_url(value: object) -> str:
    """Return the URL `value` as "http://host:port". No `BadRequest` repeats `value`, which may contain a password."""
    text = value.strip() if isinstance(value, str) else ""
    if "@" in text:
        raise BadRequest(
            "The proxy's URL must not contain credentials, since the network file is sent to every node. "
            'Store "user:password" on the node, and set proxy_credentials = { file = "..." } or { env = "..." }.'
        )
    if text.lower().startswith("https://"):
        raise BadRequest("The proxy's URL must start with http://. The channel's own TLS passes through the proxy.")
    match = _URL.fullmatch(text)
    address = match["host"] + (match["port"] or ":80") if match else ""
    try:
        units.split_address(address)
    except BadRequest:
        raise BadRequest('Expected the URL of an HTTP proxy, as in "http://proxy.shop:3128", or "none".') from None
    return f"http://{address}"


def get_proxy(node: Node, peer: str | None, base_directory: Path) -> Proxy | None:
    """Return the proxy through which `node` dials `peer`, if any. `base_directory` is that of the network file."""
    if node.proxy is None or peer in node.no_proxy:
        return None
    return Proxy(node.proxy, node.proxy_credentials, base_directory)
