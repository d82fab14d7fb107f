"""Closing a connection frees its buffers by reference counting.

A busy node may close hundreds of connections between two runs of the cyclic garbage collector.
"""

import gc

import pytest
import trio

from qmgr import config
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.broker.session import Session
from qmgr.daemon.lifecycle import serve_node
from qmgr.tls.stream import TlsStream
from tests.harness.files import TWO_NODES


@pytest.fixture
def gc_disabled():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def count_tls_streams():
    return sum(type(instance) is TlsStream for instance in gc.get_objects())


@pytest.mark.slow
async def test_closed_connections_release_tls_buffers_without_garbage_collection(network, nursery, gc_disabled):
    net = network(TWO_NODES.replace("insecure = true", ""))
    net.issue_certificates()
    initial_count, network_config = count_tls_streams(), config.load_network(net.path)
    runtimes = [await nursery.start(serve_node, network_config, name, trio.Event()) for name in ("HQ", "SHOP1")]
    hq, shop = (runtime.driver.create_client(Session("test")) for runtime in runtimes)
    for _ in range(10):
        await shop.put("ORDERS@HQ", b"tea")
        await hq.ack(await hq.get("ORDERS", wait=30))
        await shop.call(StopChannels("SHOP1.TO.HQ", force=True))
        await shop.call(StartChannels("SHOP1.TO.HQ"))
    with trio.fail_after(15):
        # Two channels are still running, and each has a stream on both nodes.
        while count_tls_streams() > initial_count + 4:
            await trio.sleep(0.05)
