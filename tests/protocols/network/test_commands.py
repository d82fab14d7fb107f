"""`qmgr work` and other commands with a URL, and the client without the features that Windows or macOS lacks."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from qmgr.api.connections import CloseConnections
from qmgr.api.tokens import RevokeToken
from tests.harness import reserve_port, wait_until
from tests.harness.client_listener import create_login
from tests.harness.nodes import QMGR

pytestmark = pytest.mark.slow

RESTRICTED_PYTHON = [sys.executable, str(Path(__file__).with_name("restricted_platform.py"))]
HANDLERS = """
import qmgr
app = qmgr.App("erp")

@app.incoming("order")
def handle_order(message):
    app.map_id("order", message.id, "seen")
    return qmgr.Publication("answer", message.body.upper())
"""
CLIENT_PROGRAM = """
import asyncio, qmgr

with qmgr.connect() as client:
    client.put("ORDERS", bytes(10 << 20))
    for number in range(100):
        client.put_nowait("ORDERS", b"%d" % number, key="a")
    client.flush()
    client.ack(client.get("ORDERS"))

async def consume_messages():
    async with qmgr.connect_async() as client:
        await client.put("ORDERS", b"last", key="a")
        async for message in client.consume("ORDERS", idle=40):
            print(message.body.decode())
            message.ack()
            if message.body == b"last":
                break

asyncio.run(consume_messages())
"""


def build_environment(login, url=None):
    return os.environ | {"QMGR_CONFIG": url or login.qmgr_url, "QMGR_TOKEN": login.password}


def run_command(command, login, **options):
    return subprocess.run(command, env=build_environment(login), capture_output=True, text=True, timeout=90, **options)


@contextmanager
def run_worker(command, login, directory, url=None):
    (directory / "handlers.py").write_text(HANDLERS)
    with (directory / "log").open("wb") as log:
        process = subprocess.Popen(
            [*command, "work", "handlers"], cwd=directory, env=build_environment(login, url), stderr=log
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def assert_order_is_answered(node, body):
    message_id = node.client.publish("order", body, source="till")
    assert [message.body for message in node.consume_messages("till", 1)] == [body.upper()]
    assert node.client.local_id("erp", "order", message_id) == "seen"


def test_worker_reconnects_and_exits_when_its_token_is_revoked(node, tmp_path):
    login = create_login(node, system="erp")
    with run_worker(QMGR, login, tmp_path) as process:
        assert_order_is_answered(node, b"first")
        node.client.call(CloseConnections(token=login.user))
        assert_order_is_answered(node, b"second")
        node.client.call(RevokeToken(login.user))
        assert process.wait(40) == 1
    assert "mistyped or revoked" in (tmp_path / "log").read_text()


def test_worker_with_the_token_of_another_system_exits(node, tmp_path):
    with run_worker(QMGR, create_login(node, system="till"), tmp_path) as process:
        assert process.wait(40) == 1
    assert "belongs to till, which has no access to erp" in (tmp_path / "log").read_text()


def test_worker_waits_for_an_unreachable_node_until_it_is_stopped(node, tmp_path):
    with run_worker(QMGR, create_login(node), tmp_path, f"qmgr://127.0.0.1:{reserve_port()}") as process:
        wait_until(lambda: "Connection refused" in (tmp_path / "log").read_text())
        process.send_signal(signal.SIGTERM)
        assert process.wait(40) == 0


def test_commands_use_a_url_unless_they_need_the_network_file(node, tmp_path):
    login = create_login(node)
    assert run_command([*QMGR, "put", "ORDERS", "hello"], login, cwd=tmp_path).returncode == 0
    assert "ORDERS" in run_command([*QMGR, "queue", "list"], login, cwd=tmp_path).stdout
    assert run_command([*QMGR, "get", "ORDERS"], login, cwd=tmp_path).stdout.strip() == "hello"
    result = run_command([*QMGR, "check"], login, cwd=tmp_path)
    assert (result.returncode, "needs the network file" in result.stderr) == (2, True)


@pytest.mark.parametrize("platform", ["windows", "macos"])
def test_client_runs_without_linux_features(node, tmp_path, platform):
    (tmp_path / "program.py").write_text(CLIENT_PROGRAM)
    result = run_command([*RESTRICTED_PYTHON, platform, "program"], create_login(node), cwd=tmp_path)
    assert (result.stderr, result.stdout.split()) == ("", [*map(str, range(100)), "last"])


def test_worker_runs_without_unix_features(node, tmp_path):
    with run_worker([*RESTRICTED_PYTHON, "windows", "qmgr"], create_login(node, system="erp"), tmp_path) as process:
        wait_until(lambda: "worker started" in (tmp_path / "log").read_text() or process.poll() is not None)
        assert process.poll() is None, (tmp_path / "log").read_text()
        assert_order_is_answered(node, b"order")
        process.send_signal(signal.SIGINT)
        assert process.wait(40) == 0
