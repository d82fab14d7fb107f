"""`qmgr run` and `qmgr reload`."""

import click

from qmgr.api.operating import Reload
from qmgr.cli import context
from qmgr.cli.output import json_option, print_json, print_line
from qmgr.cli.progress import show_stages
from qmgr.platform.process_setup import suspend_garbage_collection


@click.command("run")
def run_node() -> None:
    """Run a node, until SIGTERM or Ctrl-C. SIGHUP reloads the network file. The log goes to stderr."""
    network = context.load_network()
    name = context.get_node_name(network)

    with suspend_garbage_collection():
        from qmgr.daemon import lifecycle

    with show_stages() as progress:
        lifecycle.run_daemon(network, name, progress)


@click.command("reload")
@json_option
def reload_node(as_json: bool) -> None:
    """Apply the network file to the running node. If it is invalid, the old one stays active."""
    status = context.call_node(Reload())
    if as_json:
        print_json(status)
    else:
        print_line(f"{status.node} has reloaded {status.config_path} ({status.config_digest}).")
