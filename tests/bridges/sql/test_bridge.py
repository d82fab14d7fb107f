"""SQL sources and destinations on real daemons and databases."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy as sa

from qmgr import config
from qmgr.api.bridges import ClaimOutbox, ListBridges, StartBridges, StopBridges
from qmgr.api.incidents import ListIncidents
from qmgr.api.operating import Reload
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.sql import source
from qmgr.bridges.sql.outbox_table import OutboxTable
from qmgr.bridges.sql.sessions import open_database
from qmgr.errors import BadRequest, NotFound
from tests.handlers.bus import change_messages, list_queue_messages
from tests.harness import pages, wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.ha import HA_TABLES, HaCluster, create_database

pytestmark = pytest.mark.slow

SYSTEMS = """
[systems]
till = { node = "TILL_NODE" }
erp = { node = "HQ" }
web = { node = "HQ" }
[classes]
order = {}
note = {}
unrouted = {}
[[routes]]
class = "order"
source = "till"
destination = "erp"
[[routes]]
class = "note"
source = "till"
destination = "web"
[sql.sources.out]
system = "till"
url = { file = "url" }
[sql.destinations.in]
system = "erp"
url = { file = "url" }
"""
ONE_NODE = 'insecure = true\n[nodes.HQ]\nmax_message_size = "1MB"\n' + SYSTEMS.replace("TILL_NODE", "HQ")
TWO_NODES = f'insecure = true\n{FAST_RETRIES}[nodes.HQ]\naddress = "<HQ>"\n[nodes.SHOP1]\n' + SYSTEMS.replace(
    "TILL_NODE", "SHOP1"
)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def create_site(network, database):
    """A function that writes a network whose two bridges use `database`, and creates their tables."""

    def create_network_and_tables(text):
        test_network = network(text)
        (test_network.directory / "url").write_text(database.url)
        outbox, inbox = map(database.create_tables, config.load_network(test_network.path).bridges)
        return SimpleNamespace(network=test_network, outbox=outbox, inbox=inbox)

    return create_network_and_tables


def wait_for_bridge(node, name, state, text=""):
    def get_bridge():
        return node.client.call(ListBridges(name))[0]

    wait_until(lambda: (bridge := get_bridge()).state == state and text in bridge.reason, get_bridge)


def wait_for_row_count(database, table, row_count):
    wait_until(lambda: database.count_rows(table) == row_count, lambda: f"{database.count_rows(table)} rows")


def build_order(body, **columns):
    return {"message_class": "order", "body": body, **columns}


def test_rows_travel_in_order_and_invalid_ones_are_set_aside(create_site, database):
    site = create_site(ONE_NODE)
    invalid_rows = {
        "Did you mean order?": {"message_class": "ordr", "body": b""},
        "No route carries the class unrouted from till": {"message_class": "unrouted", "body": b"", "expiry": 5},
        "No route carries the class order from till to web": build_order(b"", recipient="web"),
        "nobody": build_order(b"", recipient="nobody"),
        "headers must hold a JSON object": build_order(b"", headers="[1]"),
        "The headers have": build_order(b"", headers=json.dumps({"a": "x" * 70_000})),
        "Unknown property": build_order(b"", properties='{"colour": "red"}'),
        "priority": build_order(b"", priority=10),
        "max_message_size": build_order(bytes(2 << 20)),
        "which has another body": build_order(b"other", dedupe_key="S1"),
    }
    rows = [build_order(b"first", dedupe_key="S1"), build_order(b"first", dedupe_key="S1")]
    for index, invalid_row in enumerate(invalid_rows.values()):
        rows += [invalid_row, build_order(b"%d" % index, ordering_key="k")]
    note = {"message_class": "note", "body": b"n", "headers": '{"a": [1]}', "priority": 9, "correlation_id": "c"}
    rows += [
        build_order(bytes(300_000), ordering_key="k"),
        note | {"properties": '{"content_type": "text/plain"}', "expiry": 3600},
    ]
    rows += [{"message_class": "Order", "body": b"S1", "is_registration": True}]
    database.insert_rows(site.outbox, *rows)
    (hq,) = site.network.start("HQ")

    wait_for_row_count(database, site.inbox, len(invalid_rows) + 2)
    bodies = [body for (body,) in database.select_rows(site.inbox, "body")]
    assert bodies == [b"first", *(b"%d" % index for index in range(len(invalid_rows))), bytes(300_000)]
    wait_for_row_count(database, site.outbox, len(invalid_rows))
    for expected_error, (error,) in zip(invalid_rows, database.select_rows(site.outbox, "error"), strict=True):
        assert expected_error in error
        # A retry would send an oversized row after the newer rows of its key.
        assert not (expected_error == "max_message_size" and error.startswith("[config]"))
    (message,) = hq.consume_messages("web", 1)
    assert (message.headers, message.priority, message.correlation_id) == ({"a": [1]}, 9, "c")
    assert message.properties.content_type == "text/plain"
    hq.client.register("Order", b"S1", source="till")
    row_registration, registration = hq.consume_messages("till.OUTBOX", 2)
    assert (row_registration.message_class, row_registration.key) == ("Order", registration.key)

    wait_until(lambda: hq.client.call(ListBridges("out"))[0].rejected == len(invalid_rows))
    assert "set its column error to NULL" in hq.run_cli("status", status=None).stdout
    database.execute("UPDATE qmgr_outbox SET message_class = 'order', error = NULL WHERE message_class = 'ordr'")
    wait_for_row_count(database, site.inbox, len(invalid_rows) + 3)


@only_sqlite
@pytest.mark.parametrize("has_later_row", [False, True])
def test_rows_without_a_route_are_sent_in_order_after_a_reload(create_site, database, has_later_row):
    site = create_site(ONE_NODE)
    rows = [{"message_class": "unrouted", "body": b"%d" % index, "ordering_key": "k"} for index in range(3)]
    database.insert_rows(site.outbox, *rows[:2], build_order(b"", priority=10))
    (hq,) = site.network.start("HQ")
    wait_until(lambda: hq.client.call(ListBridges("out"))[0].rejected == 3)
    wait_for_bridge(hq, "in", "running")
    route = '[[routes]]\nclass = "unrouted"\nsource = "till"\ndestination = "erp"\n'
    site.network.path.write_text(site.network.path.read_text() + route)
    # The lock keeps the source from reading, so the later row is there before it can notice the reload.
    with database.engine.begin() as connection:
        if has_later_row:
            connection.exec_driver_sql("BEGIN EXCLUSIVE")
            connection.execute(site.outbox.insert().values(rows[2]))
        hq.client.call(Reload())
    wait_for_row_count(database, site.inbox, 2 + has_later_row)
    assert database.select_rows(site.inbox, "body") == [(row["body"],) for row in rows[: 2 + has_later_row]]
    wait_for_row_count(database, site.outbox, 1)


@only_sqlite
def test_source_on_another_node_sends_no_row_until_it_claims_the_table(create_site, database):
    site = create_site(TWO_NODES)
    (shop,) = site.network.start("SHOP1")
    wait_for_bridge(shop, "out", "running")
    site.network.path.write_text(
        site.network.path.read_text()
        + '[sql.sources.other]\nsystem = "web"\nurl = { file = "url" }\n'
        + '[[routes]]\nclass = "order"\nsource = "web"\ndestination = "erp"\n'
    )
    shop.stop()
    database.insert_rows(site.outbox, build_order(b"1"))
    (hq,) = site.network.start("HQ")
    wait_for_bridge(hq, "other", "retrying", "belongs to the source of till on SHOP1")
    assert "run: qmgr sql claim other" in hq.run_cli("status", status=None).stdout
    assert database.select_rows(site.outbox, "body", "error") == [(b"1", None)]

    # The owner needs nothing from its store, as on a replaced machine.
    shutil.rmtree(shop.data)
    shop.start()
    wait_for_row_count(database, site.inbox, 1)
    with pytest.raises(BadRequest, match="no other owner"):
        shop.client.call(ClaimOutbox("out"))
    with pytest.raises(NotFound):
        hq.client.call(ClaimOutbox("in"))

    assert "from till on SHOP1" in hq.run_cli("sql", "claim", "other").stdout
    wait_for_bridge(shop, "out", "retrying", "belongs to the source of web on HQ")
    database.insert_rows(site.outbox, build_order(b"2"))
    wait_for_row_count(database, site.inbox, 2)
    assert database.select_rows(site.inbox, "source", "body") == [("till", b"1"), ("web", b"2")]
    assert hq.client.call(ListIncidents()) == []


@only_sqlite
def test_claim_from_a_source_that_was_killed_within_a_batch_is_an_incident(create_site, database, monkeypatch):
    site = create_site(ONE_NODE)
    database.execute("INSERT INTO qmgr_sources VALUES ('qmgr_outbox', 'till on OLD', 'till on OLD', 1)")
    database.insert_rows(site.outbox, build_order(b"1"))
    (hq,) = site.network.start("HQ")
    wait_for_bridge(hq, "out", "retrying", "belongs to the source of till on OLD")
    hq.client.call(ClaimOutbox("out"))
    wait_for_bridge(hq, "out", "starting", "for the source of till on OLD to finish its batch")
    hq.client.call(StopBridges("out"))
    wait_for_bridge(hq, "out", "stopped")

    # The source continues in this process, where its timeout can be changed.
    monkeypatch.setattr(source, "HANDOVER_TIMEOUT", 0)
    assignments = list_assignments(config.load_network(site.network.path), "HQ")
    (assignment,) = [assignment for assignment in assignments if assignment.name == "out"]
    context = SimpleNamespace(assignment=assignment, send_exchange=None)
    with closing(open_database(sa.make_url(database.url), assignment.endpoint, "till")) as session:
        # A restart of the earlier owner must not erase the record of its batch.
        OutboxTable(session, assignment.endpoint, 100, "till on OLD")
        source.Source(context, hq.client, session)._wait_for_handover()
    (incident,) = hq.client.call(ListIncidents())
    assert (incident.kind, incident.subject) == ("source_replay", "out")
    assert "till on OLD" in incident.text and "from the id 1 on" in incident.text


@only_sqlite
def test_members_of_a_group_do_not_send_the_rows_of_one_secret_url(create_site, database):
    members = 'till = { node = "HQ", groups = ["tills"] }\ntill2 = { node = "HQ", groups = ["tills"] }'
    site = create_site(
        ONE_NODE.replace('till = { node = "HQ" }', members).replace('system = "till"', 'system = "tills"')
    )
    database.insert_rows(site.outbox, build_order(b"1"))
    (hq,) = site.network.start("HQ")
    for name in ("out/till", "out/till2"):
        wait_for_bridge(hq, name, "retrying", "Put {system} in the url")
    assert database.select_rows(site.outbox, "body", "error") == [(b"1", None)]

    (site.network.directory / "url").write_text("sqlite:///{system}.db")
    wait_for_bridge(hq, "out/till2", "retrying", "till2.db cannot be opened")


@only_sqlite
def test_sqlite_values_of_any_type_fail_only_their_row(create_site, database):
    site = create_site(ONE_NODE)
    invalid_text = "CAST(x'ff' AS TEXT)"
    invalid_values = [
        *((column, invalid_text) for column in ("ordering_key", "headers", "recipient", "dedupe_key", "reply_to")),
        *((column, "'soon'") for column in ("priority", "expiry", "deliver_at", "is_registration")),
        *(("recipient", "x'00'"), ("expiry", "-1"), ("priority", "1.5"), ("ordering_key", "''"), ("deliver_at", "1")),
    ]
    insert = "INSERT INTO qmgr_outbox (message_class, body, {}) VALUES ({}, {}, {})"
    database.execute(
        *(insert.format(column, "'order'", "''", value) for column, value in invalid_values),
        insert.format("priority", invalid_text, "''", 1),
        insert.format("deliver_at", "'order'", "'later'", "'2999-01-01 08:00:00'"),
        insert.format("deliver_at", "'order'", "'Чай'", "'2001-01-01 08:00:00+03:00'"),
        insert.format("ordering_key", "'order'", 450, 7),
    )
    site.network.start("HQ")
    wait_for_row_count(database, site.outbox, len(invalid_values) + 1)
    wait_for_row_count(database, site.inbox, 2)
    assert sorted(database.select_rows(site.inbox, "body")) == [(b"450",), ("Чай".encode(),)]


@only_sqlite
def test_full_node_pauses_the_source_until_it_has_capacity(create_site, database):
    site = create_site(ONE_NODE.replace("[systems]", '[nodes.HQ.queues."till.OUTBOX"]\nmax_depth = 3\n[systems]'))
    bodies = [b"%d" % index for index in range(5)]
    database.insert_rows(site.outbox, *(build_order(body, is_registration=True) for body in bodies))
    (hq,) = site.network.start("HQ")
    wait_for_bridge(hq, "out", "paused", "till.OUTBOX")
    assert database.select_rows(site.outbox, "body", "error") == [(b"3", None), (b"4", None)]
    assert [message.body for message in hq.consume_messages("till.OUTBOX", 5)] == bodies
    wait_for_bridge(hq, "out", "running")


def test_database_outage_and_missing_table_fail_no_message(create_site, database, get_server):
    site = create_site(ONE_NODE)
    (hq,) = site.network.start("HQ")
    wait_for_bridge(hq, "in", "running")
    database.execute("ALTER TABLE qmgr_inbox RENAME TO renamed")
    hq.client.publish_many("order", [b"1", b"2"], source="till")
    wait_for_bridge(hq, "in", "retrying", "the table qmgr_inbox does not exist. See: qmgr sql schema in")
    database.execute("ALTER TABLE renamed RENAME TO qmgr_inbox")
    wait_for_row_count(database, site.inbox, 2)
    if database.kind == "sqlite":
        return

    server = get_server(database.kind)
    server.stop()
    try:
        hq.client.publish("order", b"3", source="till")
        for name in ("in", "out"):
            wait_for_bridge(hq, name, "retrying", "it cannot connect")
    finally:
        server.start()
    wait_for_row_count(database, site.inbox, 3)
    hq.wait_for_depth("erp", 0)

    (site.network.directory / "url").write_text(database.url.replace(server.password, f"wrong{server.password}"))
    hq.run_cli("sql", "stop", "in")
    wait_for_bridge(hq, "in", "stopped")
    hq.run_cli("sql", "start", "in")
    wait_for_bridge(hq, "in", "retrying", "user")
    assert server.password not in hq.run_cli("sql", "list").stdout + hq.log_path.read_text()


@only_sqlite
def test_refused_row_gets_the_status_error_until_it_is_retried(create_site, database):
    site = create_site(ONE_NODE)
    database.execute(
        "CREATE TRIGGER refuse BEFORE INSERT ON qmgr_inbox WHEN new.body = CAST('2' AS BLOB) "
        "BEGIN SELECT RAISE(ABORT, 'closed period'); END"
    )
    (hq,) = site.network.start("HQ")
    hq.client.publish_many("order", [b"1", b"2", b"3"], source="till", key="k")
    wait_for_row_count(database, site.inbox, 2)
    (message,) = list_queue_messages(hq, "erp", status="error")
    assert message.reason == "the database refused its row: closed period"
    database.execute("DROP TRIGGER refuse")
    change_messages(hq, "retry", "erp")
    wait_for_row_count(database, site.inbox, 3)


@only_sqlite
def test_restores_of_the_node_and_of_the_outbox_double_no_row(create_site, database):
    site = create_site(TWO_NODES)
    hq, shop = site.network.start("HQ", "SHOP1")
    hq.client.call(StopBridges("in"))
    shop.client.call(StopBridges("out"))
    wait_for_bridge(hq, "in", "stopped")
    wait_for_bridge(shop, "out", "stopped")
    database.insert_rows(site.outbox, build_order(b"before the backup"))
    database.execute("CREATE TABLE outbox_backup AS SELECT * FROM qmgr_outbox")
    shop.client.call(StartBridges("out"))
    hq.wait_for_depth("erp", 1)
    hq.stop()
    backup = shutil.copytree(hq.data, hq.data.with_name("backup"))

    hq.start().client.call(StartBridges("in"))
    database.insert_rows(site.outbox, build_order(b"after the backup"))
    wait_for_row_count(database, site.inbox, 2)
    wait_for_row_count(database, site.outbox, 0)
    hq.stop()
    shutil.rmtree(hq.data)
    backup.rename(hq.data)
    database.execute("DELETE FROM qmgr_inbox", "INSERT INTO qmgr_outbox SELECT * FROM outbox_backup")

    hq.start().wait_for_depth("erp", 2)
    hq.client.call(StartBridges("in"))
    database.insert_rows(site.outbox, build_order(b"last"))
    wait_until(lambda: (b"last",) in database.select_rows(site.inbox, "body"))
    hq.wait_for_depth("erp", 0)
    assert database.select_rows(site.inbox, "body") == [(b"last",)]


@only_sqlite
def test_restored_inbox_database_is_reported_and_refilled_by_a_restore_of_the_node(create_site, database):
    site = create_site(TWO_NODES)
    hq, shop = site.network.start("HQ", "SHOP1")
    shop.client.publish("order", b"1", source="till")
    wait_for_row_count(database, site.inbox, 1)
    hq.stop()
    node_backup = shutil.copytree(hq.data, hq.data.with_name("backup"))
    hq.start()
    shop.client.publish("order", b"2", source="till")
    wait_for_row_count(database, site.inbox, 2)
    path = Path(database.engine.url.database)
    database.execute(f"VACUUM INTO '{path}.backup'")
    shop.client.publish("order", b"3", source="till")
    wait_for_row_count(database, site.inbox, 3)
    hq.wait_for_depth("erp", 0)
    assert not hq.client.call(ListIncidents())

    Path(f"{path}.backup").rename(path)
    (incident,) = wait_until(lambda: hq.client.call(ListIncidents()))
    assert (incident.kind, incident.subject) == ("inbox_restored", "in")
    hq.stop()
    shutil.rmtree(hq.data)
    node_backup.rename(hq.data)
    hq.start()
    wait_for_row_count(database, site.inbox, 3)
    assert database.select_rows(site.inbox, "body") == [(b"1",), (b"2",), (b"3",)]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_frozen_instance_doubles_no_row_after_a_failover(create_site, database, get_server):
    text = TWO_NODES.replace('address = "<HQ>"', 'address = ["<HQ>", "<HQb>"]')
    site = create_site(text + HA_TABLES.replace('.dsn" }', '.dsn" }\nlease = "3s"'))
    postgres = get_server("postgresql")
    cluster = HaCluster(site.network, postgres.get_connection_string(database=create_database(postgres)))
    processes = []
    try:
        active, _ = cluster.start("a", "b")
        wait_for_bridge(active, "in", "running")
        (shop,) = site.network.start("SHOP1")
        # The lock holds the destination within its transaction, with leased messages.
        with database.engine.begin() as connection:
            connection.exec_driver_sql("LOCK TABLE qmgr_applied")
            shop.client.publish_many("order", [b"1", b"2"], source="till")
            wait_until(lambda: database.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
            processes = [psutil.Process(active.process.pid), *psutil.Process(active.process.pid).children()]
            for process in processes:
                process.send_signal(signal.SIGSTOP)
        wait_for_row_count(database, site.inbox, 2)
        while processes:
            processes.pop().send_signal(signal.SIGCONT)
        wait_until(lambda: not psutil.Process(active.process.pid).children(), "the stale bridge to end")
        shop.client.publish("order", b"3", source="till")
        wait_for_row_count(database, site.inbox, 3)
        assert database.select_rows(site.inbox, "body") == [(b"1",), (b"2",), (b"3",)]
    finally:
        for process in processes:
            process.kill()
        cluster.close()


def test_manual_page_runs(tmp_path):
    pages.run_page("docs/how-to/sql.md", tmp_path)
