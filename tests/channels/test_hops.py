"""Forwarding through an intermediate node."""

from unittest.mock import Mock

import trio

from qmgr import config
from qmgr.api import segment
from qmgr.daemon.lifecycle import serve_node
from tests.harness import DeliveryChecker
from tests.harness.files import TWO_NODES


async def test_hop_forwards_messages_without_decoding_them(network, monkeypatch):
    cluster = network(f'{TWO_NODES}[nodes.SHOP2]\nvia = "SHOP1"\n')
    checker, stop_event = DeliveryChecker(), trio.Event()
    shop, hq = cluster.start("SHOP2", "HQ")
    for count, size in ((50, 100), (1, 1 << 20), (1, 0)):
        checker.put_messages(shop.client, "ORDERS@HQ", count, size, headers={"n": 1}, key="k")
    decoder = Mock(wraps=segment._DECODER)
    monkeypatch.setattr(segment, "_DECODER", decoder)
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            await nursery.start(serve_node, config.load_network(cluster.path), "SHOP1", stop_event)
            await trio.to_thread.run_sync(hq.wait_for_depth, "ORDERS", 52)
            stop_event.set()
    assert not decoder.decode.called
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
    assert decoder.decode.called, "the mock must record the client's decoding"
