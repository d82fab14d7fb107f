"""Finds a node from a URL, or its local socket from the network file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final

from qmgr.client.connection import Connection
from qmgr.client.local_connection import LocalConnection
from qmgr.client.targets import Duration, to_seconds
from qmgr.config import choose_node, find_config_file, load_network, names
from qmgr.config.fallback_lookup import find_running_node
from qmgr.config.loading import find_node_url
from qmgr.errors import BadRequest, ConfigError, Unauthorized

DEFAULT_TIMEOUT: Final = 30.0
_MAX_TOKEN_LENGTH: Final = 1000
#: Returns a new, unopened connection with the given timeout in seconds.
ConnectionFactory = Callable[[float], Connection]


def create_connection(
    config: str | Path | None,
    node: str | None,
    timeout: Duration,
    token: str | None = None,
    ca_file: str | Path | None = None,
) -> Connection:
    """Return an unopened connection to `node`. The parameters are those of `connect`.

    If the config is invalid, a node that is still running is found without it. Otherwise it raises `ConfigError`.
    """
    if not to_seconds(timeout) > 0:
        raise BadRequest(f"Invalid timeout={timeout}: it must be more than zero.")
    url = find_node_url(config)
    if url:
        return create_remote_factory(url, node, token, ca_file)(to_seconds(timeout))
    if token is not None or ca_file is not None:
        raise BadRequest("`token` and `ca_file` apply only to a qmgr:// or qmgrs:// URL, not to the local socket.")
    path = find_config_file(config)
    try:
        network = load_network(path)
    except ConfigError:
        running_node = find_running_node(path, node)
        if running_node is None:
            raise
        name, data_directory = running_node
        return LocalConnection(data_directory, name, to_seconds(timeout))
    name = choose_node(network, node)
    return LocalConnection(network.nodes[name].data, name, to_seconds(timeout))


def create_remote_factory(
    url: str, node: str | None = None, token: str | None = None, ca_file: str | Path | None = None
) -> ConnectionFactory:
    """Return a factory of connections to `url`. The other parameters are those of `connect`.

    Raises `BadRequest` for an invalid URL, `Unauthorized` without a token and `ConfigError` for an unusable `ca_file`.
    """
    # Importing `ssl` would slow the start of every local client.
    from qmgr.client.node_url import parse_node_url
    from qmgr.client.remote_connection import RemoteConnection
    from qmgr.client.tls_session import create_client_context

    node_url = parse_node_url(url)
    if token is None:
        token = os.environ.get("QMGR_TOKEN", "")
    if not isinstance(token, str):
        raise BadRequest(f"Invalid token: it must be a str, not {type(token).__name__}.")
    token = token.strip()
    if not token:
        raise Unauthorized("A URL needs a token, in `token` or QMGR_TOKEN. Create one on the node: qmgr token create")
    if len(token) > _MAX_TOKEN_LENGTH or not token.isascii():
        raise Unauthorized("Invalid token: it must be the secret that `qmgr token create` printed.")
    if ca_file is not None and not node_url.is_tls:
        raise BadRequest("`ca_file` is set, but qmgr:// does not use TLS. Write qmgrs://")
    tls_context = create_client_context(ca_file or os.environ.get("QMGR_CA_FILE") or None) if node_url.is_tls else None
    return partial(RemoteConnection, node_url, token, tls_context, node and names.normalize_nfc(node))
