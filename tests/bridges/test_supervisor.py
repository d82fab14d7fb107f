"""The supervisor, with a real child process that is not a Kafka bridge."""

from contextlib import asynccontextmanager, closing

import msgspec
import pytest
import trio

from qmgr.bridges.supervisor import BridgeSpec, BridgeSupervisor, Dependency
from tests.harness.in_process import InProcessNode

BRIDGE_SOURCE = """
import json, sys
report = json.loads(sys.stdin.readline())
print(json.dumps(report), flush=True)
if report["state"] == "running":
    sys.stdin.read()
"""


class Assignment(msgspec.Struct):
    """The report that the process sends. It exits unless `state` is "running"."""

    state: str = "running"
    reason: str = "connected"
    lag: int = 7


def build_spec(assignment, **fields):
    return BridgeSpec(name="export", kind="file destination", module="example_bridge", assignment=assignment, **fields)


@pytest.fixture
def open_supervisor(tmp_path, monkeypatch):
    (tmp_path / "example_bridge.py").write_text(BRIDGE_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    @asynccontextmanager
    async def run_supervisor(spec):
        async with trio.open_nursery() as nursery:
            supervisor = BridgeSupervisor(node.broker.context, nursery)
            supervisor.update_bridges([spec])
            yield supervisor
            await supervisor.shut_down()

    with closing(InProcessNode(tmp_path, "insecure = true\n[nodes.HQ.queues.EXPORT]\n")) as node:
        yield run_supervisor


async def wait_for_state(supervisor, expected_state):
    with trio.fail_after(30):
        while supervisor.get_states()[0].state != expected_state:
            await trio.sleep(0.01)
    return supervisor.get_states()[0]


async def test_changed_spec_restarts_process_and_input_queue_replaces_reported_lag(open_supervisor):
    async with open_supervisor(build_spec(Assignment())) as supervisor:
        assert (await wait_for_state(supervisor, "running")).lag == 7
        supervisor.update_bridges([build_spec(Assignment(reason="reconnected"), input_queue="EXPORT")])
        info = await wait_for_state(supervisor, "running")
        assert (info.reason, info.lag) == ("reconnected", 0)
        supervisor.update_bridges([])
        assert supervisor.get_states() == []


async def test_operator_stop_persists_until_start(open_supervisor):
    async with open_supervisor(build_spec(Assignment())) as supervisor:
        await wait_for_state(supervisor, "running")
        supervisor.stop_bridges("ex*", reason="stopped by test")
        await wait_for_state(supervisor, "stopped")
    async with open_supervisor(build_spec(Assignment())) as supervisor:
        assert (await wait_for_state(supervisor, "stopped")).reason == "stopped by test"
        supervisor.start_bridges("export")
        await wait_for_state(supervisor, "running")


async def test_output_that_is_not_a_report_is_ignored(open_supervisor, tmp_path):
    (tmp_path / "example_bridge.py").write_text(
        BRIDGE_SOURCE.replace("json.dumps(report)", "'banner', json.dumps(report), '[]', sep=chr(10)")
    )
    async with open_supervisor(build_spec(Assignment())) as supervisor:
        assert (await wait_for_state(supervisor, "running")).reason == "connected"


async def test_missing_dependency_is_reported(open_supervisor):
    dependency = Dependency(module="absent_driver", distribution="absent-driver", extra="sql")
    async with open_supervisor(build_spec(Assignment(), dependency=dependency)) as supervisor:
        info = await wait_for_state(supervisor, "retrying")
        assert info.reason == "absent-driver is not installed. Install qmgr with its `sql` extra"


async def test_exit_without_error_report_is_reported_as_unexpected(open_supervisor):
    async with open_supervisor(build_spec(Assignment(state="starting"))) as supervisor:
        assert (await wait_for_state(supervisor, "retrying")).reason == "its process ended unexpectedly"


async def test_name_of_a_group_bridge_selects_its_members(open_supervisor):
    async with open_supervisor(msgspec.structs.replace(build_spec(Assignment()), name="export/till1")) as supervisor:
        assert [len(supervisor.get_states(pattern)) for pattern in ("export", "exp", "*/till1")] == [1, 0, 1]
