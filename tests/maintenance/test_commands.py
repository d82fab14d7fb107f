"""The backup, verify and restore commands, on running and stopped nodes."""

import json
import os
import pty
import subprocess
import sys
import threading

import pytest

from qmgr.maintenance.backup import create_backup
from qmgr.maintenance.verify import verify_directory
from qmgr.store import snapshot
from qmgr.store.files import DATA_FILE
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import ONE_NODE, TWO_NODES

HOLD_SNAPSHOT_SCRIPT = f"""
import pathlib, sys
from qmgr.store import snapshot
with snapshot.{snapshot.open_directory_snapshot.__name__}(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""

BLOCK_UNTIL_INPUT_SCRIPT = """
from qmgr.cli import main
from qmgr.maintenance import verify
check = verify.check_expiry
verify.check_expiry = lambda context: (input(), check(context))
main()
"""


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nhistory = "400ms"')).start("HQ")[0]


@pytest.mark.slow
def test_backup_under_load_contains_all_previously_confirmed_messages(hq, tmp_path):
    checker, stop_event = DeliveryChecker(), threading.Event()

    def put_messages():
        while not stop_event.is_set():
            checker.put_messages(hq.client, "ORDERS", size=100)

    producer = threading.Thread(target=put_messages)
    producer.start()
    wait_until(lambda: len(checker.ids) > 100)
    confirmed_count = len(checker.ids)
    try:
        backup = json.loads(hq.run_cli("backup", tmp_path, "--json").stdout)
        assert "is sound" in hq.run_cli("verify").stdout
    finally:
        stop_event.set()
        producer.join()
    backup_count = backup["verification"]["messages"]
    assert confirmed_count <= backup_count < len(checker.ids)
    assert "HQ is running" in hq.run_cli("restore", tmp_path, status=1).stderr
    hq.kill()
    assert "Restored HQ" in hq.run_cli("restore", tmp_path).stdout
    hq.start()
    assert hq.get_queue("ORDERS").depth == backup_count
    assert [message.id for message in hq.consume_messages("ORDERS", backup_count)] == list(checker.ids.values())[
        :backup_count
    ]


def test_put_only_in_journal_is_verified_and_backed_up(hq, tmp_path):
    hq.client.put_many("ORDERS", [b"acked", b"in the journal too"])
    hq.consume_messages("ORDERS", 2)
    hq.client.put("ORDERS", b"the last before the crash")
    hq.kill()
    verification = verify_directory(hq.data)
    assert (verification.findings, verification.messages) == ([], 1)
    assert create_backup("HQ", hq.data, tmp_path).verification.messages == 1
    hq.start().consume_messages("ORDERS", 1)


@pytest.mark.slow
def test_receipts_are_not_counted_as_messages(network):
    managed_node, hq = network(TWO_NODES).start("SHOP1", "HQ")
    managed_node.client.put("ORDERS@HQ", b"tea")
    hq.wait_for_depth("ORDERS", 1)
    managed_node.kill()
    hq.consume_messages("ORDERS", 1)
    hq.wait_for_state("HQ.TO.SHOP1", "retrying")
    verification = verify_directory(hq.data)
    assert (verification.messages, verification.history) == (0, 0)


def test_killed_reader_does_not_cause_unbounded_store_growth(hq):
    command = [sys.executable, "-c", HOLD_SNAPSHOT_SCRIPT, hq.data]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == b"\n"
        reader.kill()

    def is_size_stable_under_load():
        initial_size = (hq.data / DATA_FILE).stat().st_size
        for _ in range(20):
            hq.client.put("ORDERS", bytes(1 << 20))
            hq.consume_messages("ORDERS", 1)
        return (hq.data / DATA_FILE).stat().st_size == initial_size

    assert any(is_size_stable_under_load() for _ in range(30))


@pytest.mark.slow
def test_each_command_shows_progress_bar_on_terminal(populated_store, tmp_path):
    path = populated_store.node.network.path
    for arguments in (["backup", tmp_path / "b"], ["verify", tmp_path / "b"], ["restore", tmp_path / "b", "--discard"]):
        master_fd, terminal_fd = pty.openpty()
        command = [sys.executable, "-c", BLOCK_UNTIL_INPUT_SCRIPT, "-c", path, "-n", "SHOP1", *arguments]
        environment = os.environ | {"TERM": "xterm"}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=terminal_fd, stderr=terminal_fd, env=environment
        ) as process:
            os.close(terminal_fd)
            output = b""
            while b"Checking records" not in output:
                output += os.read(master_fd, 4096)
            process.communicate(b"\n")
        os.close(master_fd)
        assert process.returncode == 0


def test_uncreatable_backup_directory_reports_error_without_traceback(populated_store, tmp_path):
    (tmp_path / "file").touch()
    error = populated_store.node.run_cli("backup", tmp_path / "file" / "backup", status=1).stderr
    assert str(tmp_path / "file") in error
    assert "Traceback" not in error
