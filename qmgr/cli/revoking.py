"""Revokes a node's certificates wherever this machine can: on the running managing node, and with the CA."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from qmgr.api.certificates import RevokeNode
from qmgr.api.request import Request
from qmgr.cli import context
from qmgr.client.sync import connect
from qmgr.config import Network
from qmgr.errors import BadRequest, ConfigError, Forbidden, NodeNotRunning, NotFound
from qmgr.tls import authority, nodes

R = TypeVar("R")


@dataclass(frozen=True)
class Revocation:
    """The hexadecimal serials that are known to be revoked, and who has revoked them."""

    serials: list[str]
    is_in_ca_list: bool
    #: The managing node enforces the revocation, and is sending it to the other nodes.
    is_on_manager: bool


def call_local_manager(network: Network, request: Request[R]) -> R | None:
    """Return the managing node's reply, or None unless it runs on this machine and can serve `request`."""
    if network.managed_by in context.list_local_nodes(network) and not network.insecure:
        # These mean that it is stopped, has no issuer, runs another config or release, or cannot revoke itself.
        with (
            suppress(NodeNotRunning, ConfigError, Forbidden, NotFound, BadRequest),
            connect(network.path, network.managed_by) as client,
        ):
            return client.call(request)
    return None


def revoke_node(network: Network, name: str) -> Revocation:
    """Revoke every certificate that the node `name` has so far.

    Raises `ConfigError` or `NotFound` if neither the managing node nor a CA on this machine can.
    """
    signed_certificates = call_local_manager(network, RevokeNode(name))
    serials = [certificate.serial for certificate in signed_certificates or ()]
    is_on_manager = signed_certificates is not None
    if is_on_manager and not authority.has_ca(authority.get_ca_directory(network.path)):
        return Revocation(serials, is_in_ca_list=False, is_on_manager=True)
    try:
        certificates = nodes.revoke_node_certificates(network, name, [int(serial, 16) for serial in serials])
    except NotFound:
        if not is_on_manager:
            raise
        return Revocation(serials, is_in_ca_list=False, is_on_manager=True)
    serials = [*(certificate.serial for certificate in certificates), *serials]
    return Revocation(serials, is_in_ca_list=True, is_on_manager=is_on_manager)


def try_revoke_node(network: Network, name: str) -> bool:
    """As `revoke_node`, but return False if nothing on this machine can revoke a certificate of `name`."""
    try:
        revoke_node(network, name)
    except NotFound:
        return False
    except ConfigError:
        if authority.has_ca(authority.get_ca_directory(network.path)):
            raise
        return False
    return True
