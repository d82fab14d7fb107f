"""Runs W14 and W15 at a minimal size against real servers. The tests check message delivery, not speed."""

from importlib.util import find_spec

import pytest

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.errors import BenchmarkError
from benchmarks.runner import Plan
from benchmarks.systems import programs
from benchmarks.systems.registry import QMGR_HA, SYSTEMS
from benchmarks.workloads import metrics, pairs
from benchmarks.workloads.failover import GROUP_SIZE, measure_failover
from benchmarks.workloads.registry import WORKLOADS
from benchmarks.workspaces import open_workspace

MESSAGE_COUNT = 2 * GROUP_SIZE


def test_replicated_workloads_select_the_replica_sets(tmp_path):
    plan = Plan(["W14"], list(SYSTEMS.values()), tmp_path)
    assert plan.select_systems("W14", WORKLOADS["W14"][0]) == ["qmgr-ha", "nats-sync-r3", "rabbitmq-quorum-r3"]


@pytest.mark.slow
def test_qmgr_delivers_once_across_a_failover_and_an_extra_message_fails_the_run(require_postgres, tmp_path):
    with open_workspace(tmp_path) as workspace:
        replica_set = QMGR_HA.start(workspace)
        assert pairs.measure_mixed_stream(replica_set, 1100, metrics.REPLICATED).values[metrics.REPLICATED] > 0
        leader_index = replica_set.find_leader()
        measurement = measure_failover(replica_set, MESSAGE_COUNT, metric=metrics.FAILOVER_KILL, freeze=False)
        assert measurement.message_count > MESSAGE_COUNT
        assert replica_set.find_leader() != leader_index

        replica_set.client.put_blocking([BodyGenerator(Load(1, mixed=True)).iter_bodies()])
        with pytest.raises(BenchmarkError, match="Message 0 of partition 0 is a duplicate"):
            measure_failover(replica_set, MESSAGE_COUNT, metric=metrics.FAILOVER_KILL, freeze=False)


@pytest.mark.slow
@pytest.mark.skipif(not (programs.NATS.find_path() and find_spec("nats")), reason="NATS is not installed")
def test_nats_cluster_runs_the_replicated_stream(tmp_path):
    with open_workspace(tmp_path) as workspace:
        replica_set = SYSTEMS["nats-sync"].replicated.start(workspace)
        assert pairs.measure_mixed_stream(replica_set, 300, metrics.REPLICATED).message_count == 300
