"""The outbox and inbox tables in each real database, without a node."""

import json
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime

import pytest
import sqlalchemy as sa

from qmgr.api import ids
from qmgr.api.messaging import Delivery
from qmgr.bridges.sql import outbox_table, publisher
from qmgr.bridges.sql.inbox_table import POSSIBLE_DUPLICATE, InboxTable
from qmgr.bridges.sql.outbox_table import OutboxTable
from qmgr.bridges.sql.sessions import open_database
from qmgr.bridges.sql.tables import iter_ddl
from qmgr.bridges.sql.urls import resolve_url
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.message import DecodedDelivery
from qmgr.config.sql import SqlDestination, SqlSource
from qmgr.errors import BadRequest, ConfigError
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope

UNUSUAL_NAMES = ["Заказы \"1\" `2` 'x'; --", "100% %s %(body)s ?", ":body a:b \\ [x] VALUES (", "select", "a.b"]
DAY = 86400
SOURCE_NAME = "till1 on SHOP1"


@pytest.fixture
def connect(database):
    """A function that opens a bridge's session."""
    with ExitStack() as stack:
        yield lambda endpoint: stack.enter_context(
            closing(open_database(resolve_url(endpoint, endpoint.system), endpoint, endpoint.system))
        )


def define_source(database, **settings):
    return SqlSource(name="out", system="till1", url=database.url, **settings)


def define_destination(database, **settings):
    return SqlDestination(name="in", **{"system": "erp", "url": database.url, **settings})


def create_messages(*bodies, age=0, replayed=False, batch_id=None, **fields):
    """Return the messages of one delivery, whose id is `age` seconds old."""
    builder = BatchBuilder()
    builder.id = batch_id or ids.build_batch_id(int((time.time() - age) * 1000), int.from_bytes(builder.id) >> 16)
    for body in bodies:
        builder.add_message(body, fields)
    sealed_batch = builder.seal_batch()
    batch = sealed_batch.batch
    envelope = Envelope(batch.id, batch.count, "SHOP1", batch.checksum, batch.segment_size, 0, "order", "till1")
    members, segment = bitmap.pack(bitmap.full_mask(batch.count)), next(sealed_batch.iter_chunks())
    return DecodedDelivery(
        Delivery(1, "erp", envelope, members, 4, 1, replayed, False, None, segment, [])
    ).create_messages()


def insert_messages(inbox, messages):
    """Return the error of each message, or None."""
    errors = {message: error for part, error in inbox.insert_messages(messages) for message in part}
    return [errors[message] for message in messages]


def build_orders(*bodies):
    return [{"message_class": "order", "body": body} for body in bodies]


def list_bodies(rows):
    return [row.body for row in rows]


@pytest.mark.parametrize("name", UNUSUAL_NAMES)
def test_unusual_table_and_column_names_stay_data(database, connect, name):
    source = define_source(database, table=name, columns={"body": name, "id": f"{name} 2", "error": f"{name} 3"})
    table = database.create_tables(source)
    database.insert_rows(table, *build_orders(b"1", b"2"))
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    rows = outbox.read_rows()
    assert list_bodies(rows) == [b"1", b"2"]
    rows[1].error = name
    outbox.finish_rows(rows)
    assert database.select_rows(table, "body", "error") == [(b"2", name)]
    assert outbox.count_rows()[:2] == (0, 1)

    destination = define_destination(database, table=f"{name} in", columns={"body": name, "source": f"{name} 2"})
    table = database.create_tables(destination)
    assert (
        insert_messages(InboxTable(connect(destination), destination, name), create_messages(b"1", b"2")) == [None] * 2
    )
    assert database.select_rows(table, "body", "source") == [(b"1", "till1"), (b"2", "till1")]


def test_tables_in_another_schema(database, connect):
    if database.kind == "sqlite":
        schema = "main"
    else:
        schema = f"Схема 100% {database.engine.url.database}"
        database.execute(f'CREATE SCHEMA "{schema}"'.replace('"', "`" if database.kind == "mariadb" else '"'))
    source, destination = define_source(database, schema=schema), define_destination(database, schema=schema)
    table = database.create_tables(source)
    database.insert_rows(table, *build_orders(b"1"))
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    outbox.finish_rows(outbox.read_rows())
    assert database.count_rows(table) == 0
    table = database.create_tables(destination)
    insert_messages(InboxTable(connect(destination), destination, "erp"), create_messages(b"1"))
    assert database.select_rows(table, "body") == [(b"1",)]


