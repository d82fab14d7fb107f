"""The CA's operations, with the hosts and directories that the network file gives each node."""

from collections.abc import Collection, Iterable, Mapping

from qmgr.config import Network
from qmgr.config.model import Node
from qmgr.config.units import WILDCARD_HOSTS, split_address
from qmgr.tls import authority, files
from qmgr.tls.authority import IssuedCertificate
from qmgr.tls.revocation import RevocationIndex, load_certificates, load_crls
from qmgr.tls.signing import get_node_name


def issue_node_certificate(
    network: Network, name: str, more_hosts: Iterable[str] = (), days: float | None = None
) -> IssuedCertificate:
    """Issue a certificate to the node `name`, for its hosts and `more_hosts`. The managing node also gets an issuer.

    `days` defaults to the node's `certificate_lifetime`.
    """
    node, ca_dir = network.nodes[name], authority.get_ca_directory(network.path)
    certificate = authority.issue_certificate(
        ca_dir, name, node.tls_dir, [*list_hosts(node), *more_hosts], days or node.certificate_lifetime / 86400
    )
    if name == network.managed_by:
        authority.ensure_issuer(ca_dir, node.tls_dir)
    return certificate


def list_hosts(node: Node) -> list[str]:
    """Return the host names and IP addresses that the network file gives for the certificate of `node`."""
    hosts = [split_address(address)[0] for address in (*node.addresses, node.http, node.client_listen) if address]
    return [*("localhost" if host in WILDCARD_HOSTS else host for host in hosts), *node.tls_hosts]


def revoke_node_certificates(
    network: Network, name: str, renewed_serials: Collection[int] = ()
) -> list[IssuedCertificate]:
    """Revoke every certificate of the node `name`, and return those that the CA signed itself.

    The node may have been removed from the network file. `renewed_serials` are those that the managing node signed.
    """
    ca_dir = authority.get_ca_directory(network.path)
    directories = [node.tls_dir for node in network.nodes.values()]
    is_known = (
        name in network.nodes
        or renewed_serials
        or any(get_node_name(certificate) == name for certificate in load_certificates(ca_dir / files.ISSUED))
    )
    may_have_renewals = is_known and (network.managed_by or files.read_file(ca_dir / files.ISSUERS))
    return authority.revoke_certificates(ca_dir, name, directories, renewed_serials if may_have_renewals else None)


def list_certificates(network: Network, cutoffs: Mapping[str, int] | None = None) -> list[IssuedCertificate]:
    """Return every certificate that the CA has issued or, without a CA, those in the nodes' local directories.

    `cutoffs` are the managing node's revocations.
    """
    ca_dir = authority.get_ca_directory(network.path)
    if authority.has_ca(ca_dir):
        return authority.list_issued_certificates(ca_dir, [node.tls_dir for node in network.nodes.values()], cutoffs)
    return [
        IssuedCertificate.from_certificate(node.name, certificate, RevocationIndex(load_crls(node.tls_dir), cutoffs))
        for node in network.nodes.values()
        for certificate in load_certificates(node.tls_dir / files.CERTIFICATE)[:1]
    ]
