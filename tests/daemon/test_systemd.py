"""The daemon's notifications, received by a fake of systemd's notify socket."""

import os
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import pytest
import trio

from qmgr import config
from qmgr.broker.session import Session
from qmgr.daemon import lifecycle
from qmgr.daemon.systemd import Notifier
from tests.harness import wait_until
from tests.harness.commits import block_commits
from tests.harness.files import ONE_NODE
from tests.harness.syscalls import needs_strace

WATCHDOG_TIMEOUT = 0.4
slow = pytest.mark.slow


class FakeSystemd:
    def __init__(self, address):
        self.address = address
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.setblocking(False)
        self.senders = set()

    def get_variables(self, **overrides):
        return {"NOTIFY_SOCKET": self.address, "WATCHDOG_USEC": str(int(WATCHDOG_TIMEOUT * 1e6)), **overrides}

    def launch_node(self, node, **overrides):
        return node.launch(env=os.environ | self.get_variables(**overrides))

    def receive_message(self):
        with suppress(BlockingIOError):
            data, [(_, _, credentials)], flags, _ = self.socket.recvmsg(4096, socket.CMSG_SPACE(12))
            assert not flags & socket.MSG_TRUNC
            self.senders.add(struct.unpack("3i", credentials)[0])
            return dict(line.split("=", 1) for line in data.decode().split("\n"))

    def drain_messages(self):
        return list(iter(self.receive_message, None))

    def wait_for_field(self, field, substring=""):
        def find_message():
            return next(
                (item for item in iter(self.receive_message, None) if field in item and substring in item[field]), None
            )

        return wait_until(find_message, f"{field}={substring}")


@pytest.fixture
def systemd():
    fake_systemd = FakeSystemd(f"@qmgr-test-{uuid4()}")
    with fake_systemd.socket:
        yield fake_systemd