@pytest.mark.parametrize("database", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.slow
def test_open_transaction_blocks_nothing_and_its_lower_id_is_read_after_its_commit(database, connect):
    source = define_source(database)
    table = database.create_tables(source)
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    with database.engine.begin() as connection:
        connection.execute(table.insert(), build_orders(b"first"))
    with database.engine.begin() as slow_connection, database.engine.connect() as failing_connection:
        slow_connection.execute(table.insert(), build_orders(b"late"))
        with database.engine.begin() as connection:
            connection.execute(table.insert(), build_orders(*[b"early"] * 1500))
        failing_connection.execute(table.insert(), build_orders(b"rolled back"))
        rows = outbox.read_rows()
        assert list_bodies(rows) == [b"first"] + [b"early"] * 1500
        rows[0].error = rows[-1].error = "invalid"
        outbox.finish_rows(rows[:1000])
        outbox.finish_rows(rows[1000:])
    database.insert_rows(table, *build_orders(b"last"))
    assert list_bodies(outbox.read_rows()) == [b"late", b"last"]


def test_batch_is_bounded_and_omits_rows_in_flight(database, connect, monkeypatch):
    monkeypatch.setattr(outbox_table, "MAX_BATCH_ROWS", 3)
    monkeypatch.setattr(outbox_table, "MAX_BATCH_BYTES", 10)
    source = define_source(database)
    database.insert_rows(database.create_tables(source), *build_orders(b"1", b"2", b"3", b"4", b"5" * 20, b"6"))
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    rows = outbox.read_rows()
    assert list_bodies(rows) == [b"1", b"2", b"3"]
    next_rows = outbox.read_rows({row.id for row in rows})
    assert list_bodies(next_rows) == [b"4"]
    outbox.finish_rows(rows + next_rows)
    assert list_bodies(outbox.read_rows()) == [b"5" * 20]


def test_row_that_reuses_an_id_is_not_deleted(database, connect):
    source = define_source(database)
    table = database.create_tables(source)
    database.insert_rows(table, *build_orders(b"old"))
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    (row,) = outbox.read_rows()
    database.execute("DELETE FROM qmgr_outbox")
    database.insert_rows(table, {"id": row.id, "message_class": "order", "body": b"new"})
    outbox.finish_rows([row])
    assert list_bodies(outbox.read_rows()) == [b"new"]


def test_only_the_owner_publishes_and_its_last_batch_is_recorded_after_a_claim(database, connect):
    source = define_source(database)
    table = database.create_tables(source)
    database.execute("DROP TABLE qmgr_sources")
    database.insert_rows(table, *build_orders(b"1", b"2"))
    first_outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    session = connect(source)
    second_outbox = OutboxTable(session, source, 100, "till2 on SHOP2")
    assert first_outbox.finish_rows([], has_next=True)
    assert not second_outbox.finish_rows([], has_next=True)

    with session.begin_transaction(is_write=True):
        second_outbox.ownership.replace_owner("till3 on SHOP3")
        assert second_outbox.ownership.read_owner() == SOURCE_NAME
        second_outbox.ownership.replace_owner(SOURCE_NAME)
        assert second_outbox.ownership.read_other_publisher() == SOURCE_NAME
    assert not first_outbox.finish_rows(first_outbox.read_rows()[:1], has_next=True)
    with session.begin_transaction(is_write=False):
        assert second_outbox.ownership.read_other_publisher() == SOURCE_NAME
    first_outbox.finish_rows([])
    with session.begin_transaction(is_write=False):
        assert second_outbox.ownership.read_other_publisher() is None
    assert list_bodies(second_outbox.read_rows()) == [b"2"]
    assert second_outbox.finish_rows([], has_next=True)


def test_only_errors_of_the_config_are_cleared(database, connect, monkeypatch):
    source = define_source(database)
    table = database.create_tables(source)
    errors = ["[config] No route", "Invalid priority", "[config] No route", "c held"]
    database.insert_rows(table, *(build_orders(b"")[0] | {"error": error} for error in errors))
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    monkeypatch.setattr(outbox_table, "MAX_BATCH_ROWS", 1)
    assert [outbox.clear_config_errors(after_id) for after_id in (None, 1, 3)] == [1, 3, None]
    assert database.select_rows(table, "error") == [(None,), ("Invalid priority",), (None,), ("c held",)]
    database.execute("UPDATE qmgr_outbox SET error = '[config] No route'")
    assert "set aside: No route. It is tried again whenever" in outbox.count_rows().rejection


def test_outbox_may_lack_optional_columns_and_gain_one(database, connect):
    source = define_source(database)
    with pytest.raises(ConfigError, match=r"qmgr_outbox does not exist. See: qmgr sql schema out"):
        OutboxTable(connect(source), source, 100, SOURCE_NAME)
    database.execute("CREATE TABLE qmgr_outbox (id INTEGER PRIMARY KEY, message_class TEXT, body TEXT, error TEXT)")
    with pytest.raises(ConfigError, match="has no column dedupe_key"):
        OutboxTable(connect(source), source, 100, SOURCE_NAME)
    database.execute("ALTER TABLE qmgr_outbox ADD dedupe_key TEXT")
    outbox = OutboxTable(connect(source), source, 100, SOURCE_NAME)
    database.execute(
        "ALTER TABLE qmgr_outbox ADD recipient TEXT",
        "INSERT INTO qmgr_outbox VALUES (1, 'order', 'text', NULL, 'k', 'erp')",
    )
    (row,) = outbox.read_rows()
    assert (row.recipient, row.headers) == ("erp", None)
    assert row.body in ("text", b"text")


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_insert_notifies_listening_session(database, connect):
    source = define_source(database)
    table = database.create_tables(source)
    session = connect(source)
    session.listen_for_rows()
    assert not session.wait_for_rows(0, None)
    database.insert_rows(table, *build_orders(b"1"))
    assert session.wait_for_rows(60, None)


def test_redelivered_message_is_not_inserted_again_after_its_row_was_deleted(database, connect):
    destination = define_destination(database)
    table = database.create_tables(destination)
    headers = {"имя": "a\0\\b", "day": date(2027, 1, 2)}
    messages = create_messages(b"\0\xff\\", b"", b"3", headers=headers, key="k", properties={"type": "t"})
    insert_messages(InboxTable(connect(destination), destination, "erp"), messages[:2])
    rows = database.select_rows(table, "message_id", "body", "message_class", "destination", "ordering_key")
    assert rows == [(message.id, message.body, "order", "erp", "k") for message in messages[:2]]
    stored_values = map(json.loads, database.select_rows(table, "headers", "properties")[0])
    assert list(stored_values) == [{"имя": "a\0\\b", "day": "2027-01-02"}, {"type": "t"}]

    database.execute("DELETE FROM qmgr_inbox")
    assert insert_messages(InboxTable(connect(destination), destination, "erp"), messages) == [None] * 3
    assert database.select_rows(table, "body") == [(b"3",)]
    # The copies of one publication share an id.
    insert_messages(InboxTable(connect(destination), destination, "ERP"), messages)
    assert database.count_rows(table) == 4


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_postgresql_columns_may_have_other_types(database, connect):
    database.execute("CREATE TABLE qmgr_inbox (message_id uuid, headers jsonb, body jsonb)")
    destination = define_destination(database)
    messages = create_messages(b'{"a": "\\n"}', b"{", b'"\0"', headers={"b": 1})
    errors = insert_messages(InboxTable(connect(destination), destination, "erp"), messages)
    assert [error is None for error in errors] == [True, False, False]
    assert database.execute("SELECT message_id::text, headers, body FROM qmgr_inbox") == [
        (messages[0].id, {"b": 1}, {"a": "\n"})
    ]
    database.execute(
        "CREATE TYPE kind AS ENUM ('order')",
        "CREATE TABLE qmgr_outbox AS SELECT 1 AS id, 'order'::kind AS message_class, message_id AS dedupe_key, "
        "headers, body, NULL::text AS error FROM qmgr_inbox",
    )
    source = define_source(database)
    (row,) = OutboxTable(connect(source), source, 100, SOURCE_NAME).read_rows()
    assert (row.message_class, row.body, row.headers) == ("order", '{"a": "\\n"}', '{"b": 1}')


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_time_that_python_cannot_hold_fails_only_its_row(database, connect):
    source = define_source(database)
    database.create_tables(source)
    database.execute(
        "INSERT INTO qmgr_outbox (message_class, body, deliver_at) VALUES "
        "('order', '', 'infinity'), ('order', '', '2030-01-02 03:04:05.5+03'), ('order', '', NULL)"
    )
    invalid_row, delayed_row, plain_row = OutboxTable(connect(source), source, 100, SOURCE_NAME).read_rows()
    with pytest.raises(BadRequest, match="Invalid deliver_at='infinity'"):
        publisher._build_message(invalid_row)
    assert publisher._build_message(delayed_row)[1]["deliver_at"] == datetime(2030, 1, 2, 0, 4, 5, 500_000, UTC)
    assert plain_row.deliver_at is None


def test_stale_process_is_fenced(database, connect):
    destination = define_destination(database)
    table = database.create_tables(destination)
    stale_inbox = InboxTable(connect(destination), destination, "erp")
    inbox = InboxTable(connect(destination), destination, "erp")
    with pytest.raises(ConfigError, match="another process"):
        insert_messages(stale_inbox, create_messages(b"stale"))
    insert_messages(inbox, create_messages(b"new"))
    assert database.select_rows(table, "body") == [(b"new",)]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_new_process_ends_the_transaction_of_a_frozen_one(database, connect):
    destination = define_destination(database)
    database.create_tables(destination)
    session = connect(destination)
    with pytest.raises(session.error_types), session.begin_transaction(is_write=True) as connection:
        connection.exec_driver_sql("LOCK TABLE qmgr_destinations")
        InboxTable(connect(destination), destination, "erp")
        connection.exec_driver_sql("SELECT 1")
    assert database.execute("SELECT system_name FROM qmgr_destinations") == [("erp",)]


def test_refused_rows_fail_alone_and_can_be_retried(database, connect):
    json_check = {"sqlite": "json(body) <> ''", "postgresql": "body::json IS NOT NULL", "mariadb": "json_valid(body)"}
    database.execute(
        "CREATE TABLE qmgr_inbox (body VARCHAR(20) UNIQUE CHECK (length(body) < 9), "
        f"CHECK ({json_check[database.kind]}))"
    )
    destination = define_destination(database)
    inbox = InboxTable(connect(destination), destination, "erp")
    messages = create_messages(b"1", b"1", b"2", b"123456789", b"\xff", b"{", b"3" * 30, b"4")
    errors = insert_messages(inbox, messages)
    assert [error is None for error in errors] == [True, False, True, False, False, False, False, True]
    assert errors[1].startswith("the database refused its row: ")
    assert errors[4] == "its body is not UTF-8, and the column body holds text"
    assert database.execute("SELECT body FROM qmgr_inbox ORDER BY body") == [("1",), ("2",), ("4",)]
    database.execute("DELETE FROM qmgr_inbox")
    assert insert_messages(inbox, messages[:2]) == [None, None]
    assert database.execute("SELECT body FROM qmgr_inbox") == [("1",)]


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True)
def test_row_that_is_refused_at_the_commit_fails_alone(database, connect):
    database.execute(
        "CREATE TABLE products (sku TEXT PRIMARY KEY)",
        "INSERT INTO products VALUES ('TEA')",
        "CREATE TABLE qmgr_inbox (body TEXT REFERENCES products DEFERRABLE INITIALLY DEFERRED)",
    )
    destination = define_destination(database)
    errors = insert_messages(InboxTable(connect(destination), destination, "erp"), create_messages(b"RYE", b"TEA"))
    assert "foreign key" in errors[0].lower() and errors[1] is None
    assert database.execute("SELECT body FROM qmgr_inbox") == [("TEA",)]


