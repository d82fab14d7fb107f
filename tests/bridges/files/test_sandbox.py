import os
import re

import pytest

from tests.bridges.files.fixtures import NETWORK, ROUTE, drop_file
from tests.daemon.units import Unit, create_directories, needs_systemd
from tests.harness import Network, wait_until
from tests.harness.syscalls import needs_strace


@needs_systemd
@needs_strace
@pytest.mark.slow
def test_unit_allows_the_system_calls_of_file_bridges(tmp_path):
    create_directories(tmp_path)
    network = Network(tmp_path / "etc/qmgr", NETWORK.format(node="", route=ROUTE, source='settle_time = "1ms"'))
    source_path, unit = network.directory / "out", Unit("qmgr@.service", "HQ", tmp_path)
    source_path.mkdir()
    os.mkfifo(source_path / "fifo")
    drop_file(source_path, "a", b"1")
    with unit.launch(prefix=["strace", "-D", "-f", "-o", str(tmp_path / "trace")]) as process:
        try:
            wait_until((network.directory / "in/a").exists, timeout=100)
            wait_until(lambda: os.listdir(source_path) == [".qmgr-rejected"])
        finally:
            process.terminate()
    calls = set(re.findall(r"^\d+ +(\w+)\(", (tmp_path / "trace").read_text(errors="replace"), re.MULTILINE))
    assert {"inotify_add_watch", "renameat2"} <= calls <= unit.system_calls
    assert unit.get_words("AmbientCapabilities") == ["CAP_LEASE"]
