"""Serves the console's files, and the config summary that it needs in addition to the operators' endpoints."""

from pathlib import Path
from typing import Final

import msgspec

from qmgr.protocols.http.endpoint import Endpoint, NoParams, make_static_endpoint
from qmgr.protocols.http.request_context import RequestContext

_CONSOLE_DIRECTORY: Final = Path(__file__).parent


class ConfigSummary(msgspec.Struct):
    """The node's name and manager, and the names that routes may use."""

    node: str
    managed_by: str | None
    #: The same as in the node's status, so that a client can detect that this summary is out of date.
    config_digest: str
    classes: list[str]
    #: The systems and groups, which are the valid sources and destinations of a route.
    ends: list[str]
    #: The node's Unix time in seconds, from which a client computes a `Qmgr-Deadline`.
    time: float
    #: For each node that this one reaches through others: the last of them.
    last_hops: dict[str, str]


async def get_config_summary(context: RequestContext, params: NoParams) -> ConfigSummary:
    """Return the summary of the active config."""
    broker = context.broker
    network, topology = broker.network, broker.queues.topology
    indirect_nodes = [node for node in network.nodes if topology.get_next_hop(node) not in (None, node)]
    return ConfigSummary(
        node=broker.name,
        managed_by=network.managed_by,
        config_digest=network.digest,
        classes=sorted(network.classes),
        ends=sorted({*network.systems, *network.groups}),
        time=broker.environment.read_wall_time(),
        last_hops={node: topology.get_path_to(node)[-2] for node in indirect_nodes},
    )


def build_file_endpoints() -> list[Endpoint]:
    """Return an endpoint for the console's page, and one for each of its scripts, style sheets and images."""
    assets = (file for file in sorted(_CONSOLE_DIRECTORY.rglob("*")) if file.suffix in (".js", ".css", ".svg"))
    return [
        make_static_endpoint("/", _CONSOLE_DIRECTORY / "index.html"),
        *(make_static_endpoint(f"/console/{file.relative_to(_CONSOLE_DIRECTORY)}", file) for file in assets),
    ]