@pytest.mark.parametrize("change", ["DROP TABLE qmgr_inbox", "ALTER TABLE qmgr_inbox DROP COLUMN source"])
def test_missing_table_or_column_fails_no_message(database, connect, change):
    destination = define_destination(database)
    database.create_tables(destination)
    session = connect(destination)
    inbox = InboxTable(session, destination, "erp")
    database.execute(change)
    with pytest.raises(session.error_types):
        next(inbox.insert_messages(create_messages(b"1")))


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
@pytest.mark.slow
def test_body_beyond_max_allowed_packet_fails_alone(database, connect):
    destination = define_destination(database)
    table = database.create_tables(destination)
    session = connect(destination)
    messages = create_messages(b"large", b"largest", b"small")
    messages[0].body, messages[1].body = bytes(session.max_row_size + 1), bytes(session.max_row_size)
    errors = insert_messages(InboxTable(session, destination, "erp"), messages)
    assert "the database accepts" in errors[0] and errors[1:] == [None, None]
    assert database.count_rows(table) == 2


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
@pytest.mark.slow
def test_outbox_that_cannot_roll_back_is_refused(database, connect):
    source = define_source(database)
    database.execute(
        "CREATE TABLE qmgr_outbox (id INT, message_class TEXT, body BLOB, dedupe_key TEXT, error TEXT)",
        "ALTER TABLE qmgr_outbox ENGINE = MyISAM",
    )
    with pytest.raises(ConfigError, match="has the engine MyISAM"):
        OutboxTable(connect(source), source, 100, SOURCE_NAME)


