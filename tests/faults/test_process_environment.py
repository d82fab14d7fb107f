"""The states in which containers and supervisors run a process: PID 1, mounts, closed streams and unread logs."""

import json
import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import qmgr
from qmgr import config
from qmgr.api.operating import Reload
from qmgr.broker import log_writer
from qmgr.broker.log import JsonFormatter
from qmgr.config import edit
from qmgr.platform import fsutil
from qmgr.server.listener_health import iter_listener_problems
from qmgr.server.tcp_listener import TcpListener, rebind_listeners
from tests.harness import reserve_port, wait_until
from tests.harness.files import ONE_NODE
from tests.harness.nodes import QMGR

UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child"]
HTTP_NODE = ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\naddress = "<HQ>"\nhttp = "<http>"')
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def unshare():
    if subprocess.run(["sh", "-c", shlex.join([*UNSHARE, "true"])], capture_output=True).returncode:
        pytest.skip("this user cannot create namespaces")
    return UNSHARE


def run_shell(script, *command):
    """Run `command`, as "$@" in the shell `script`."""
    return subprocess.run(["sh", "-c", script, "sh", *command], capture_output=True, text=True, timeout=60)


@slow
def test_sigterm_ends_pid_1_while_it_starts(unshare, tmp_path):
    # The daemon has installed none of its own handlers while it waits for this file.
    os.mkfifo(path := tmp_path / "qmgr.toml")
    with subprocess.Popen([*unshare, *QMGR, "-c", path, "run"]) as process:
        try:
            with path.open("w"):
                os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)
                assert process.wait(30) == 128 + signal.SIGTERM
        finally:
            process.kill()


@slow
@pytest.mark.parametrize(("program", "expected_status"), [("qmgr", 128 + signal.SIGTERM), ("application.py", 0)])
def test_pending_sigterm_ends_only_the_command_as_pid_1(program, expected_status):
    script = f"""
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.raise_signal(signal.SIGTERM)
sys.argv[0], os.getpid = "/usr/bin/{program}", lambda: 1
import qmgr
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == expected_status


@slow
def test_edit_of_a_bind_mounted_file_names_the_mount(unshare, network):
    net = network(ONE_NODE)
    script = 'mount --bind "$0" "$0" && echo "DEFINE QLOCAL(Q)" | "$@" -c "$0" mqsc'
    result = subprocess.run([*unshare, "sh", "-c", script, net.path, *QMGR], capture_output=True, text=True, timeout=60)
    assert "is a bind mount" in " ".join(result.stdout.split()), result
    assert net.path.read_text() == ONE_NODE


def test_mount_point_is_found_in_the_mount_table(network, tmp_path, monkeypatch):
    net = network(ONE_NODE)
    path = net.path.rename(net.directory / "my file.toml").resolve()
    escaped_path = str(path).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(f"36 35 98:0 /qmgr.toml {escaped_path} rw - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(fsutil, "MOUNT_TABLE", tmp_path / "mountinfo")
    with pytest.raises(qmgr.ConfigError, match=r"is a bind mount.* Mount its directory instead\.$"):
        edit.add_node(path, "SHOP1")


@slow
def test_commands_and_daemon_handle_closed_standard_streams(network):
    hq = network(ONE_NODE)["HQ"].start(prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert [os.readlink(f"/proc/{hq.process.pid}/fd/{descriptor}") for descriptor in range(3)] == [os.devnull] * 3
    command = [*QMGR, *hq.root_options]
    for arguments in ["put", "ORDERS"], ["put", "ORDERS", "--lines"], ["mqsc"]:
        result = run_shell('"$@" <&-', *command, *arguments)
        assert (result.returncode, result.stderr.partition(".")[0]) == (1, "Standard input is closed")
    assert run_shell('"$@" <&- >&- 2>&-', *command, "put", "ORDERS", "--lines", "tea").returncode == 0
    assert run_shell('"$@" 2>&-', *command, "get", "ORDERS").stdout == "tea"
    assert hq.get_queue("ORDERS").depth == 0
    hq.stop()


def test_log_drops_and_counts_lines_until_the_reader_resumes():
    read_descriptor, write_descriptor = os.pipe()
    handler = log_writer.BackgroundLogHandler(write_descriptor)
    handler.setFormatter(JsonFormatter())
    line_count = 300
    for number in range(line_count):
        handler.emit(logging.makeLogRecord({"msg": f"{number:<10000}"}))
    assert handler.has_recent_drops
    written_count = line_count - handler.dropped_count
    with open(read_descriptor, "rb") as reader:
        assert [int(json.loads(reader.readline())["event"]) for _ in range(written_count)] == [*range(written_count)]
        notice = json.loads(reader.readline())
        assert (notice["event"], notice["count"]) == ("log lines dropped", line_count - written_count)
        handler.emit(logging.makeLogRecord({"msg": "resumed"}))
        assert json.loads(reader.readline())["event"] == "resumed"
    os.close(write_descriptor)


@slow
def test_node_serves_and_stops_while_nobody_reads_its_log(network):
    net = network(HTTP_NODE)
    hq = net["HQ"]
    hq.process = subprocess.Popen([*QMGR, *hq.root_options, "run"], stderr=subprocess.PIPE)
    with hq.process.stderr:
        hq.wait_until_up()
        # Each refused reload logs the unknown key, in a line of over a kilobyte.
        net.write(HTTP_NODE.replace("[nodes.HQ]", f'[nodes.HQ]\n"{"😀" * 250}" = 1'))

        def log_until_lines_are_dropped():
            for _ in range(100):
                with pytest.raises(qmgr.ConfigError):
                    hq.client.call(Reload())
            return [problem for problem in hq.get_status().problems if problem.subject == "log"]

        wait_until(log_until_lines_are_dropped, timeout=100)
        hq.client.put("ORDERS", b"1")
        metrics = httpx.get(f"http://{net.get_address('http')}/metrics", trust_env=False, timeout=40).text
        assert re.search(r"\nqmgr_log_lines_dropped_total [1-9]", metrics)
        hq.process.terminate()
        assert hq.process.wait(30) == 0


@slow
def test_status_shows_the_bound_addresses(network):
    net = network(HTTP_NODE)
    (hq,) = net.start("HQ")
    output = hq.run_cli("status").stdout
    assert "all is well" in output
    assert f"{net.get_address('HQ')} (listen), {net.get_address('http')} (http)" in output


@pytest.mark.parametrize(("host", "is_reported"), [("hq-pc", True), ("LocalHost", False), ("127.0.1.1", False)])
async def test_host_name_that_resolves_only_to_loopback_is_reported(nursery, monkeypatch, host, is_reported):
    port, getaddrinfo = reserve_port(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, port, **options: getaddrinfo("127.0.1.1", port, **options))
    node = config.parse_network(f'[nodes.HQ]\naddress = "{host}:{port}"', Path("qmgr.toml")).nodes["HQ"]
    listener = TcpListener(nursery, "listen", lambda node: node.listen, None)
    with rebind_listeners([listener], node):
        pass
    texts = [problem.text for problem in iter_listener_problems([listener])]
    assert len(texts) == is_reported
    assert all(f"listens on 127.0.1.1:{port}" in text and f'listen = "0.0.0.0:{port}"' in text for text in texts)
