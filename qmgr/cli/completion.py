"""Shell completion. Names come from the network file, so the node need not be running."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import get_completion_class

from qmgr import config
from qmgr.errors import QmgrError

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _make_completer(list_names: Callable[[config.Network, list[config.Node]], Iterable[str]]) -> Completer:
    """Wrap `list_names`, which receives the selected node, or every node if the selection is ambiguous."""

    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
        options = ctx.find_root().params
        try:
            network = config.load_network(config.find_config_file(options.get("config")))
        except QmgrError:
            return []
        try:
            selected_nodes = [network.nodes[config.choose_node(network, options.get("node"))]]
        except QmgrError:
            selected_nodes = list(network.nodes.values())
        return sorted({name for name in list_names(network, selected_nodes) if name.startswith(incomplete)})

    return complete


@_make_completer
def complete_nodes(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return all node names."""
    return network.nodes


@_make_completer
def complete_queues(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return the queues and aliases of the selected nodes."""
    return (name for node in selected_nodes for name in (*node.queues, *node.aliases))


@_make_completer
def complete_targets(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return the local queues and aliases, and every queue as QUEUE@NODE."""
    yield from (name for node in selected_nodes for name in (*node.queues, *node.aliases))
    yield from (f"{name}@{node.name}" for node in network.nodes.values() for name in node.queues)


@_make_completer
def complete_channels(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return the channels of the selected nodes."""
    from qmgr.config.channel_pairs import ChannelPairs

    channel_pairs = ChannelPairs(network)
    return (
        channel_pairs.get_channel_spec(direction, node.name).name
        for node in selected_nodes
        for direction in channel_pairs.iter_directions(node.name)
    )


@_make_completer
def complete_classes(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return all message classes."""
    return network.classes


@_make_completer
def complete_systems(network: config.Network, selected_nodes: list[config.Node]) -> Iterable[str]:
    """Return all systems and groups."""
    return (*network.systems, *network.groups)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and the names of nodes, queues and channels.

    \b
    bash, zsh:  eval "$(qmgr completion bash)"
    fish:       qmgr completion fish | source
    """
    completion_class = get_completion_class(shell)
    assert completion_class is not None
    click.echo(completion_class(ctx.find_root().command, {}, "qmgr", "_QMGR_COMPLETE").source())