def test_forgotten_id_is_reported_as_possible_duplicate(database, connect):
    destination = define_destination(database)
    table = database.create_tables(destination)
    inbox = InboxTable(connect(destination), destination, "erp")
    old, recently_inserted = create_messages(b"old", age=100 * DAY), create_messages(b"delayed", age=200 * DAY)
    from_future = create_messages(b"future", age=-100 * DAY, replayed=True)
    insert_messages(inbox, old + from_future)
    database.execute(f"UPDATE qmgr_applied SET applied_at = applied_at - {100 * DAY * 1000}")
    insert_messages(inbox, recently_inserted)
    assert not inbox.forget_ids(time.time() - 90 * DAY)
    assert database.execute("SELECT count(*) FROM qmgr_applied") == [(2,)]

    for message in old + recently_inserted:
        message.received.delivery.replayed = True
    new_messages = create_messages(b"replayed", age=DAY, replayed=True) + create_messages(b"slow clock", age=300 * DAY)
    errors = insert_messages(inbox, old + recently_inserted + from_future + new_messages)
    assert errors == [POSSIBLE_DUPLICATE, None, None, None, None]
    assert database.select_rows(table, "body") == [
        (b"old",),
        (b"future",),
        (b"delayed",),
        (b"replayed",),
        (b"slow clock",),
    ]


