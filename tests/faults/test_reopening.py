"""Signals, config edits and a full disk while the store is reopened or migrated."""

import mmap
import os
import shutil
import signal
import socket
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from qmgr.api.incidents import ListIncidents
from qmgr.errors import InUse, StoreFailed
from qmgr.store import files, snapshot
from qmgr.store.database import REPAIR_FILE, Database
from qmgr.store.environment import Environment
from qmgr.store.files import DATA_FILE
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.store import Store
from tests.faults.test_damage import find_entry_row
from tests.harness import wait_until
from tests.harness.damage import list_rows
from tests.harness.files import ONE_NODE
from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode, assert_success

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1.tar.xz"
#: Runs the daemon with a migration that raises signal number `sys.argv[1]` in its first slice.
SIGNALLING_DAEMON = """
import runpy, signal, sys
from qmgr.store import migration
number, read_slice = int(sys.argv[1]), migration._read_slice
def read_slice_after_signal(db, state):
    if state.tree == 0:
        signal.raise_signal(number)
    return read_slice(db, state)
migration._read_slice = read_slice_after_signal
sys.argv = sys.argv[4:]
runpy.run_module("qmgr", run_name="__main__")
"""


@pytest.fixture
def format_1_node(network):
    with tarfile.open(FIXTURE) as archive:
        net = network(archive.extractfile("network.txt").read().decode())
        archive.extractall(net.directory, filter="data")
    return net["HQ"]


def read_store_format(node):
    with snapshot.open_directory_snapshot(node.data) as store:
        return store.format


def force_reopening(node):
    (node.data / JOURNAL_FILE).unlink()
    node.client.put("ORDERS", b"causes a commit")
    wait_until(lambda: len(node.read_log_events("started")) == 2)


def test_wrong_node_name_leaves_a_format_1_store_unmigrated(format_1_node):
    with pytest.raises(InUse, match="belongs to node HQ"):
        Store(format_1_node.data, "SHOP1", Environment())
    assert read_store_format(format_1_node) == 1


