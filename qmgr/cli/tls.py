"""`qmgr tls`: the network's certificate authority."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from qmgr.api.certificates import ListCertificates
from qmgr.cli import audit_notes, context, revoking
from qmgr.cli.output import print_json
from qmgr.cli.tables import print_table
from qmgr.config import Network
from qmgr.config.model import MAX_CERTIFICATE_LIFETIME
from qmgr.errors import ConfigError
from qmgr.tls import authority, files, nodes
from qmgr.tls.authority import IssuedCertificate
from qmgr.tls.identity import format_utc_time


@click.group()
def tls() -> None:
    """Create, renew and revoke the nodes' certificates."""


@tls.command("init")
def init_authority() -> None:
    """Create a certificate authority in tls/ beside the network file."""
    ca_directory = authority.get_ca_directory(context.load_network().path)
    authority.create_ca(ca_directory)
    click.echo(f"Created a CA in {ca_directory}. Back that directory up, and never copy {files.CA_KEY} to a node.")
    click.echo("Next: qmgr tls issue --all")


@tls.command("issue")
@click.argument("names", metavar="[NODE]...", nargs=-1)
@click.option("--all", "select_all", is_flag=True, help="Every node in the network file.")
@click.option("--days", type=click.IntRange(1, 30 * 365), help="Default: the node's certificate_lifetime, 820 days.")
@click.option("--host", "hosts", multiple=True, help="An additional host name or IP address for HTTPS.")
def issue_certificates(names: Sequence[str], select_all: bool, days: int | None, hosts: Sequence[str]) -> None:
    """Write a new private key and certificate to each NODE's directory. Earlier certificates stay valid."""
    if bool(names) == select_all:
        raise click.UsageError("Specify node names or --all, but not both.")
    network = context.load_network()
    for name in names:
        network.require_node(name, include_path=True)
    audited_serials = []
    for name in dict.fromkeys(names or network.nodes):
        certificate = nodes.issue_node_certificate(network, name, hosts, days)
        audited_serials.append(f"{name}:{certificate.serial}")
        click.echo(f"{name}: {network.nodes[name].tls_dir}, valid until {format_utc_time(certificate.expires_at)}")
    audit_notes.record_command(network, "tls issue", " ".join(audited_serials))
    click.echo("Copy each directory to its node's machine. A running node loads it on: qmgr reload")
    if days and days * 86400 > MAX_CERTIFICATE_LIFETIME:
        click.echo("Warning: Apple's systems refuse a server certificate that is valid for over 825 days.", err=True)
    if hosts and network.managed_by:
        click.echo("Warning: a renewal has only the hosts in the network file, so add these to tls_hosts.", err=True)


@tls.command("issuer")
@click.option("--stolen", is_flag=True, help="The earlier issuer is stolen, so end the revocations that it signed.")
@click.option("--revoke-previous", is_flag=True, help="Create none. Revoke the earlier issuers, and all they signed.")
def create_issuer(stolen: bool, revoke_previous: bool) -> None:
    """Give the managing node a new issuer, with which it renews certificates and enrols nodes."""
    if stolen and revoke_previous:
        raise click.UsageError("Run --stolen first, and --revoke-previous once the nodes have renewed.")
    network = context.load_network()
    ca_directory = authority.get_ca_directory(network.path)
    if network.managed_by is None:
        raise ConfigError(f"{network.path} has no managed_by, and only a managing node can renew certificates.")
    if revoke_previous:
        serials = authority.revoke_previous_issuers(ca_directory, [node.tls_dir for node in network.nodes.values()])
        audit_notes.record_command(network, "tls issuer", "revoke_previous=true")
        for serial in serials:
            click.echo(f"Issuer {serial:x} is revoked.")
        click.echo(_describe_distribution(network) if serials else "There is no earlier issuer.")
        return
    tls_dir = network.nodes[network.managed_by].tls_dir
    authority.create_issuer(ca_directory, tls_dir, is_previous_stolen=stolen)
    audit_notes.record_command(network, "tls issuer", "stolen=true" if stolen else "")
    click.echo(f"Wrote {tls_dir / files.ISSUER}. It can sign for any node, so keep it on {network.managed_by} alone.")
    click.echo(f"Once {network.managed_by} has the file, run there: qmgr reload")
    if stolen:
        click.echo(
            f"Only the revocations that {network.managed_by} has a record of making, and those in the CA's list, "
            "stay in force. Repeat any others with: qmgr tls revoke NODE"
        )


@tls.command("revoke")
@click.argument("name", metavar="NODE")
def revoke_certificates(name: str) -> None:
    """Revoke every certificate issued to NODE so far."""
    network = context.load_network()
    revocation = revoking.revoke_node(network, name)
    if revocation.is_in_ca_list:
        audit_notes.record_command(network, "tls revoke", f"name={name}")
    for serial in revocation.serials:
        click.echo(f"{name}: certificate {serial} is revoked.")
    if revocation.is_on_manager:
        click.echo(f"{network.managed_by} refuses {name} now, and is sending the revocation to the other nodes.")
    if revocation.is_in_ca_list:
        click.echo(f"A node refuses {name} once it has loaded the new list. {_describe_distribution(network)}")
    if name == network.managed_by:
        click.echo("If its issuer is stolen too, replace that: qmgr tls issuer --help")


def _describe_distribution(network: Network) -> str:
    if network.managed_by:
        return f"To send it to every node, on {network.managed_by}: qmgr config push"
    revocation_path = authority.get_ca_directory(network.path) / files.REVOCATIONS
    return f"The directories on this machine have it; copy {revocation_path} into those elsewhere, then: qmgr reload"


@tls.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in Unix seconds.")
def list_certificates(as_json: bool) -> None:
    """Show the certificates of the CA or else of this machine, and those that a running managing node has signed."""
    network = context.load_network()
    managed = revoking.call_local_manager(network, ListCertificates())
    certificates = nodes.list_certificates(network, managed.cutoffs if managed else {})
    for signed in managed.certificates if managed else ():
        if all(certificate.serial != signed.serial for certificate in certificates):
            certificates.append(IssuedCertificate(signed.node, signed.serial, signed.expires_at, signed.revoked_at))
    certificates.sort(key=lambda certificate: certificate.node)
    if as_json:
        print_json([asdict(certificate) | {"status": certificate.status} for certificate in certificates])
    elif certificates:
        rows = [
            (certificate.node, certificate.status, format_utc_time(certificate.expires_at), certificate.serial)
            for certificate in certificates
        ]
        print_table(["NODE", "STATUS", "EXPIRES", "SERIAL"], rows)
    else:
        click.echo("There are no certificates here. See: qmgr tls --help")
