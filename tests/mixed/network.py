"""The node HQ and its peers in one process, and a client connection whose replies the test delivers explicitly."""

import threading
from collections import deque
from itertools import groupby

import msgspec

from qmgr import config
from qmgr.api.messaging import Hello, Put
from qmgr.client.accumulator import MessageAccumulator, PendingPut
from qmgr.client.nowait import NowaitPuts
from qmgr.errors import QmgrError
from tests.queues.dedupe import network

SHOP_COUNT = 4
TILLS = [f"till{number}" for number in range(SHOP_COUNT)]
CONFIG_TEXT = """insecure = true
routes = [
    { class = "price", source = "erp", destination = "tills" },
    { class = "stock", source = "erp", destination = "till0" },
    { class = "stock", source = "erp", destination = "crm" },
    { class = "alert", source = "erp", destination = "tills" },
    { class = "price", source = "crm", destination = "till0" },
    { class = "price", source = "crm", destination = "scale" },
]
classes = { price = {}, stock = {}, alert = { priority = 8 }, unrouted = {} }
[systems]
erp = { node = "HQ" }
crm = { node = "HQ" }
scale = { node = "SHOP0" }
""" + "".join(f'{till} = {{ node = "SHOP{number}", groups = ["tills"] }}\n' for number, till in enumerate(TILLS))
CONFIG_TEXT += "".join(f"[nodes.SHOP{number}.queues.IN]\n" for number in range(SHOP_COUNT))
CONFIG_TEXT += """[nodes.HQ]
address = "127.0.0.1:1"
[nodes.HQ.queues]
LOCAL = {}
SMALL = { max_depth = 5 }
CLOSED = { put = false }
TO_SHOP0 = { target = "IN@SHOP0" }
"""


class Node(network.Node):
    def _parse_config(self, settings):
        inbox_line = f"crm = {{ max_depth = {settings['crm_max_depth']} }}\n" if settings else ""
        return config.parse_network(CONFIG_TEXT + inbox_line, self._directory / "qmgr.toml")

    def read_store_files(self):
        self.broker.write_checkpoint()
        paths = self.network.nodes[self.name].data.iterdir()
        return b"".join(path.read_bytes() for path in paths if path.is_file())


class Network(network.Network):
    def __init__(self, directory):
        names = ["HQ", *(f"SHOP{number}" for number in range(SHOP_COUNT))]
        self.nodes = {name: Node(directory, name, {}) for name in names}
        self.hq, *self.shops = self.nodes.values()

    def close(self):
        for node in self.nodes.values():
            node.close()

    def send_to_shops(self):
        """Deliver all of HQ's pending messages to its peers, and return the transfers by node name."""
        transfers = {shop.name: self.take_transfers(self.hq, shop) for shop in self.shops}
        for shop in self.shops:
            inbound_store = shop.broker.inbound_stores.get_peer_store("HQ")
            for _, group in groupby(transfers[shop.name], lambda transfer: transfer.subqueue_key):
                adjacent_transfers = list(group)
                assert inbound_store.accept_transfers(adjacent_transfers) == (len(adjacent_transfers), None)
            shop.run_until_idle()
        return transfers


class Producer(NowaitPuts):
    """The client's accumulator, on a connection that passes a put to `node` only when the test calls `call_node`."""

    _pending_type = PendingPut

    def __init__(self, node):
        self._node = node
        self.lock = threading.RLock()
        self.unsent_puts = deque()
        self.accumulator = MessageAccumulator(self, node.api.call(Hello()))

    def submit_with_callback(self, prepared_put, on_reply, future, *, awaited):
        future.add_callback(on_reply)
        self.unsent_puts.append((msgspec.msgpack.encode(prepared_put.request), future))

    def call_node(self):
        """Return the node's reply to the oldest put, or its error, without passing that to the accumulator."""
        try:
            return self._node.api.call(msgspec.msgpack.decode(self.unsent_puts[0][0], type=Put))
        except QmgrError as error:
            return error

    def complete_put(self, reply):
        self.unsent_puts.popleft()[1].set_outcome(reply)

    def complete_all(self):
        while self.unsent_puts:
            self.complete_put(self.call_node())

    def _limit_unconfirmed(self):
        self.complete_all()

    def _put_oversized(self, target_options, expiry, body, fields):
        raise AssertionError(f"a body of {len(body)} bytes exceeds max_message_size")