def test_commits_are_synced_whatever_the_default(database, connect):
    destination = define_destination(database)
    database.create_tables(destination)
    if database.kind == "mariadb":
        database.execute("SET GLOBAL innodb_flush_log_at_trx_commit = 2")
        try:
            with pytest.raises(ConfigError, match="innodb_flush_log_at_trx_commit = 2"):
                InboxTable(connect(destination), destination, "erp")
        finally:
            database.execute("SET GLOBAL innodb_flush_log_at_trx_commit = 1")
        database.execute("ALTER TABLE qmgr_inbox ENGINE = MyISAM")
        with pytest.raises(ConfigError, match="has the engine MyISAM"):
            InboxTable(connect(destination), destination, "erp")
    elif database.kind == "postgresql":
        database.execute(f"ALTER DATABASE {database.engine.url.database} SET synchronous_commit = off")
        with connect(destination).begin_transaction(is_write=True) as connection:
            assert connection.scalar(sa.text("SHOW synchronous_commit")) == "on"
        database.execute("ALTER TABLE qmgr_inbox SET UNLOGGED")
        with pytest.raises(ConfigError, match="is unlogged"):
            InboxTable(connect(destination), destination, "erp")
    else:
        assert connect(destination).connection.scalar(sa.text("PRAGMA synchronous")) == 3


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_sqlite_file_is_never_created_and_its_replacement_is_noticed(database, connect, tmp_path):
    with pytest.raises(ConfigError, match=r"missing\.db cannot be opened"):
        connect(define_destination(database, url=f"sqlite:///{tmp_path}/missing.db"))
    assert not list(tmp_path.iterdir())
    destination = define_destination(database)
    database.create_tables(destination)
    inbox = InboxTable(connect(destination), destination, "erp")
    path = database.engine.url.database
    shutil.move(shutil.copy(path, f"{path}.copy"), path)
    with pytest.raises(ConfigError, match="was replaced"):
        insert_messages(inbox, create_messages(b"1"))


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_text_of_a_utf16_database_is_not_read_as_bytes(database, connect, tmp_path):
    source = SqlSource(name="out", system="till1", url=f"sqlite:///{tmp_path}/utf16.db")
    with closing(sqlite3.connect(tmp_path / "utf16.db")) as connection, connection:
        connection.executescript(";".join(["PRAGMA encoding = 'UTF-16'", *iter_ddl(source, "sqlite")]))
        insert = "INSERT INTO qmgr_outbox (message_class, body, headers) VALUES ('order', ?, '{}')"
        connection.executemany(insert, [("чай",), (b"\xff\0\1",), (5,)])
    rows = OutboxTable(connect(source), source, 100, SOURCE_NAME).read_rows()
    assert [(row.body, row.headers) for row in rows] == [("чай", "{}"), (b"\xff\0\1", "{}"), ("5", "{}")]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        ("Did you mean order?", "Did you mean order? Correct"),
        ("", "its column error is empty text, and not NULL. Correct"),
    ],
)
def test_rejection_has_the_count_and_the_first_reason(database, connect, error, expected_text):
    source = define_source(database)
    database.insert_rows(database.create_tables(source), *(row | {"error": error} for row in build_orders(b"1", b"2")))
    rejection = OutboxTable(connect(source), source, 100, SOURCE_NAME).count_rows().rejection
    assert f"with id 1 (and 1 more) was set aside: {expected_text}" in rejection


def test_json_null_is_read_as_no_headers_or_properties():
    row = outbox_table.OutboxRow(1, "key", "order", b"", headers="null", properties=b"null")
    assert publisher._build_message(row) == (b"", {"dedupe_key": "key"})
