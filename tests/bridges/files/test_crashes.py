"""A crash, or a power loss, at every step of each bridge."""

import os
from contextlib import suppress
from itertools import count

import pytest

from qmgr.bridges.files import arrivals, destination, source
from tests.bridges.files.crashes import Crash, CrashInjector
from tests.bridges.files.fixtures import drop_file, read_files, run_until

pytestmark = pytest.mark.slow
#: After three such periods, the node has archived and then forgotten every dedupe key.
DOWNTIME = 30 * 86400


def run_to_crash(node, name, crash_index, monkeypatch, *, loses_power, is_done):
    """Run the bridge `name` until `is_done(report)`, and return False, or until it crashes, and return True."""
    injector = CrashInjector(crash_index)
    bridge = node.create_bridge(name, injector.count_step)
    try:
        with injector.intercept_calls(monkeypatch):
            run_until(bridge, is_done)
    except Crash:
        with suppress(Crash):
            node.close_bridges()
        if loses_power:
            injector.lose_power(node.source_path if name == "sales" else node.destination_path)
        node.restart()
        return True
    node.close_bridges()
    return False


@pytest.mark.parametrize("has_leases", [True, False])
@pytest.mark.parametrize("loses_power", [False, True])
def test_source_sends_each_file_once(create_node, monkeypatch, loses_power, has_leases):
    if not has_leases:
        monkeypatch.setattr(arrivals, "has_writer", lambda descriptor: None)
    # This divides the claim into several commits.
    monkeypatch.setattr(source, "MAX_BATCH_BYTES", 6)
    node = create_node(node='max_message_size = "5B"')
    for crash_index in count():
        files, received_files = [(f"{letter}", f"{letter}{crash_index}".encode()) for letter in "abc"], []

        def is_drained(report, received_files=received_files):
            received_files += node.take_files()
            return report.lag == 0

        for name, body in [*files, ("big", bytes(6))]:
            drop_file(node.source_path, name, body)
        has_crashed = run_to_crash(node, "sales", crash_index, monkeypatch, loses_power=loses_power, is_done=is_drained)
        received_files += node.take_files()
        for _ in range(3):
            node.run_until_idle(DOWNTIME)
        # The recovery crashes too.
        run_to_crash(node, "sales", crash_index % 7, monkeypatch, loses_power=loses_power, is_done=is_drained)
        with monkeypatch.context() as patch:
            patch.setattr(source, "RETENTION", 0)
            run_until(node.create_bridge("sales"), lambda report: is_drained(report) and is_clean(node))
        node.close_bridges()
        assert received_files == files, crash_index
        assert list(read_files(node.source_path / ".qmgr-rejected").values()) == [bytes(6)], crash_index
        (node.source_path / ".qmgr-rejected/big").unlink()
        if not has_crashed:
            break
    assert crash_index > 20


def is_clean(node):
    return os.listdir(node.source_path) == [".qmgr-rejected"]


@pytest.mark.parametrize("recovery_crash_index", [None, 9])
@pytest.mark.parametrize("loses_power", [False, True])
def test_destination_writes_each_file_once(create_node, monkeypatch, loses_power, recovery_crash_index):
    monkeypatch.setattr(destination, "CLEANUP_INTERVAL", 0)
    node = create_node()

    def take_bodies():
        files = read_files(node.destination_path)
        for name in files:
            (node.destination_path / name).unlink()
        return list(files.values())

    def is_drained(report):
        return not node.get_inbox().depth and all(name[0] != "." for name in os.listdir(node.destination_path))

    for crash_index in count():
        bodies = [f"{letter}{crash_index}".encode() for letter in "abc"]
        for name, body in zip("aab", bodies, strict=True):
            node.put_file(name, body)
        options = {"loses_power": loses_power, "is_done": is_drained}
        has_crashed = run_to_crash(node, "import", crash_index, monkeypatch, **options)
        received_bodies = take_bodies()
        if recovery_crash_index is not None:
            run_to_crash(node, "import", recovery_crash_index, monkeypatch, **options)
            received_bodies += take_bodies()
        run_until(node.create_bridge("import"), is_drained)
        node.close_bridges()
        assert sorted(received_bodies + take_bodies()) == bodies, crash_index
        if not has_crashed:
            break
    assert crash_index > 20
