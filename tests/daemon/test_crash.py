"""What a daemon leaves behind when it crashes in native code."""

import signal

import pytest

from tests.harness.files import ONE_NODE


@pytest.mark.slow
def test_segmentation_fault_logs_a_traceback(network, monkeypatch):
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    hq = network(ONE_NODE)["HQ"].start(prefix=["prlimit", "--core=0"])
    hq.process.send_signal(signal.SIGSEGV)
    assert hq.process.wait(60) == -signal.SIGSEGV
    assert "qmgr/daemon/lifecycle.py" in hq.log_path.read_text().partition("Segmentation fault")[2]
