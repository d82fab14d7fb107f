"""The [sql] section, the URL, and `qmgr sql schema`."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from qmgr.bridges.sql import tables
from qmgr.bridges.sql.urls import redact_passwords, resolve_url
from qmgr.cli import cli
from qmgr.config import sql
from qmgr.config.loading import parse_network
from qmgr.config.model import Secret
from qmgr.errors import ConfigError

NETWORK = """
[nodes.HQ]
[systems]
erp = { node = "HQ", groups = ["all"] }
web = { node = "HQ", groups = ["all"] }
[sql.sources.out]
"""
SOURCE = 'system = "erp"\nurl = "sqlite:///erp.db"\n'


def parse_bridges(text):
    return parse_network(NETWORK + text, Path("qmgr.toml")).bridges


def test_tables_have_default_names():
    source, destination = parse_bridges(SOURCE + "[sql.destinations.in]\n" + SOURCE)
    assert (source.table, destination.table) == ("qmgr_outbox", "qmgr_inbox")
    assert set(tables.define_outbox(source, "sqlite").c.keys()) == set(sql.OUTBOX_COLUMNS)
    assert set(tables.define_inbox(destination, "sqlite").c.keys()) == set(sql.INBOX_COLUMNS)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ('system = "erp"', "sql.sources.out: The key url is missing"),
        ('system = "erp"\nurl = "postgresql://app:hunter2@db/erp"', "specify a URL with a password as"),
        ('system = "erp"\nurl = "postgresql://a/b:hunter2@db/erp"', "specify a URL with a password as"),
        ('system = "erp"\nurl = "postgresql://db/erp?password=hunter2"', "specify a URL with a password as"),
        ('system = "erp"\nurl = "host=db password=hunter2"', "Expected a URL that begins with"),
        ('system = "erp"\nurl = { text = "hunter2" }', "specify this as"),
        ('system = "erp"\nurl = "sqlite://erp.db"', "Expected sqlite:///FILE"),
        ('system = "erp"\nurl = "sqlite:///:memory:"', "Expected sqlite:///FILE"),
        (SOURCE + 'table = ""', "use 1 to 64 printable characters"),
        (SOURCE + 'columns = { bdy = "x" }', "Did you mean body?"),
        (SOURCE + 'columns = { body = "ID" }', "The columns id and body would both be named 'ID'"),
        (SOURCE.replace('"erp"', '"all"'), "already uses the table qmgr_outbox for erp"),
        (SOURCE + "[sql.sources.other]\n" + SOURCE, "The SQL source out already uses the table"),
        (SOURCE + '[sql.destinations.in]\ntable = "qmgr_outbox"\n' + SOURCE, "already uses the table"),
    ],
)
def test_invalid_section_is_rejected_without_repeating_a_password(text, expected_error):
    with pytest.raises(ConfigError) as error:
        parse_bridges(text)
    assert expected_error in str(error.value) and "hunter2" not in str(error.value)


def test_each_member_of_a_group_has_its_own_database():
    (source,) = parse_bridges('system = "all"\nurl = "sqlite:///{system}.db"')
    assert resolve_url(source, "web").database == "web.db"


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "postgresql://app:hunter2/erp",
        "postgresql://app:a@hunter2@db/erp",
        "hunter2://db",
        "sqlite://hunter2",
    ],
)
def test_invalid_secret_url_is_not_repeated(url, monkeypatch):
    monkeypatch.setenv("DATABASE", url)
    with pytest.raises(ConfigError) as error:
        resolve_url(sql.SqlSource(name="out", system="erp", url=Secret(env="DATABASE")), "erp")
    assert "hunter2" not in str(error.value)


def test_passwords_are_redacted():
    url = resolve_url(sql.SqlSource(name="out", system="erp", url="postgres://a:x%40y@db/erp?sslpassword=pw"), "erp")
    assert redact_passwords("x@y and pw", url) == "*** and ***"


def test_schema_command_takes_the_dialect_from_the_url_or_the_option(tmp_path, monkeypatch):
    (tmp_path / "qmgr.toml").write_text(NETWORK + 'system = "all"\nurl = { env = "DATABASE" }\ntable = "50% a"')

    def run_schema(*arguments):
        return CliRunner().invoke(cli, ["-c", str(tmp_path / "qmgr.toml"), "sql", "schema", *arguments])

    def get_error(*arguments):
        result = run_schema(*arguments)
        assert result.exit_code
        return f"{result.output} {result.exception}"

    monkeypatch.delenv("DATABASE", raising=False)
    assert "Specify it with --dialect" in get_error("out")
    assert "Did you mean out?" in get_error("outt")
    assert "CREATE TABLE `50% a` (" in run_schema("out", "--dialect", "mariadb").output
    monkeypatch.setenv("DATABASE", "postgresql://app:hunter2@db/erp")
    assert 'AFTER INSERT ON "50% a"' in run_schema("out/web").output
