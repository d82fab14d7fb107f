"""A peer's hostname changes its address, has several, or does not resolve. The tests send no DNS query."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio

from qmgr import config
from qmgr.api.operating import ListChannels, PingChannels, StartChannels, StopChannels
from qmgr.broker.session import Session
from qmgr.daemon.lifecycle import serve_node
from tests.harness import reserve_port
from tests.harness.files import TWO_NODES

CHANNEL = "SHOP1.TO.HQ"


class FakeResolver(trio.abc.HostnameResolver):
    """Resolves hq.test to the loopback addresses `ip_addresses`, or raises `gaierror` while there are none."""

    def __init__(self, *ip_addresses):
        self.ip_addresses = ip_addresses
        trio.socket.set_custom_hostname_resolver(self)

    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        assert host in ("hq.test", b"hq.test")
        if not self.ip_addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (ip, port)) for ip in self.ip_addresses]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


def create_network(network, port, settings=""):
    text = TWO_NODES.replace('address = "<HQ>"', f'address = "hq.test:{port}"\nlisten = "127.0.0.1:{port}"')
    return network(text.replace("[defaults.channel]", f"[defaults.channel]\n{settings}"))


@asynccontextmanager
async def run_node(net, name):
    stop_event = trio.Event()
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            runtime = await nursery.start(serve_node, config.load_network(net.path), name, stop_event)
            yield runtime.driver.create_client(Session("test"))
            stop_event.set()


async def wait_for_channel(client, condition):
    while not condition(channel := (await client.call(ListChannels(CHANNEL)))[0]):
        await trio.sleep(0.005)
    return channel


async def start_decoy(nursery, ip_address, port, response=b""):
    """Listen on `ip_address`, and close each connection after `response`. Returns the list of connections."""
    streams = []

    async def serve(stream):
        streams.append(stream)
        await stream.receive_some()
        await stream.send_all(response)

    await nursery.start(lambda task_status: trio.serve_tcp(serve, port, host=ip_address, task_status=task_status))
    return streams


async def test_hostname_is_resolved_on_each_attempt_and_failure_is_reported(network):
    net, resolver = create_network(network, port := reserve_port()), FakeResolver()
    async with run_node(net, "HQ") as hq, run_node(net, "SHOP1") as shop:
        message_id = await shop.put("ORDERS@HQ", b"1")
        expected_reason = f"the name in hq.test:{port} does not resolve (Name or service not known)"
        await wait_for_channel(shop, lambda channel: channel.reason == expected_reason)
        resolver.ip_addresses = ["127.0.0.2"]
        expected_reason = f"hq.test:{port} (127.0.0.2) refused the connection"
        await wait_for_channel(shop, lambda channel: channel.reason == expected_reason)
        resolver.ip_addresses = ["127.0.0.1"]
        assert [message.id for message in await hq.get("ORDERS", 1, wait=40)] == [message_id]


@pytest.mark.parametrize("response", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_every_ip_address_is_tried_in_one_attempt_and_the_bound_one_is_preferred(network, nursery, response):
    net = create_network(network, port := reserve_port(), "retry_limit = 0")
    FakeResolver("127.0.0.2", "127.0.0.3", "127.0.0.1")
    decoy_streams = await start_decoy(nursery, "127.0.0.2", port, response)
    async with run_node(net, "HQ") as hq, run_node(net, "SHOP1") as shop:
        assert (await shop.call(PingChannels(CHANNEL)))[0].error is None
        message_id = await shop.put("ORDERS@HQ", b"1")
        assert [message.id for message in await hq.get("ORDERS", 1, wait=40)] == [message_id]

        decoy_count = len(decoy_streams)
        await shop.call(StopChannels(CHANNEL))
        await wait_for_channel(shop, lambda channel: channel.state == "stopped")
        await shop.call(StartChannels(CHANNEL))
        await wait_for_channel(shop, lambda channel: channel.state == "running")
        assert len(decoy_streams) == decoy_count > 0


async def test_reason_names_the_failure_of_each_ip_address(network, nursery):
    net = create_network(network, port := reserve_port())
    FakeResolver("127.0.0.2", "127.0.0.3")
    await start_decoy(nursery, "127.0.0.2", port)
    async with run_node(net, "SHOP1") as shop:
        await shop.put("ORDERS@HQ", b"1")
        channel = await wait_for_channel(shop, lambda channel: channel.state == "retrying")
        assert sorted(channel.reason.split("; ")) == [
            f"hq.test:{port} (127.0.0.2): the peer closed the connection",
            f"hq.test:{port} (127.0.0.3) refused the connection",
        ]
