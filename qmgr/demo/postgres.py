"""Runs a temporary PostgreSQL server from the installed programs, on a loopback port."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Final, Self

import psycopg

from qmgr.errors import QmgrError

_START_TIMEOUT: Final = 60.0
#: PostgreSQL refuses to run as root.
_UNPRIVILEGED_ID: Final = 65534
_SOCKET_SETTINGS: Final = ("-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=")


def find_postgres_programs() -> Path | None:
    """Return the directory that has `initdb` and `postgres`: the one on PATH, or else Debian's or Red Hat's newest."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    programs = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *Path("/usr").glob("pgsql-*/bin/initdb")]
    return max((program.parent for program in programs), key=lambda path: (len(str(path)), path), default=None)


class TemporaryPostgres:
    """A server with its own directory, which `close` deletes. Raises `QmgrError` if PostgreSQL is not installed."""

    def __init__(
        self, port: int, primary: "TemporaryPostgres | None" = None, parent_directory: Path | None = None
    ) -> None:
        """Create the cluster, as a streaming replica of `primary` if that is given. `start` runs it.

        `parent_directory` defaults to the system's temporary directory.
        """
        programs = find_postgres_programs()
        if programs is None:
            raise QmgrError("PostgreSQL's server programs are not installed. On Debian, run: apt install postgresql")
        self._programs = programs
        self._user = _UNPRIVILEGED_ID if os.geteuid() == 0 else None
        self.port = port
        self.password: str = primary.password if primary else secrets.token_hex(16)
        self.directory = Path(tempfile.mkdtemp(prefix="qmgr-postgres-", dir=parent_directory))
        self.process: subprocess.Popen[bytes] | None = None
        try:
            self._create_cluster(primary)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_connection_string(self, *ports: int, database: str = "postgres") -> str:
        """Return a connection string for this server, or one that tries `ports` in turn."""
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports or [self.port])
        return f"postgresql://postgres:{self.password}@{hosts}/{database}"

    def execute(self, statement: str) -> list[tuple[object, ...]]:
        """Run `statement` in a new session, and return its rows."""
        with psycopg.connect(self.get_connection_string(), autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def start(self) -> Self:
        """Start the server, and return once it accepts connections."""
        process = self.process = self._start_program("postgres", "-D", "data", "-p", str(self.port), *_SOCKET_SETTINGS)
        deadline = time.monotonic() + _START_TIMEOUT
        while True:
            try:
                self.execute("SELECT 1")
            except psycopg.OperationalError:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise QmgrError(f"PostgreSQL did not start: {self._read_log()}") from None
                time.sleep(0.02)
            else:
                return self

    def stop(self) -> None:
        """Stop the server at once, as a crash would."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def close(self) -> None:
        """Stop the server, and delete its files."""
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _create_cluster(self, primary: "TemporaryPostgres | None") -> None:
        password_file = self.directory / "password"
        password_file.write_text(self.password)
        if self._user is not None:
            os.chown(self.directory, self._user, self._user)
        if primary:
            command = ["pg_basebackup", "-R", "-c", "fast", "-d", primary.get_connection_string()]
        else:
            command = [
                "initdb",
                "-U",
                "postgres",
                "-A",
                "scram-sha-256",
                "--pwfile=password",
                "-E",
                "UTF8",
                "--locale=C",
            ]
        if self._start_program(*command, "--no-sync", "-D", "data").wait():
            raise QmgrError(f"{command[0]} failed: {self._read_log()}")

    def _start_program(self, name: str, *arguments: str) -> "subprocess.Popen[bytes]":
        with (self.directory / "log").open("ab") as log:
            return subprocess.Popen(
                [self._programs / name, *arguments],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=self._user,
                group=self._user,
                start_new_session=True,
            )

    def _read_log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")[-1000:].strip()
