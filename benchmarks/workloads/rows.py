"""W16's rows: from an outbox table at node A, through a source, a channel and a destination, to a table at node B."""

import os
import time
from pathlib import Path
from typing import Literal

import sqlalchemy as sa

from benchmarks.bodies import KIB
from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.postgres import start_postgres
from benchmarks.report.results import Metric
from benchmarks.servers import find_free_port, wait_until
from benchmarks.workloads.bridges import start_bridges
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace
from qmgr.bridges.sql.tables import iter_ddl
from qmgr.bridges.sql.urls import resolve_url
from qmgr.config import load_network
from qmgr.config.sql import SqlBridge

#: The row count makes a run last its planned duration at this many rows a second.
_PLANNED_RATE = 30_000
OUTBOX = sa.table("qmgr_outbox", sa.column("message_class"), sa.column("body"))
INBOX = sa.table("qmgr_inbox", sa.column("id"), sa.column("body"))


def measure_rows(
    workspace: Workspace, seconds: float, *, kind: Literal["postgresql", "sqlite"], metric: Metric
) -> Measurement:
    """Measure from the commit of a backlog of 1 KiB rows until each is committed at B, acked, and deleted at A."""
    cluster = Cluster(workspace, _build_network())
    url = "sqlite:///{system}.db"
    if kind == "postgresql":
        postgres = start_postgres(workspace)
        for system in ("till", "erp"):
            postgres.execute(f"CREATE DATABASE {system}")
        url = postgres.get_connection_string(database="{system}")
    (workspace.directory / "url").write_text(url.replace("sqlite:///", f"sqlite:///{workspace.directory}/"))
    outbox_engine, inbox_engine = create_tables(cluster.config_file)
    start_bridges(cluster)
    bodies = [os.urandom(KIB) for _ in range(max(round(seconds * _PLANNED_RATE), 1))]

    def is_drained() -> bool:
        # A row's message is stored before the row is deleted, so the queues are checked after the table.
        queues = (("A", "B"), ("B", "erp"))
        is_idle = not any(cluster.get_depth(*queue) for queue in queues)
        return is_idle and is_outbox_empty(outbox_engine) and not any(cluster.get_depth(*queue) for queue in queues)

    with outbox_engine.begin() as connection:
        connection.execute(OUTBOX.insert(), [{"message_class": "sale", "body": body} for body in bodies])
        start_time = time.monotonic()
    wait_until(is_drained, "the rows to arrive")
    elapsed_seconds = time.monotonic() - start_time
    received_bodies = take_inbox_bodies(inbox_engine)
    if received_bodies != bodies:
        raise BenchmarkError(f"{len(received_bodies):,} rows arrived of {len(bodies):,}, or they differ.")
    return Measurement({metric: len(bodies) / elapsed_seconds}, len(bodies), elapsed_seconds)


def create_tables(config_file: Path) -> list[sa.Engine]:
    """Create the tables of each SQL bridge in `config_file`, and return an engine for each."""
    engines = []
    for bridge in load_network(config_file).bridges:
        assert isinstance(bridge, SqlBridge)
        engine = sa.create_engine(resolve_url(bridge, bridge.system, config_file.parent), poolclass=sa.NullPool)
        with engine.begin() as connection:
            for statement in iter_ddl(bridge, engine.name):
                connection.exec_driver_sql(statement)
        engines.append(engine)
    return engines


def is_outbox_empty(engine: sa.Engine) -> bool:
    """Return whether the source has deleted every row."""
    with engine.connect() as connection:
        return connection.execute(sa.select(OUTBOX.c.message_class).limit(1)).first() is None


def take_inbox_bodies(engine: sa.Engine) -> list[bytes]:
    """Delete the rows of the inbox, and return their bodies in order."""
    with engine.begin() as connection:
        rows = connection.execute(INBOX.delete().returning(INBOX.c.id, INBOX.c.body)).all()
    return [row.body for row in sorted(rows, key=lambda row: row.id)]


def _build_network() -> dict[str, object]:
    return {
        "nodes": {"A": {}, "B": {"address": format_address(find_free_port())}},
        "systems": {"till": {"node": "A"}, "erp": {"node": "B"}},
        "classes": {"sale": {}},
        "routes": [{"class": "sale", "source": "till", "destination": "erp"}],
        "sql": {
            "sources": {"sales": {"system": "till", "url": {"file": "url"}}},
            "destinations": {"import": {"system": "erp", "url": {"file": "url"}}},
        },
    }
