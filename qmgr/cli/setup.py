"""`qmgr init` and `qmgr check`."""

import os
from pathlib import Path
from shlex import quote
from typing import Any

import click

from qmgr import config
from qmgr.cli import context
from qmgr.cli.output import format_count, json_option, print_json, print_line
from qmgr.cli.tables import print_table
from qmgr.config import pushed
from qmgr.config.channel_pairs import ChannelPairs
from qmgr.config.names import format_names
from qmgr.config.template import render_template
from qmgr.errors import Conflict
from qmgr.platform import fsutil


@click.command("init")
@click.option("--insecure", is_flag=True, help="Use plain TCP between nodes, and create no certificates.")
@json_option
@click.pass_context
def init_network(ctx: click.Context, insecure: bool, as_json: bool) -> None:
    """Write a network file for a head office and a shop, with a CA and their certificates. Nothing is overwritten."""
    config_option = ctx.find_root().params["config"]
    path = Path(config_option or os.environ.get("QMGR_CONFIG") or "qmgr.toml")
    network = config.parse_network(render_template(insecure), path)
    fsutil.ensure_directory(path.parent, mode=0o777, parent_mode=0o777)
    try:
        file = open(fsutil.open_for_owner(path, os.O_WRONLY | os.O_EXCL, 0o666), "w", encoding="utf-8")  # noqa: SIM115
    except FileExistsError:
        raise Conflict(f"{path} already exists, and was not changed. Specify another file with -c.") from None
    try:
        with file:
            file.write(network.text)
        issued_nodes = [] if insecure else _issue_missing_certificates(network)
    except BaseException:
        path.unlink()
        raise
    if as_json:
        print_json({"path": str(network.path), "nodes": list(network.nodes), "issued": issued_nodes})
        return
    print_line(f"Wrote {path}, with the nodes {' and '.join(network.nodes)}.")
    if issued_nodes:
        print_line(
            f"Certificates for {' and '.join(issued_nodes)} are in {path.parent / 'tls'}/. "
            "Keep the CA's key there private."
        )
    prefix = f"qmgr -c {quote(config_option)}" if config_option else "qmgr"
    print_line(f"Start each node with: {prefix} -n NODE run")


def _issue_missing_certificates(network: config.Network) -> list[str]:
    from qmgr.tls import authority, files, nodes

    ca_directory = authority.get_ca_directory(network.path)
    uncertified_nodes = [
        node.name for node in network.nodes.values() if not (node.tls_dir / files.CERTIFICATE).exists()
    ]
    if uncertified_nodes and not authority.has_ca(ca_directory):
        authority.create_ca(ca_directory)
    for name in uncertified_nodes:
        nodes.issue_node_certificate(network, name)
    return uncertified_nodes


@click.command("check")
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")
@json_option
@click.pass_context
def check_network(ctx: click.Context, strict: bool, as_json: bool) -> None:
    """Validate the network file, and show the channels derived from it. With -n, only that node's."""
    local_network, network = context.load_network(), context.load_active_network()
    selected_node = context.get_explicit_node(network)
    local_node = selected_node or next(iter(context.list_local_nodes(local_network)), "")
    path = pushed.get_source_path(network, local_node)
    warnings = [*config.list_warnings(network), *_list_certificate_warnings(network, selected_node)]
    channel_pairs = ChannelPairs(network)
    directions = dict.fromkeys(
        direction
        for name in ([selected_node] if selected_node else network.nodes)
        for direction in channel_pairs.iter_directions(name)
    )
    channels: list[dict[str, Any]] = []
    for direction in directions:
        sending_spec, receiving_spec = (
            channel_pairs.get_channel_spec(direction, direction.origin),
            channel_pairs.get_channel_spec(direction, direction.destination),
        )
        addresses = receiving_spec.addresses or sending_spec.addresses
        channels.append(
            {
                "name": sending_spec.name,
                "from": direction.origin,
                "to": direction.destination,
                "sending": sending_spec.type,
                "receiving": receiving_spec.type,
                "dialled_by": direction.destination if receiving_spec.addresses else direction.origin,
                "address": next(iter(addresses), None),
                "addresses": addresses,
                "xmitq": sending_spec.xmitq,
            }
        )
    channels.sort(key=lambda channel: channel["name"] or "")
    if as_json:
        file = {"path": str(path), "digest": network.digest, "pushed": network.pushed}
        print_json(file | {"channels": channels, "warnings": warnings})
    else:
        counts = {"node": len(network.nodes), "system": len(network.systems), "route": len(network.routes)}
        summary = ", ".join(format_count(count, noun) for noun, count in counts.items())
        print_line(f"{path} ({network.digest}) is valid: {summary}.")
        if network.pushed:
            print_line(f"It is {network.pushed}, and is active on {local_node} until {local_network.path} is changed.")
        if channels:
            print_line()
            headings = ["CHANNEL", "FROM", "TO", "SENDING", "RECEIVING", "DIALLED BY", "AT", "XMITQ"]
            keys = ["name", "from", "to", "sending", "receiving", "dialled_by", "address", "xmitq"]
            rows = (channel | {"address": ", ".join(channel["addresses"]) or None} for channel in channels)
            print_table(headings, ([row[key] for key in keys] for row in rows))
        for warning in warnings:
            print_line(f"Warning: {warning}", err=True, fg="yellow")
    if strict and warnings:
        ctx.exit(1)


def _list_certificate_warnings(network: config.Network, selected_node: str | None) -> list[str]:
    from qmgr.tls import files

    node_names = [] if network.insecure else [selected_node] if selected_node else context.list_local_nodes(network)
    if uncertified_nodes := [
        name for name in node_names if not os.path.exists(network.nodes[name].tls_dir / files.CERTIFICATE)
    ]:
        return [
            f"No certificate is here for {format_names(uncertified_nodes)}. "
            "Issue one on the CA's machine: qmgr tls issue NODE"
        ]
    return []