def test_migration_does_not_start_without_disk_space(format_1_node, monkeypatch):
    with snapshot.open_directory_snapshot(format_1_node.data) as store:
        used_size = files.get_used_size(store.env)
    os.truncate(format_1_node.data / DATA_FILE, used_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(StoreFailed, match="MiB more free disk space"):
        Store(format_1_node.data, "HQ", Environment())
    assert read_store_format(format_1_node) == 1


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_ends_a_migration_cleanly_and_the_next_start_finishes_it(format_1_node, signal_number):
    format_1_node.launch(prefix=[sys.executable, "-c", SIGNALLING_DAEMON, str(int(signal_number))])
    assert format_1_node.process.wait(30) == 0
    assert [line["event"] for line in format_1_node.read_log_events()] == ["preparing the store", "stopped"]
    assert format_1_node.start().client.call(ListIncidents()) == []
    assert len(format_1_node.consume_messages("ORDERS", 42)) == 42


@pytest.mark.slow
def test_sigterm_stops_a_node_whose_last_commit_requires_a_reopening(network):
    (hq,) = network(ONE_NODE).start("HQ")
    message_id = hq.client.put("ORDERS", b"confirmed")
    hq.process.send_signal(signal.SIGSTOP)
    (hq.data / DATA_FILE).unlink()
    hq.process.send_signal(signal.SIGTERM)
    hq.process.send_signal(signal.SIGCONT)
    assert hq.process.wait(20) == 0
    assert [message.id for message in hq.start().consume_messages("ORDERS", 1)] == [message_id]


@pytest.mark.slow
@pytest.mark.parametrize("invalid_edit", ["not TOML", ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\ndata = "elsewhere"')])
def test_reopening_keeps_active_config_if_config_on_disk_is_invalid(network, invalid_edit):
    net = network(ONE_NODE)
    (hq,) = net.start("HQ")
    net.write(ONE_NODE + "[nodes.HQ.queues.ADDED]\n")
    digest = hq.reload().config_digest
    message_id = hq.client.put("ADDED", b"confirmed")
    net.write(invalid_edit)
    force_reopening(hq)
    wait_until(lambda: hq.read_log_events("reload refused"))
    assert hq.get_status().config_digest == digest
    assert [message.id for message in hq.consume_messages("ADDED", 1)] == [message_id]


def test_damage_stops_commits_even_if_the_repair_file_cannot_be_created(tmp_path):
    db = Database(tmp_path / "data")
    shutil.rmtree(db.directory)
    with pytest.raises(StoreFailed, match=REPAIR_FILE):
        db.report_damage("entries")
    with pytest.raises(StoreFailed, match=REPAIR_FILE):
        db.commit_checkpoint()
    db.close()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["damaged entry", "deleted directory"])
def test_reopening_under_http_and_peer_traffic_loses_only_reported_messages(network, fault):
    with HttpNode(network(HTTP_NETWORK)) as http_node, ThreadPoolExecutor() as pool:
        hq, (shop,) = http_node.node, http_node.network.start("SHOP1")
        confirmed_ids = hq.client.put_many("ORDERS", [b"leased"])
        confirmed_ids.append(shop.client.put("ORDERS@HQ", b"before"))
        hq.wait_for_depth("ORDERS", 2)
        hq.connect().get("ORDERS")
        waiting_get = pool.submit(http_node.erp.post, "/v1/queues/erp/get?wait=20")
        damaged_id = hq.client.put("SMALL", b"damaged")
        # Until a checkpoint, the node reads the row from memory.
        wait_until(
            lambda: any(bytes.fromhex(damaged_id.replace("-", ""))[:14] in row.stored for row in list_rows(hq.data))
        )
        if fault == "damaged entry":
            # The node may be writing, so only the row's own bytes are overwritten.
            stored_value = find_entry_row(hq, damaged_id).stored
            with (hq.data / DATA_FILE).open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                while (offset := content.find(stored_value, 0)) >= 0:
                    content[offset : offset + 8] = b"\xff" * 8
            with suppress(httpx.TransportError):
                http_node.operator.get("/v1/queues/SMALL/messages")
        else:
            shutil.rmtree(hq.data)
        confirmed_ids.append(shop.client.put("ORDERS@HQ", b"after"))
        wait_until(lambda: len(hq.read_log_events("started")) == 2, hq.log_path.read_text)
        assert isinstance(waiting_get.exception(), httpx.TransportError)
        assert sorted(message.id for message in hq.consume_messages("ORDERS", 3)) == sorted(confirmed_ids)
        incidents = assert_success(http_node.reader.get("/v1/incidents"))
        lost_ids = [message["id"] for incident in incidents for message in incident["messages"]]
        assert lost_ids == ([damaged_id] if fault == "damaged entry" else [])
        assert hq.get_queue("SMALL").depth == 1 - len(lost_ids)
        for incident in incidents:
            assert http_node.reader.delete(f"/v1/incidents/{incident['number']}").status_code == 403
            assert_success(http_node.operator.delete(f"/v1/incidents/{incident['number']}"))
        assert assert_success(http_node.reader.get("/v1/incidents")) == []


@pytest.mark.slow
def test_put_is_stored_when_capacity_check_finds_data_directory_deleted(network):
    (hq,) = network(ONE_NODE).start("HQ")
    sent_ids = [hq.client.put("ORDERS", b"before")]
    wait_until(lambda: list_rows(hq.data, "entries"))
    shutil.rmtree(hq.data)
    sent_ids.append(hq.client.put("ORDERS", b"after"))
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == sent_ids


@pytest.mark.slow
def test_blocked_write_back_keeps_notifying_systemd_watchdog(network):
    address = f"qmgr-test-notify-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(30)
        hq = network(ONE_NODE)["HQ"].start(env=os.environ | {"NOTIFY_SOCKET": f"@{address}"})
        message_id = hq.client.put("ORDERS", b"confirmed")
        # The copy cannot be created while a directory has its name.
        blocking_directory = hq.data / "write-back.partial"
        blocking_directory.mkdir()
        (hq.data / DATA_FILE).unlink()
        wait_until(lambda: b"WATCHDOG=1" in systemd.recv(4096))
        assert hq.read_log_events("store not written back")
        blocking_directory.rmdir()
        assert [message.id for message in hq.consume_messages("ORDERS", 1)] == [message_id]