@slow
def test_node_notifies_start_reload_and_stop(network, systemd):
    net = network(ONE_NODE)
    hq = systemd.launch_node(net["HQ"])
    first_message = wait_until(systemd.receive_message)
    assert first_message == {"READY": "1", "STATUS": "Channels: none. Messages: 0 to send, 0 in local queues."}
    hq.connect().put("ORDERS", b"ready means that it responds")
    assert systemd.wait_for_field("STATUS", "1 in local queues")["WATCHDOG"] == "1"

    net.write(ONE_NODE + "[nodes.HQ.queues.NEW]")
    start_usec = time.monotonic_ns() // 1000
    hq.process.send_signal(signal.SIGHUP)
    assert start_usec <= int(systemd.wait_for_field("RELOADING")["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
    systemd.wait_for_field("READY")
    hq.connect().put("NEW", b"the config is active")

    hq.process.terminate()
    systemd.wait_for_field("STOPPING")
    assert hq.process.wait(30) == 0
    assert systemd.senders == {hq.process.pid}


@slow
def test_rejected_reload_notifies_ready_with_reason(network, systemd):
    net = network(ONE_NODE)
    hq = systemd.launch_node(net["HQ"])
    systemd.wait_for_field("READY")
    net.write(ONE_NODE + "max_deph = 1")
    hq.process.send_signal(signal.SIGHUP)
    assert "Problem 1 of 1: network file: The last reload was refused" in systemd.wait_for_field("READY")["STATUS"]


@slow
def test_failed_start_notifies_reason_and_never_ready(network, systemd):
    hq = systemd.launch_node(network("[nodes.HQ]")["HQ"])
    assert hq.process.wait(30) == 2
    (last_message,) = systemd.drain_messages()
    assert last_message.keys() == {"STATUS"}
    assert "qmgr tls" in last_message["STATUS"]


@slow
@needs_strace
def test_watchdog_pings_pause_while_sync_blocks(network, systemd):
    net = network(ONE_NODE)
    hq = systemd.launch_node(net["HQ"]).wait_until_up()
    systemd.wait_for_field("WATCHDOG")
    trace, sync_calls = net.directory / "trace", "fsync,fdatasync"
    strace_command = [
        "strace",
        "-f",
        "-p",
        str(hq.process.pid),
        "-o",
        trace,
        "-e",
        sync_calls,
        "-e",
        f"inject={sync_calls}:delay_enter=600s",
    ]
    with subprocess.Popen(strace_command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            assert "attached" in strace.stderr.readline()
            pending_put = hq.client.put_nowait("ORDERS", b"x")
            wait_until(lambda: "sync(" in trace.read_text())
            systemd.drain_messages()
            # The test asserts that no message arrives for longer than the watchdog timeout.
            time.sleep(3 * WATCHDOG_TIMEOUT)
            assert systemd.drain_messages() == []
        finally:
            strace.kill()
    assert pending_put.result()
    systemd.wait_for_field("WATCHDOG")


async def test_watchdog_ping_follows_each_slow_commit_while_the_next_is_pending(network, systemd, nursery):
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(network(ONE_NODE).path), "HQ", trio.Event())
    notifier = Notifier.from_environment(systemd.get_variables(WATCHDOG_USEC="20000"), "HQ")
    client = runtime.driver.create_client(Session("a test"))
    with block_commits() as first_blocked_event:
        runtime.broker.store.begin_commit(checkpoint=True)
        await first_blocked_event.wait()
        nursery.start_soon(client.put, "ORDERS", bytes(200_000))
        nursery.start_soon(notifier.notify_periodically, runtime)
        await trio.sleep(0.05)
        assert systemd.drain_messages() == []
    with block_commits() as second_blocked_event, trio.fail_after(15):
        await second_blocked_event.wait()
        await trio.lowlevel.wait_readable(systemd.socket)
        assert systemd.receive_message()["WATCHDOG"] == "1"


async def test_watchdog_pings_stop_when_commits_stop(network, systemd, nursery):
    stop_event = trio.Event()
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(network(ONE_NODE).path), "HQ", stop_event)
    notifier = Notifier.from_environment(systemd.get_variables(WATCHDOG_USEC="20000"), "HQ")
    runtime.nursery.start_soon(notifier.notify_periodically, runtime)
    await trio.lowlevel.wait_readable(systemd.socket)
    runtime.broker.run_iteration = lambda: float("inf")
    await trio.testing.wait_all_tasks_blocked()
    assert systemd.drain_messages()[0]["WATCHDOG"] == "1"
    await trio.sleep(0.1)
    assert systemd.drain_messages() == []
    stop_event.set()


@slow
def test_child_process_does_not_inherit_notify_variables(network, systemd):
    pytest.importorskip("confluent_kafka")
    bridge = '[systems.erp]\nnode = "HQ"\n[kafka.destinations.out]\nbrokers = ["<NOBODY>"]\ntopic = "t"\nsystem = "erp"'
    hq = systemd.launch_node(network(ONE_NODE + bridge)["HQ"], MARK="inherited")
    task_directory = Path(f"/proc/{hq.process.pid}/task")

    def find_bridge_process():
        children = [
            Path("/proc", pid) for item in task_directory.glob("*/children") for pid in item.read_text().split()
        ]
        return next((item for item in children if "qmgr.bridges.kafka" in (item / "cmdline").read_text()), None)

    child = wait_until(find_bridge_process)
    names = {entry.partition("=")[0] for entry in wait_until((child / "environ").read_text).split("\0")}
    assert names & {"MARK", *systemd.get_variables()} == {"MARK"}
    hq.stop()


@slow
def test_missing_notify_socket_is_tolerated_until_recreated(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "notify"
    hq = network(ONE_NODE)["HQ"].start(env=os.environ | {"NOTIFY_SOCKET": str(path), "WATCHDOG_USEC": "400000"})
    wait_until(lambda: hq.read_log_events("systemd not notified"))
    hq.client.put("ORDERS", b"x")
    systemd = FakeSystemd(str(path))
    with systemd.socket:
        systemd.wait_for_field("WATCHDOG")


@pytest.mark.parametrize(("get_watched_pid", "fields"), [(os.getpid, {"WATCHDOG", "STATUS"}), (os.getppid, {"STATUS"})])
async def test_only_process_in_watchdog_pid_sends_pings(
    network, systemd, nursery, autojump_clock, get_watched_pid, fields
):
    stop_event, environment = trio.Event(), systemd.get_variables(WATCHDOG_PID=str(get_watched_pid()))
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(network(ONE_NODE).path), "HQ", stop_event)
    runtime.nursery.start_soon(Notifier.from_environment(environment, "HQ").notify_periodically, runtime)
    await trio.lowlevel.wait_readable(systemd.socket)
    assert (systemd.receive_message().keys(), environment) == (fields, {})
    stop_event.set()


async def test_status_text_is_escaped_to_one_line(systemd):
    await Notifier.from_environment(systemd.get_variables(), "HQ").notify_failed(
        "Заказ\nREADY=1\0\x1b\udc80" + "😀" * 5000
    )
    (message,) = systemd.drain_messages()
    assert message.keys() == {"STATUS"}
    assert message["STATUS"].startswith("Заказ READY=1   😀")
