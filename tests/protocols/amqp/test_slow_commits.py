"""While a commit blocks the broker, an AMQP connection receives heartbeats and no confirm."""

import pytest
import trio
from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Confirm, Connection
from pamqp.header import ContentHeader, ProtocolHeader
from pamqp.heartbeat import Heartbeat

from qmgr import config
from qmgr.api.tokens import CreateToken, Scope
from qmgr.broker.session import Session
from qmgr.config.units import split_address
from qmgr.daemon import lifecycle
from tests.harness.client_listener import LISTENING_NODE
from tests.harness.commits import block_commits


@pytest.mark.slow
async def test_heartbeats_continue_during_a_blocked_checkpoint(network, nursery):
    received_data = bytearray()

    async def send_frames(channel_number, *frames):
        await stream.send_all(b"".join(frame.marshal(item, channel_number) for item in frames))

    async def receive_until(frame_class):
        """Return the classes of the frames that precede the next one of `frame_class`."""
        frame_classes = []
        while frame_class not in frame_classes:
            while len(received_data) < 8 + int.from_bytes(received_data[3:7]):
                received_data.extend(await stream.receive_some() or pytest.fail("the node closed the connection"))
            size, _, item = frame.unmarshal(bytes(received_data))
            del received_data[:size]
            frame_classes.append(type(item))
        return frame_classes[:-1]

    net = network(LISTENING_NODE)
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(net.path), "HQ", trio.Event())
    token = await runtime.driver.call_handler(CreateToken("test", Scope.OPERATE), Session("test"))
    async with await trio.open_tcp_stream(*split_address(net.get_address("clients"))) as stream:
        start_ok = Connection.StartOk({}, "PLAIN", f"\0{token.name}\0{token.token}")
        await send_frames(0, ProtocolHeader(), start_ok, Connection.TuneOk(1, 131_072, heartbeat=2), Connection.Open())
        await send_frames(1, Channel.Open(), Confirm.Select())
        await receive_until(Confirm.SelectOk)
        with block_commits() as blocked_event:
            # A commit of this size is a checkpoint, during which no timer runs.
            body_frames = [ContentBody(bytes(100_000))] * 2
            await send_frames(1, Basic.Publish(routing_key="ORDERS"), ContentHeader(0, 200_000), *body_frames)
            await blocked_event.wait()
            for _ in range(2):
                await send_frames(0, Heartbeat())
                assert await receive_until(Heartbeat) == []
            assert runtime.broker.commits.is_paused
        await receive_until(Basic.Ack)
