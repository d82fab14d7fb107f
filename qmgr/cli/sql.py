"""`qmgr sql`: operates SQL bridges, and prints the DDL of their tables."""

from typing import Final

import click

from qmgr.api.bridges import ClaimOutbox
from qmgr.cli import context, parameters
from qmgr.cli.bridges import create_bridge_group
from qmgr.cli.output import print_line, write_stdout
from qmgr.config import Network, names
from qmgr.config.sql import DIALECT_NAMES, SqlBridge
from qmgr.errors import ConfigError, NotFound

sql: Final = create_bridge_group("sql")


@sql.command("claim")
@click.argument("name", type=parameters.parse_name)
def claim_outbox(name: str) -> None:
    """Make a source take its table over from another source, after a move or in a copy of a database."""
    owner = context.call_node(ClaimOutbox(name))
    print_line(f"The source {name} takes its table over from {owner} within 5 seconds.")


@sql.command("schema")
@click.argument("name", type=parameters.parse_name)
@click.option(
    "--dialect",
    type=click.Choice(["postgresql", "mariadb", "mysql", "sqlite"]),
    help="The kind of database. By default, that of the bridge's url.",
)
def print_schema(name: str, dialect: str | None) -> None:
    """Print the SQL that creates a bridge's tables. It needs neither the node nor the database."""
    try:
        from qmgr.bridges.sql.tables import iter_ddl
    except ImportError:
        raise ConfigError("SQLAlchemy is not installed. Install qmgr with its `sql` extra.") from None
    network = context.load_active_network()
    statements = [
        statement
        for bridge in _find_bridges(network, name)
        for statement in iter_ddl(bridge, DIALECT_NAMES[dialect] if dialect else _find_dialect(network, bridge))
    ]
    write_stdout("\n".join(f"{statement};\n" for statement in statements).encode())


def _find_bridges(network: Network, name: str) -> list[SqlBridge]:
    """Return the source and the destination `name`, which may be that of one member of a group, as `list` shows it."""
    bridges = [bridge for bridge in network.bridges if isinstance(bridge, SqlBridge)]
    matching_bridges = [
        bridge
        for bridge in bridges
        if name in (bridge.name, *(f"{bridge.name}/{system.name}" for system in network.get_bridge_systems(bridge)))
    ]
    if not matching_bridges:
        raise NotFound(names.format_unknown_name("SQL bridge", name, {bridge.name for bridge in bridges}))
    return matching_bridges


def _find_dialect(network: Network, bridge: SqlBridge) -> str:
    from qmgr.bridges.sql.urls import resolve_url

    try:
        return resolve_url(bridge, bridge.system, network.path.parent).get_backend_name()
    except ConfigError as error:
        reason = str(error).removesuffix(" in the daemon")
        raise ConfigError(f"The database of {bridge.name} is unknown: {reason}. Specify it with --dialect.") from None
