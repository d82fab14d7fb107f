import errno
import os
import shutil
import stat
import threading

import pytest

from qmgr.bridges.files import destination
from qmgr.platform import shared_files
from tests.bridges.files.fixtures import read_files


def drain_inbox(node, bridge):
    for _ in range(20):
        assert bridge.run_step().state == "running"
        if not node.get_inbox().depth:
            return
    raise AssertionError(node.get_inbox())


@pytest.fixture
def bridge(node):
    return node.create_bridge("import")


def test_names_cannot_escape_the_directory(node, bridge):
    outside_path = node.destination_path.with_name("outside")
    for name in ("../outside", str(outside_path), "a\0b", ".qmgr-staged-x"):
        node.put_file(name, b"x")
    message_ids = [node.put_file(name, b"x") for name in ("", "..", 7, None)] + [node.client.put("erp", b"x")]
    drain_inbox(node, bridge)
    expected_names = ["_.._outside", str(outside_path).replace("/", "_"), "a_b", "_.qmgr-staged-x", *message_ids]
    assert sorted(os.listdir(node.destination_path)) == sorted(expected_names)
    assert not outside_path.exists()


@pytest.mark.parametrize("has_atomic_check", [True, False])
def test_taken_name_gets_a_suffix_and_nothing_is_replaced(node, bridge, monkeypatch, has_atomic_check):
    if not has_atomic_check:
        # The kernel then answers EINVAL, as it does for NFS.
        monkeypatch.setattr(shared_files, "_RENAME_NOREPLACE", 1 << 20)
    outside_path = node.destination_path.with_name("outside")
    outside_path.write_bytes(b"old")
    (node.destination_path / "a.xml").symlink_to(outside_path)
    first_id, second_id = node.put_file("a.xml", b"1"), node.put_file("a.xml", b"2")
    (node.destination_path / f"a-{second_id}.xml").write_bytes(b"taken")
    drain_inbox(node, bridge)
    assert read_files(node.destination_path) == {
        "a.xml": b"old",
        f"a-{first_id}.xml": b"1",
        f"a-{second_id}.xml": b"taken",
        f"a-{second_id}-2.xml": b"2",
    }


def test_name_that_the_file_system_refuses_is_replaced_by_the_id(node, bridge, monkeypatch):
    monkeypatch.setattr("qmgr.bridges.files.names.MAX_NAME_SIZE", 1000)
    message_id = node.put_file("x" * 900, b"1")
    drain_inbox(node, bridge)
    assert read_files(node.destination_path) == {message_id: b"1"}


def test_file_is_readable_whatever_the_umask(node, bridge):
    node.put_file("a", b"")
    umask = os.umask(0o077)
    try:
        drain_inbox(node, bridge)
    finally:
        os.umask(umask)
    assert stat.S_IMODE((node.destination_path / "a").stat().st_mode) == 0o644


def is_temporary_file(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").endswith(".tmp")


def limit_writes(monkeypatch, error_number, max_size):
    write = os.write

    def write_up_to_limit(descriptor, data):
        if len(data) > max_size and is_temporary_file(descriptor):
            raise OSError(error_number, os.strerror(error_number))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_up_to_limit)


def test_full_disk_pauses_and_fails_no_message(node, bridge, monkeypatch):
    node.put_file("small", b"1")
    node.put_file("large", b"22")
    with monkeypatch.context() as patch:
        limit_writes(patch, errno.ENOSPC, 1)
        reports = [bridge.run_step() for _ in range(10)]
    assert reports[-1].state == "paused"
    assert "No space left on device" in reports[-1].reason
    assert os.listdir(node.destination_path) == ["small"]
    assert (node.get_inbox().depth, node.get_inbox().failed) == (1, 0)
    drain_inbox(node, bridge)
    assert read_files(node.destination_path) == {"small": b"1", "large": b"22"}


def test_files_are_synced_concurrently_and_a_failed_sync_delivers_none(node, bridge, monkeypatch):
    bodies = {"a": b"1", "b": b"2"}
    for name, body in bodies.items():
        node.put_file(name, body)
    barrier = threading.Barrier(len(bodies), timeout=60)

    def fail_one_sync(descriptor, fsync=os.fsync):
        fsync(descriptor)
        if is_temporary_file(descriptor) and barrier.wait():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_one_sync)
        assert "Input/output error" in bridge.run_step().reason
    assert os.listdir(node.destination_path) == []
    drain_inbox(node, bridge)
    assert read_files(node.destination_path) == bodies


def test_message_too_large_for_the_file_system_fails_alone(node, bridge, monkeypatch):
    for name, body in {"a": b"1", "large": b"22", "b": b"3", "last": b"44"}.items():
        node.put_file(name, body)
    limit_writes(monkeypatch, errno.EFBIG, 1)
    drain_inbox(node, bridge)
    assert sorted(os.listdir(node.destination_path)) == ["a", "b"]
    assert read_files(node.destination_path) == {"a": b"1", "b": b"3"}
    assert node.get_inbox().failed == 2


def test_message_is_written_again_if_its_temporary_file_is_removed(node, bridge, monkeypatch):
    node.put_file("a", b"1")
    with monkeypatch.context() as patch:
        patch.setattr(
            destination.Inbox, "confirm_leases", lambda _: not shutil.rmtree(next(node.destination_path.iterdir()))
        )
        assert bridge.run_step().state == "retrying"
    drain_inbox(node, bridge)
    assert read_files(node.destination_path) == {"a": b"1"}


@pytest.mark.parametrize("request_index", [1, 3, 4, 5, 6, 7])
def test_process_that_has_lost_its_lease_doubles_nothing(node, request_index):
    taken_files = []
    request_count = 0

    def run_successor_once():
        nonlocal request_count
        request_count += 1
        if request_count - 1 == request_index:
            node.run_until_idle(100)
            successor = node.create_bridge("import")
            drain_inbox(node, successor)
            taken_files.extend(read_files(node.destination_path).values())
            (node.destination_path / "a").unlink()

    node.put_file("a", b"1")
    node.create_bridge("import", run_successor_once).run_step()
    drain_inbox(node, bridge := node.create_bridge("import"))
    bridge.run_step()
    assert (taken_files, os.listdir(node.destination_path)) == ([b"1"], [])


def test_messages_of_one_key_share_a_batch_and_keep_their_order(node, bridge):
    message_ids = [node.client.put("erp", b"%d" % index, key="k", headers={"filename": "a"}) for index in range(3)]
    bridge.run_step()
    assert read_files(node.destination_path) == {"a": b"0", f"a-{message_ids[1]}": b"1", f"a-{message_ids[2]}": b"2"}
