import errno
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from qmgr.bridges.files import arrivals, directory, source
from qmgr.bridges.files.claim import Claim
from qmgr.bridges.files.foreign_claims import ForeignClaimMonitor
from qmgr.errors import ConfigError
from qmgr.platform import inotify
from tests.bridges.files.fixtures import drop_file, read_files, run_until


class Clock:
    """Stands in for the module `time`."""

    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def run_for(monkeypatch):
    """Return a function that runs a source for a number of virtual seconds, and returns its last report."""
    clock = Clock()
    for module in ("arrivals", "bridge", "claim", "source"):
        monkeypatch.setattr(f"qmgr.bridges.files.{module}.time", clock)

    def run_source(bridge, seconds):
        for _ in range(4):
            bridge.run_step()
            clock.now += seconds / 4
        bridge.run_step()
        return bridge.run_step()

    return run_source


@pytest.fixture
def node(create_node):
    return create_node(source="")


@pytest.fixture
def bridge(node, run_for):
    bridge = node.create_bridge("sales")
    bridge.run_step()
    return bridge


@pytest.fixture
def without_leases(monkeypatch):
    """As for another user's files without CAP_LEASE."""
    monkeypatch.setattr(arrivals, "has_writer", lambda descriptor: None)


def raise_error(error_number):
    def fail(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    return fail


def test_renamed_files_go_at_once_in_order_and_a_reused_name_is_new(node, bridge):
    names = ["b", "чек 'a' \"b\"", b"\xff\xfe", "x" * 255, "a"]
    for _ in range(2):
        for name in names:
            drop_file(node.source_path, name, b"same")
        assert bridge.run_step().lag == 0
    assert node.take_files() == [(name, b"same") for name in names * 2]
    assert os.listdir(node.source_path) == []


def test_file_written_in_place_waits_for_settle_time(node, bridge, run_for):
    (node.source_path / "a").write_bytes(b"1")
    run_for(bridge, 1.5)
    with (node.source_path / "a").open("ab") as file:
        file.write(b"2")
    assert (run_for(bridge, 1.5).lag, node.take_files()) == (1, [])
    run_for(bridge, 1)
    assert node.take_files() == [("a", b"12")]


@pytest.mark.parametrize("first_part", [b"", b"first"])
@pytest.mark.parametrize("evidence", ["lease", "events"])
def test_writer_that_pauses_loses_nothing_and_blocks_nothing(node, run_for, request, evidence, first_part):
    bridge = node.create_bridge("sales")
    if evidence == "events":
        request.getfixturevalue("without_leases")
        bridge.run_step()
    with (node.source_path / "slow").open("wb", buffering=0) as file:
        if first_part:
            file.write(first_part)
        drop_file(node.source_path, "other", b"other")
        assert run_for(bridge, 100_000).reason.endswith("waiting until its files are complete")
        assert node.take_files() == [("other", b"other")]
        file.write(b" last")
    run_for(bridge, 4)
    assert node.take_files() == [("slow", first_part + b" last")]
    assert os.listdir(node.source_path) == []


def test_file_that_is_renamed_in_while_open_waits_for_its_writer(node, bridge, run_for):
    with (node.source_path / ".new").open("wb", buffering=0) as file:
        os.rename(node.source_path / ".new", node.source_path / "a")
        assert run_for(bridge, 100).lag == 1
        file.write(b"late")
    run_for(bridge, 8)
    assert node.take_files() == [("a", b"late")]


@pytest.mark.parametrize("restarts", [False, True])
def test_undetectable_writer_has_its_whole_file_sent_again(node, run_for, without_leases, restarts):
    bridge = node.create_bridge("sales")
    with (node.source_path / "slow").open("wb", buffering=0) as file:
        file.write(b"first")
        run_for(bridge, 600)
        drop_file(node.source_path, "other", b"other")
        run_for(bridge, 1)
        if restarts:
            bridge.close_directory()
            run_for(bridge, 1)
        file.write(b" last")
    run_for(bridge, 600)
    run_for(bridge, 8 * source.RETENTION)
    assert node.take_files() == [("slow", b"first"), ("other", b"other"), ("slow", b"first last")]
    assert os.listdir(node.source_path) == []


def test_files_from_before_the_start_go_first_by_age_and_number(node, run_for):
    for name, modified_at in {"z": 1, "sale10": 2, "sale9": 2, "a": 4e9}.items():
        (node.source_path / name).write_bytes(b"")
        os.utime(node.source_path / name, (modified_at, modified_at))
    bridge = node.create_bridge("sales")
    bridge.run_step()
    drop_file(node.source_path, "new", b"")
    run_for(bridge, 4)
    assert [name for name, _ in node.take_files()] == ["z", "sale9", "sale10", "a", "new"]


def test_scans_find_files_without_any_event(node, run_for, monkeypatch):
    monkeypatch.setattr(inotify, "DirectoryWatch", raise_error(errno.EMFILE))
    monkeypatch.setattr(arrivals, "is_remote", lambda descriptor: True)
    bridge = node.create_bridge("sales")
    for _ in range(5):
        with (node.source_path / "a").open("ab") as file:
            file.write(b"x")
        run_for(bridge, 1)
    run_for(bridge, 4)
    assert node.take_files() == [("a", b"xxxxx")]


def test_files_are_found_after_the_event_queue_overflows(node, bridge, run_for):
    with open("/proc/sys/fs/inotify/max_queued_events") as limit_file:
        event_count = min(int(limit_file.read()), 100_000)
    with (node.source_path / ".a").open("wb", 0) as first_file, (node.source_path / ".b").open("wb", 0) as second_file:
        for _ in range(event_count // 2):
            first_file.write(b"x")
            second_file.write(b"x")
    drop_file(node.source_path, "missed", b"1")
    bridge.run_step()
    drop_file(node.source_path, "next", b"2")
    run_for(bridge, 4)
    assert node.take_files() == [("missed", b"1"), ("next", b"2")]


@pytest.mark.slow
def test_events_are_read_between_the_waits_of_a_batch(node, bridge):
    max_event_count = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if max_event_count > 100_000:
        pytest.skip(f"max_queued_events={max_event_count} takes too long to reach")

    def fill_most_of_event_queue():
        # Each rename queues two events.
        for _ in range(max_event_count // 6):
            os.rename(node.source_path / ".a", node.source_path / ".b")
            os.rename(node.source_path / ".b", node.source_path / ".a")

    def sync_slowly(self):
        if self.path != node.source_path:
            fill_most_of_event_queue()

    (node.source_path / ".a").touch()
    drop_file(node.source_path, "first", b"1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(directory.Directory, "sync_entries", sync_slowly)
        bridge.run_step()
    drop_file(node.source_path, "second", b"2")
    bridge.run_step()
    assert node.take_files() == [("first", b"1"), ("second", b"2")]


def test_replaced_and_removed_directories_are_followed(node, bridge, run_for):
    node.source_path.rename(node.source_path.with_name("old"))
    node.source_path.mkdir()
    drop_file(node.source_path, "a", b"1")
    run_for(bridge, 4)
    shutil.rmtree(node.source_path)
    report = bridge.run_step()
    assert report.state == "retrying"
    assert f"{node.source_path} cannot be used: No such file" in report.reason
    assert run_for(bridge, 8).state == "running"
    drop_file(node.source_path, "b", b"2")
    bridge.run_step()
    assert node.take_files() == [("a", b"1"), ("b", b"2")]


def test_link_to_the_data_directory_is_refused(node):
    node.source_path.rmdir()
    node.source_path.symlink_to(node.network.nodes["HQ"].data)
    with pytest.raises(ConfigError, match=r"overlaps .* through a link"):
        node.create_bridge("sales").run_step()


def test_links_fifos_and_oversized_files_are_rejected_with_reasons(create_node, run_for):
    node = create_node(node='max_message_size = "10B"')
    secret_path = node.source_path.with_name("secret")
    secret_path.write_bytes(b"secret")
    (node.source_path / "link").symlink_to(secret_path)
    os.mkfifo(node.source_path / "fifo")
    (node.source_path / "subdirectory").mkdir()
    drop_file(node.source_path, "big", bytes(11))
    drop_file(node.source_path, "good", bytes(10))
    bridge = node.create_bridge("sales")
    report = run_for(bridge, 4)
    assert node.take_files() == [("good", bytes(10))]
    assert (report.state, report.rejected) == ("running", 3)
    assert report.rejection.startswith("The file 'big' (and 2 more) was rejected: its size 11 exceeds")
    rejected_path = node.source_path / ".qmgr-rejected"
    assert read_files(rejected_path / ".qmgr-reasons") == {
        "big": b"its size 11 exceeds max_message_size=10\n",
        "fifo": b"it is a FIFO, a socket or a device, and not a regular file\n",
        "link": b"it is a symbolic link, and not a regular file\n",
    }
    drop_file(node.source_path, "big", bytes(12))
    assert run_for(bridge, 1).rejected == 4
    (rejected_path / "big").write_bytes(b"corrected")
    (rejected_path / "big").rename(node.source_path / "big")
    assert run_for(bridge, 1).rejected == 3
    assert node.take_files() == [("big", b"corrected")]
    assert sorted(os.listdir(node.source_path)) == [".qmgr-rejected", "subdirectory"]


def test_unreadable_file_is_rejected(node, bridge, run_for, monkeypatch):
    # Root can read a file of any mode.
    open_file = directory.Directory.open_file

    def open_unless_private(self, name):
        is_private = name == b"private" and b"claim" in self.name
        return (raise_error(errno.EACCES) if is_private else open_file)(self, name)

    monkeypatch.setattr(directory.Directory, "open_file", open_unless_private)
    drop_file(node.source_path, "private", b"1")
    drop_file(node.source_path, "public", b"2")
    assert "'private' was rejected: it cannot be read (Permission denied)" in run_for(bridge, 4).rejection
    assert node.take_files() == [("public", b"2")]


def test_file_that_cannot_be_renamed_is_reported_and_retried(node, bridge, run_for, monkeypatch):
    rename = directory.rename_without_replacing
    drop_file(node.source_path, "stuck", b"1")
    drop_file(node.source_path, "free", b"2")
    with monkeypatch.context() as patch:
        patch.setattr(
            directory,
            "rename_without_replacing",
            lambda *arguments: (raise_error(errno.EPERM) if b"stuck" in arguments else rename)(*arguments),
        )
        report = run_for(bridge, 4)
    assert report.rejected == 1
    assert "'stuck'" in report.rejection
    assert run_for(bridge, 4).rejected == 0
    assert node.take_files() == [("free", b"2"), ("stuck", b"1")]


def test_files_in_a_claim_of_another_node_are_reported_until_they_are_moved_back(node, bridge, run_for):
    claim_name = directory.generate_name(directory.build_prefix("claim", "OLD", "sales"))
    claim_path = node.source_path / claim_name.decode()
    claim_path.mkdir()
    for name in ("unsent", "retained"):
        (claim_path / name).write_bytes(b"1")
    with directory.Directory(claim_path) as claim_directory:
        claim_directory.write_manifest(
            {b"retained": arrivals.FileVersion.from_status((claim_path / "retained").stat())}
        )
    assert run_for(bridge, 30).rejected == 0
    report = run_for(bridge, 30)
    assert report.rejected == 1 and str(claim_path) in report.rejection
    assert node.take_files() == []
    (claim_path / "unsent").rename(node.source_path / "unsent")
    assert run_for(bridge, 10).rejected == 0
    assert node.take_files() == [("unsent", b"1")]


def test_claim_of_another_node_without_unsent_files_is_not_read_at_each_scan(tmp_path, monkeypatch):
    claim_name = directory.generate_name(directory.build_prefix("claim", "OTHER", "sales"))
    claim_path = tmp_path / claim_name.decode()
    claim_path.mkdir()
    load_files = Mock(side_effect=Claim.load_files)
    monkeypatch.setattr(Claim, "load_files", lambda *arguments: load_files(*arguments))
    monitor = ForeignClaimMonitor(lambda name: True)
    with directory.Directory(tmp_path) as source_directory:
        for now in range(3600):
            assert monitor.summarize_claims(source_directory, {claim_name}, now) == (0, "")
        assert 0 < load_files.call_count < 10
        (claim_path / "unsent").touch()
        assert monitor.summarize_claims(source_directory, {claim_name}, 7200)[0] == 1
        assert monitor.summarize_claims(source_directory, {claim_name}, 7201)[0] == 1


def test_full_store_pauses_the_source_and_keeps_the_order(create_node):
    node = create_node(node='max_bytes = "1MiB"\nhistory_bytes = 0')
    bridge = node.create_bridge("sales")
    bridge.run_step()
    expected_files = [(str(index), os.urandom(200_000)) for index in range(8)]
    for name, body in expected_files:
        drop_file(node.source_path, name, body)
    report = run_until(bridge, lambda report: report.state == "paused")
    files = node.take_files()
    assert (report.lag, report.rejected) == (8 - len(files), 0)
    run_until(bridge, lambda report: files.extend(node.take_files()) or report.lag == 0)
    assert files == expected_files


def test_file_that_exceeds_the_store_is_rejected(create_node):
    node = create_node(node='max_bytes = "1MiB"')
    drop_file(node.source_path, "big", bytes(1 << 20))
    drop_file(node.source_path, "small", b"")
    bridge = node.create_bridge("sales")
    assert "half of max_bytes" in run_until(bridge, lambda report: report.rejected and not report.lag).rejection
    assert node.take_files() == [("small", b"")]


def test_source_without_a_route_keeps_its_files(create_node):
    node = create_node(route="")
    drop_file(node.source_path, "a", b"1")
    report = run_until(node.create_bridge("sales"), lambda report: report.state == "paused")
    assert report.reason.startswith("no route takes the class sale from till")
    assert [path.read_bytes() for path in node.source_path.glob(".qmgr-claim-*/a")] == [b"1"]


def test_pattern_selects_files_and_key_names_them(create_node, run_for):
    node = create_node(source='pattern = "*.xml"\nkey = "{system}:{filename}"')
    for name in ("a.xml", "a.csv", "a.xml.tmp", ".a.xml"):
        drop_file(node.source_path, name, b"")
    run_for(node.create_bridge("sales"), 4)
    assert [message.key for message in node.client.get("erp", 10)] == ["till:a.xml"]
    assert sorted(os.listdir(node.source_path)) == [".a.xml", "a.csv", "a.xml.tmp"]


def test_batch_shares_two_syncs_before_its_commit_and_one_after(node, bridge, monkeypatch):
    synced_descriptors = []
    for index in range(50):
        drop_file(node.source_path, str(index), b"")
    monkeypatch.setattr(directory.Directory, "sync_entries", lambda self: synced_descriptors.append(self.descriptor))
    bridge.run_step()
    assert (len(node.take_files()), len(synced_descriptors)) == (50, 3)
