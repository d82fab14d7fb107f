"""Sweep cases for both directions of the SQL bridge, on SQLite."""

import json

import sqlalchemy as sa

from benchmarks.servers import wait_until
from benchmarks.sweep.fixtures import build_local_network
from benchmarks.sweep.profiles import MessageChecker, MessageProfile, create_profile_cases
from benchmarks.sweep.trial import Trial
from benchmarks.workloads.rows import create_tables, is_outbox_empty, take_inbox_bodies
from qmgr.api.bridges import ListBridges, StartBridges

_OUTBOX = sa.table("qmgr_outbox", *map(sa.column, ("message_class", "body", "ordering_key", "headers")))


def measure_round_trip(trial: Trial, profile: MessageProfile) -> None:
    """Time rows from the outbox of `till`, through a source and a destination, to the inbox table of `erp`."""
    url = f"sqlite:///{trial.workspace.directory}/{{system}}.db"
    bridges = {
        "sources": {"out": {"system": "till", "url": url}},
        "destinations": {"in": {"system": "erp", "url": url}},
    }
    cluster = trial.start_node(build_local_network() | {"sql": bridges})
    client = cluster.get_client("HQ")
    outbox_engine, inbox_engine = create_tables(cluster.config_file)
    client.call(StartBridges("*"))
    wait_until(lambda: all(bridge.state == "running" for bridge in client.call(ListBridges())), "the bridges")
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        rows = [
            {
                "message_class": "order",
                "body": body,
                "ordering_key": options.get("key"),
                "headers": json.dumps(options["headers"]) if "headers" in options else None,
            }
            for _queue, body, options in specs
        ]
        with trial.time_step("insert, from table to table"):
            with outbox_engine.begin() as connection:
                connection.execute(_OUTBOX.insert(), rows)
            wait_until(lambda: is_outbox_empty(outbox_engine) and not cluster.get_depth("HQ", "erp"), "the rows")
        MessageChecker(profile, specs).check_bodies(take_inbox_bodies(inbox_engine))


CASES = create_profile_cases("sql", measure_round_trip, {"64B": 10_000, "64KiB": 100, "headers": 5000, "keys": 5000})
