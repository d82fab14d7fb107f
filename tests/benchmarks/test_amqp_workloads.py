"""Runs W12 and W13 at their minimum sizes against qmgr. The tests check the counting of messages, not speed."""

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.runner import Plan
from benchmarks.systems.java_clients import JMS_LOAD, LOAD_PROGRAMS
from benchmarks.systems.qmgr import QUEUE, QmgrPair
from benchmarks.systems.registry import SYSTEMS
from benchmarks.workloads.registry import WORKLOADS
from benchmarks.workspaces import open_workspace
from tests.harness.amqp_clients import get_client_directory


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    for program in LOAD_PROGRAMS:
        get_client_directory(program.client_name, "java")
    with open_workspace(tmp_path_factory.mktemp("amqp")) as workspace:
        yield QmgrPair(workspace)


def test_each_workload_runs_on_qmgr_and_its_own_peers(tmp_path):
    plan = Plan(["W12", "W13"], list(SYSTEMS.values()), tmp_path)
    assert plan.select_systems("W12", WORKLOADS["W12"][0]) == ["qmgr", "rabbitmq-quorum", "rabbitmq-classic"]
    assert plan.select_systems("W13", WORKLOADS["W13"][0]) == ["qmgr", "artemis"]


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["W12", "W13"])
def test_workload_delivers_and_acks_every_message(pair, workload):
    for step in WORKLOADS[workload]:
        measurement = step.measure(pair, step.min_count)
        assert measurement.message_count >= step.min_count and measurement.seconds > 0
        assert pair.get_depth() == 0


@pytest.mark.slow
def test_jms_load_fails_on_a_message_that_it_did_not_send(tmp_path):
    get_client_directory(JMS_LOAD.client_name, "java")
    with open_workspace(tmp_path) as workspace:
        pair = QmgrPair(workspace)
        pair.cluster.get_client("B").put(QUEUE, bytes(1024))
        with pytest.raises(BenchmarkError, match="Expected the body of message 0 of sender 0"):
            pair.java_clients.run_load(JMS_LOAD, 1, 10, 1, 0)
