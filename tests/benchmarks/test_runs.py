"""Runs each workload at a minimal size against real servers. The tests check message delivery, not speed."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.errors import BenchmarkError
from benchmarks.systems import programs
from benchmarks.systems.qmgr import QmgrPair
from benchmarks.systems.registry import ONE_KEY_SYSTEMS, OPTIONS, SLOW_SYNC_SYSTEM, SYSTEMS
from benchmarks.transfer import TRICKLE_INTERVAL_SECONDS, consume_load, prepare_pair, produce_load
from benchmarks.workloads import metrics, pairs
from benchmarks.workloads.backlog import measure_backlog
from benchmarks.workloads.fan_out import measure_fan_out
from benchmarks.workloads.hub import measure_hub
from benchmarks.workloads.slow_link import measure_slow_link
from benchmarks.workloads.slow_sync import measure_delayed_sync_time, measure_slow_sync_callers
from benchmarks.workspaces import REPOSITORY_ROOT, open_workspace

requires_nats = pytest.mark.skipif(
    not (programs.NATS.find_path() and find_spec("nats")), reason="nats-server or nats-py is not installed"
)


@pytest.fixture
def workspace(tmp_path):
    with open_workspace(tmp_path) as workspace:
        yield workspace


@pytest.mark.slow
def test_cli_reports_series_and_verdicts_and_removes_workspaces(tmp_path):
    arguments = "-s qmgr -w w1,W2 --runs 2 --seconds 0.01 --json --dir"
    command = [sys.executable, "-m", "benchmarks", *arguments.split(), tmp_path]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    runs = {series["figure"]["key"]: len(series["values"]) for series in results["series"]}
    assert runs == {"W1": 2, "W2": 2, "disk.append": 2}
    assert [verdict["figure"]["key"] for verdict in results["verdicts"]] == []
    assert list(tmp_path.iterdir()) == []


def test_duplicate_message_fails_run(workspace):
    pair, load = QmgrPair(workspace), Load(10)
    produce_load(pair.client, load, range(5))
    produce_load(pair.client, load, range(4, 10))
    with pytest.raises(BenchmarkError, match="Message 4 of partition 0 is a duplicate"):
        consume_load(pair.client, load, pair.get_depth)


@pytest.mark.slow
def test_slow_link_enforces_limits_and_leaves_pair_reusable(workspace):
    pair = QmgrPair(workspace)
    measurement = measure_slow_link(pair, 300, documents=False)
    assert measurement.seconds > 0.1 + 300 * 1024 * 8 / 10e6 * 0.97
    assert pairs.measure_large_messages(pair, 2).values[metrics.LARGE] > 0
    assert pairs.measure_callers(64, metrics.MANY_CALLERS, pair, 130).values[metrics.MANY_CALLERS] > 0
    latencies = pairs.measure_latency(pair, 10).values
    assert 0 < latencies[metrics.LATENCY_P50] <= latencies[metrics.LATENCY_P99]


@pytest.mark.slow
def test_keys_option_preserves_order_per_key(workspace):
    keys_system = next(system for system in OPTIONS if system.name == "qmgr+keys")
    assert pairs.measure_stream(keys_system.start(workspace), 2500).values[metrics.STREAM] > 0


@pytest.mark.slow
def test_mixed_and_trickle_workloads_deliver_every_message(workspace):
    pair = QmgrPair(workspace)
    assert pairs.measure_mixed_stream(pair, 1100).values[metrics.MIXED_STREAM] > 0
    assert pairs.measure_unbatched_drain(pair, 130).values[metrics.UNBATCHED_DRAIN] > 0
    assert pairs.measure_trickle(pair, 20).values[metrics.TRICKLE_RATE] <= 1 / TRICKLE_INTERVAL_SECONDS


@pytest.mark.slow
@pytest.mark.parametrize("system", ONE_KEY_SYSTEMS, ids=lambda system: system.name)
def test_one_key_workload_delivers_in_order(workspace, system):
    assert pairs.measure_stream(system.start(workspace), 50, metrics.ONE_KEY).values[metrics.ONE_KEY] > 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_slow_sync_delays_syncs_of_nodes_and_probe(workspace):
    assert measure_slow_sync_callers(SLOW_SYNC_SYSTEM.start(workspace), 128).values[metrics.SLOW_SYNC_CALLERS] < 12_800
    assert measure_delayed_sync_time(workspace).values[metrics.DELAYED_SYNC_TIME] >= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qmgr", pytest.param("nats-sync", marks=requires_nats)])
def test_mixed_messages_that_are_put_twice_arrive_once(workspace, name):
    pair, load = SYSTEMS[name].start(workspace), Load(10, mixed=True)
    prepare_pair(pair, load)
    bodies = list(BodyGenerator(load).iter_bodies())
    pair.client.put_pipelined(iter(bodies[:5]), 1000)
    pair.client.put_blocking([iter(bodies)])
    pair.start_link()
    consume_load(pair.client, load, pair.get_depth)
    assert pair.get_depth() == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qmgr", pytest.param("nats-sync", marks=requires_nats)])
def test_each_blocking_caller_has_own_connection(workspace, name):
    pair = SYSTEMS[name].start(workspace)
    prepare_pair(pair, Load(8))
    connection_counts = []

    def count_connections():
        return len(psutil.Process().net_connections("all"))

    def iter_one_body():
        connection_counts.append(count_connections())
        yield b"body"

    initial_count = count_connections()
    pair.client.put_blocking([iter_one_body() for _ in range(8)])
    assert min(connection_counts) >= initial_count + 8


@pytest.mark.slow
def test_hub_receives_from_all_nodes_in_shared_process(workspace):
    assert measure_hub(workspace, shops=3, backlog_size=20, idle_seconds=0.01).message_count == 60


@pytest.mark.slow
def test_fan_out_reports_disk_usage_for_one_and_many_destinations(workspace):
    values = measure_fan_out(workspace, destinations=3, count=32).values
    assert min(values[metrics.FAN_OUT_1_DISK], values[metrics.FAN_OUT_300_DISK]) >= 2


@pytest.mark.slow
def test_backlog_persists_across_timed_restart(workspace):
    assert measure_backlog(workspace, backlog_size=1000).values[metrics.BACKLOG_MEMORY] > 1


@pytest.mark.slow
@requires_nats
@pytest.mark.parametrize("name", ["nats", "nats-sync"])
def test_peer_runs_stream_workloads(workspace, name):
    pair = SYSTEMS[name].start(workspace)
    assert pairs.measure_stream(pair, 1100).message_count == 1100
    assert pairs.measure_mixed_stream(pair, 300).message_count == 300


def test_missing_peer_error_names_install_command(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchmarkError, match="python -m benchmarks install rabbitmq"):
        SYSTEMS["rabbitmq-quorum"].check_installed()
    with pytest.raises(BenchmarkError, match="needs micromamba"):
        programs.RABBITMQ.install()
