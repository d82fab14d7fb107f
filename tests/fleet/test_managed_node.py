"""A managed node's validation of messages that a stalled connection, a restore or a later release could deliver."""

from contextlib import asynccontextmanager

import msgspec
import pytest
import trio

from qmgr import config
from qmgr.api.messaging import Get
from qmgr.api.operating import ChangeMessages, ListQueues
from qmgr.broker.session import Session
from qmgr.daemon import lifecycle
from qmgr.fleet import wire
from qmgr.fleet.messenger import FleetMessenger
from tests.fleet.fixtures import NETWORK_FILE


class ScriptedManager:
    """A real node without its fleet service, from which the test sends the manager's messages."""

    def __init__(self, runtime, managed_node):
        self.create_headers = lambda queue, node, body: {}
        self._runtime = runtime
        self._messenger = FleetMessenger(runtime, lambda *arguments: self.create_headers(*arguments))
        self.node_client = managed_node.driver.create_client(Session("test"))
        self.replies = self._open_inbox(wire.REPLIES, wire.CommandReply)
        self.reports = self._open_inbox(wire.REPORTS, wire.Report)

    def _open_inbox(self, queue, message_type):
        send_channel, receive_channel = trio.open_memory_channel(100)
        self._messenger.register_handler(queue, message_type, lambda origin, value: send_channel.send_nowait(value))
        self._runtime.broker.register_origin_guards(self._messenger.origin_guards)
        return receive_channel

    def send_message(self, queue, value):
        self._messenger.send_message(queue, ["SHOP1"], value)
        self._runtime.driver.wake()

    async def run_command(self, *fields):
        self.send_message(wire.COMMANDS, wire.Command(1, "test", *fields))
        return await self.replies.receive()


@pytest.fixture
def open_manager(network, monkeypatch):
    @asynccontextmanager
    async def run_nodes():
        network_config, stop_event = config.load_network(network(NETWORK_FILE).path), trio.Event()
        async with trio.open_nursery() as nursery:
            managed_node = await nursery.start(lifecycle.serve_node, network_config, "SHOP1", stop_event)
            monkeypatch.setattr(lifecycle, "start_services", lambda runtime: trio.lowlevel.checkpoint())
            yield (
                ScriptedManager(
                    await nursery.start(lifecycle.serve_node, network_config, "HQ", stop_event), managed_node
                ),
                network_config,
            )
            stop_event.set()

    return run_nodes


@pytest.mark.parametrize(
    ("request_", "changes", "error"),
    [
        (ChangeMessages("delete", "PRICES"), {}, None),
        (ChangeMessages("delete", "PRICES"), {"monotonic": -60}, "timed_out"),
        (ChangeMessages("delete", "PRICES"), {"wall": -60}, "timed_out"),
        (ChangeMessages("delete", "PRICES"), {"run": 1}, "conflict"),
        (Get("PRICES"), {}, "forbidden"),
    ],
)
async def test_node_runs_only_operator_commands_with_valid_deadline(open_manager, request_, changes, error):
    async with open_manager() as (manager, _):
        await manager.node_client.put("PRICES", b"x")
        now = (await manager.run_command("", b"", 60)).at
        offsets = {"run": 0, "monotonic": 60, "wall": 60} | changes
        deadline = wire.ClockReading(*(getattr(now, field) + offset for field, offset in offsets.items()))

        reply = await manager.run_command(type(request_).__name__, msgspec.msgpack.encode(request_), 60, deadline)

        (queue,) = await manager.node_client.call(ListQueues("PRICES"))
        assert (reply.error and reply.error[0], queue.depth) == (error, 1 if error else 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("insecure = true", "insecure = true\nfrom_a_later_release = 1"), "push 1 from HQ: from_a_later_release"),
        (("SHOP1", "SHOP7"), "has no node SHOP1"),
        (('managed_by = "HQ"', 'managed_by = "SHOP2"'), "changes managed_by"),
    ],
)
async def test_node_rejects_invalid_push_and_reports_reason(open_manager, change, reason):
    async with open_manager() as (manager, network_config):
        manager.send_message(wire.PUSHES, "not a push at all")
        manager.send_message(wire.COMMANDS, ["nor a command"])
        await manager.run_command("", b"", 60)
        manager.send_message(wire.PUSHES, wire.Push(1, 1, wire.Lineage(), network_config.text.replace(*change), "test"))

        report = (await manager.reports.receive()).file
        while report.state is None:
            report = (await manager.reports.receive()).file

        assert (report.state, report.digest) == ("refused", network_config.digest)
        assert reason in report.reason
