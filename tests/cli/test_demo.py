"""Tests of `qmgr demo`."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from qmgr.demo.cluster import open_cluster
from qmgr.demo.verification import DeliveryErrors, count_delivery_errors
from tests.harness.nodes import QMGR


def start_demo(directory, *options):
    environment = os.environ | {"TMPDIR": str(directory), "QMGR_CONFIG": "another.toml", "QMGR_NODE": "ANOTHER"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [*QMGR, "demo", "--messages", "400", *options], env=environment, text=True, process_group=0, **pipes
    )


def assert_cleaned_up(process, directory):
    assert list(directory.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_demo_shows_backlog_verified_count_and_trace(tmp_path):
    with start_demo(tmp_path) as process:
        stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (0, "")
    for text in ("retrying for", "messages wait", "400 sent, 400 arrived: 0 lost, 0 duplicated, 0 out of", "processed"):
        assert text in stdout
    assert_cleaned_up(process, tmp_path)


@pytest.mark.slow
def test_ha_demo_survives_the_loss_of_a_disk(require_postgres):
    # As root, PostgreSQL runs as another user, who cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        with start_demo(directory, "--ha") as process:
            stdout, stderr = process.communicate()
        assert (process.returncode, stderr) == (0, "")
        for text in ("its disk is deleted", "standby", "400 sent, 400 arrived: 0 lost, 0 duplicated, 0 out of"):
            assert text in stdout
        assert_cleaned_up(process, Path(directory))


@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_interrupted_demo_leaves_no_files_or_processes(tmp_path, send_signal, signal_number):
    # With few messages, the demo could finish before the signal is sent.
    with start_demo(tmp_path, "--messages", "1000000") as process:
        assert any(line.startswith("2.") for line in process.stdout)
        send_signal(process.pid, signal_number)
        assert (process.communicate()[1], process.returncode) == ("Interrupted.\n", 130)
    assert_cleaned_up(process, tmp_path)


def test_discarded_interrupt_does_not_disable_signals_and_is_raised_at_the_end():
    with pytest.raises(KeyboardInterrupt), open_cluster():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN


@pytest.mark.parametrize(
    ("received_items", "expected"),
    [
        ("abc", (0, 0, 0, 0)),
        ("ac", (1, 0, 0, 0)),
        ("abbc", (0, 1, 0, 0)),
        ("bac", (0, 0, 1, 0)),
        ("abcx", (0, 0, 0, 1)),
    ],
)
def test_verification_counts_each_kind_of_error(received_items, expected):
    assert count_delivery_errors("abc", received_items) == DeliveryErrors(*expected)
