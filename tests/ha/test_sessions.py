"""Connection strings, and sessions that PostgreSQL ends or rejects."""

import errno
import socket
from contextlib import closing

import pytest

from qmgr.api.ha import GetHaStatus
from qmgr.broker.log import Log
from qmgr.errors import ConfigError
from qmgr.ha.control import ControlServer
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import DatabaseUnavailable
from qmgr.ha.session import PostgresSession
from qmgr.ha.standby import Standby
from qmgr.store.environment import Environment
from qmgr.store.progress import ignore_progress
from qmgr.store.store import Store
from qmgr_channels import framing
from tests.harness.ha import create_database


@pytest.fixture
def database(postgres):
    connection_string = postgres.get_connection_string(database=create_database(postgres))
    with closing(NodeDatabase(connection_string, "HQ", "a", 30)) as database:
        database.create_node()
        yield database


@pytest.mark.parametrize("password", ["top@secret", "top/secret", "top%zzsecret", "top?x@secret", "secret/?user=x"])
def test_url_with_an_unescaped_password_is_rejected_without_quoting_it(password):
    with pytest.raises(ConfigError, match=r"ha\.postgres") as raised:
        PostgresSession(f"postgresql://qmgr:{password}@127.0.0.1/qmgr", 1)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "connection_string",
    [
        "postgresql://qmgr:a%40b%2Fc@127.0.0.1:1,127.0.0.1:2/qmgr",
        "postgresql://127.0.0.1/qmgr?user=qmgr@tenant",
        "host=127.0.0.1 password=a@b/c@d",
    ],
)
def test_valid_connection_string_with_an_at_sign_is_accepted(connection_string):
    with closing(PostgresSession(connection_string, 1)) as session:
        assert session._options["host"].startswith("127.0.0.1")


@pytest.mark.slow
def test_statement_fails_after_the_server_has_ended_the_session(postgres, database):
    """`LogWriter` checks the timeline only after a failure, so a silent reconnect would let it skip the survey."""
    terminate = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'qmgr'"
    postgres.execute(terminate)
    with pytest.raises(DatabaseUnavailable):
        database.read_node()
    assert database.read_node()
    postgres.execute(terminate)
    database.discard_closed_connection()
    assert database.read_node()


@pytest.mark.slow
def test_failed_uploads_do_not_accumulate_while_no_instance_is_active(database, tmp_path, monkeypatch):
    def fail_statement(snapshot):
        raise DatabaseUnavailable("no response")

    Store(tmp_path, "HQ", Environment()).close()
    with closing(Standby(database, tmp_path, (), Environment(), Log("HQ", lambda: 0), ignore_progress)) as standby:
        with monkeypatch.context() as patch:
            patch.setattr(database, "finish_snapshot", fail_statement)
            assert [standby.run_step() for _ in range(3)] == [None] * 3
        assert "no response" not in standby.describe_state()
        assert standby.run_step()
    assert database._execute("SELECT count(*) FROM qmgr_snapshots") == [(1,)]


@pytest.mark.slow
def test_control_socket_serves_again_after_a_failed_accept(database):
    class FailingListener:
        def accept(self):
            result = results.pop(0)
            if isinstance(result, OSError):
                raise result
            return result, ""

    client, server = socket.socketpair()
    results = [OSError(errno.EMFILE, "Too many open files"), server, OSError(errno.EINVAL, "Invalid argument")]
    with client:
        client.settimeout(30)
        client.sendall(framing.encode_frame((1, "GetHaStatus", GetHaStatus())))
        ControlServer(database, lambda: "standby", lambda: None, lambda: None).start_serving(FailingListener())
        assert b"standby" in client.recv(4096)
