"""Real databases for SQL bridges: a PostgreSQL or MariaDB server in a temporary directory, or SQLite files."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pymysql
import pytest
import sqlalchemy as sa

from qmgr.bridges.sql import tables
from qmgr.config.sql import DIALECT_NAMES
from qmgr.demo.postgres import TemporaryPostgres, find_postgres_programs
from tests.harness.nodes import reserve_port
from tests.harness.waiting import wait_until

KINDS = ("sqlite", "postgresql", "mariadb")
_database_numbers = count(1)


def find_mariadb_program(name):
    """Return the path of one of MariaDB's programs, or None. Debian has the server off a user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/libexec")


def require_server(kind):
    """Skip the test if the server is not installed, or fail it if `QMGR_REQUIRE_KIND` is set, as it is in CI."""
    if kind == "postgresql" and not find_postgres_programs():
        variable, package = "QMGR_REQUIRE_POSTGRES", "postgresql"
    elif kind == "mariadb" and not find_mariadb_program("mariadbd"):
        variable, package = "QMGR_REQUIRE_MARIADB", "mariadb-server"
    else:
        return
    report = pytest.fail if os.environ.get(variable) else pytest.skip
    report(f"The {kind} server is not installed. On Debian, run: apt install {package}")


class Database:
    """One database, as an application uses it. `url` is what a user would configure."""

    def __init__(self, kind, url):
        self.kind, self.url = kind, url
        driver = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "mariadb": "mysql+pymysql"}[kind]
        options = {"paramstyle": "named", "connect_args": {"timeout": 60}} if kind == "sqlite" else {}
        self.engine = sa.create_engine(sa.make_url(url).set(drivername=driver), poolclass=sa.NullPool, **options)

    def execute(self, *statements):
        """Pass each statement to the driver unchanged, commit, and return the rows of the last."""
        connection = self.engine.raw_connection()
        try:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else []
            connection.commit()
            return rows
        finally:
            connection.close()

    def create_tables(self, endpoint):
        """Run the DDL of the bridge `endpoint`, and return its table."""
        self.execute(*tables.iter_ddl(endpoint, DIALECT_NAMES[self.kind]))
        define_table = tables.define_outbox if endpoint.direction == "source" else tables.define_inbox
        return define_table(endpoint, DIALECT_NAMES[self.kind])

    def insert_rows(self, table, *rows):
        """Insert the dicts `rows` in one transaction."""
        with self.engine.begin() as connection:
            for row in rows:
                connection.execute(table.insert().values(row))

    def select_rows(self, table, *keys):
        """Return the columns `keys` of every row, in id order."""
        with self.engine.connect() as connection:
            select = sa.select(*(table.c[key] for key in keys)).order_by(table.c.id)
            return [tuple(row) for row in connection.execute(select)]

    def count_rows(self, table):
        with self.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(table))


class SqliteServer:
    """Has the interface of a server, with nothing to start or kill."""

    def __init__(self, parent_directory=None):
        self.directory = Path(tempfile.mkdtemp(prefix="qmgr-sqlite-", dir=parent_directory))

    def create_database(self):
        path = self.directory / f"test{next(_database_numbers)}.db"
        path.touch()
        return Database("sqlite", f"sqlite:///{path}")

    def start(self):
        return self

    def stop(self):
        pass

    def close(self):
        shutil.rmtree(self.directory, ignore_errors=True)


class PostgresServer(TemporaryPostgres):
    def __init__(self, parent_directory=None):
        super().__init__(reserve_port(), parent_directory=parent_directory)

    def create_database(self):
        name = f"test{next(_database_numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return Database("postgresql", self.get_connection_string(database=name))


class MariadbServer:
    """A server on a loopback port that runs as the current user, and reads no option file of the machine."""

    def __init__(self, parent_directory=None):
        self.directory = Path(tempfile.mkdtemp(prefix="qmgr-mariadb-", dir=parent_directory))
        self.port, self.password, self.process = reserve_port(), secrets.token_hex(16), None
        self._options = ["--no-defaults", f"--datadir={self.directory}/data", "--innodb-log-file-size=32M"]
        self._options += ["--user=root"] if os.geteuid() == 0 else []
        (self.directory / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS test@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
            "GRANT ALL ON *.* TO test@'127.0.0.1';\n"
        )
        if self._start_program("mariadb-install-db", "--skip-test-db", "--skip-name-resolve").wait():
            raise RuntimeError(self._read_log())

    def create_database(self):
        name = f"test{next(_database_numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return Database("mariadb", f"mariadb://test:{self.password}@127.0.0.1:{self.port}/{name}")

    def execute(self, statement):
        with pymysql.connect(host="127.0.0.1", port=self.port, user="test", password=self.password) as connection:
            connection.cursor().execute(statement)

    def start(self):
        """Start the server, and return once it accepts connections."""
        self.process = self._start_program(
            "mariadbd",
            *("--bind-address=127.0.0.1", f"--port={self.port}", "--socket=socket", "--skip-name-resolve"),
            f"--init-file={self.directory}/init.sql",
        )

        def try_connect():
            assert self.process.poll() is None, self._read_log()
            with suppress(pymysql.OperationalError):
                self.execute("SELECT 1")
                return True

        wait_until(try_connect, self._read_log, timeout=90)
        return self

    def stop(self):
        """Kill the server."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start_program(self, name, *arguments):
        with (self.directory / "log").open("ab") as log:
            command = [find_mariadb_program(name), *self._options, f"--tmpdir={self.directory}", *arguments]
            return subprocess.Popen(command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _read_log(self):
        return (self.directory / "log").read_text(errors="replace")[-2000:]


def create_server(kind, parent_directory=None):
    """Return a server of one of `KINDS`, which is not started. The caller must `close` it."""
    return {"sqlite": SqliteServer, "postgresql": PostgresServer, "mariadb": MariadbServer}[kind](parent_directory)
