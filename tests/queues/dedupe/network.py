"""Two in-process nodes on one virtual clock. A test transfers their batches itself, and can resend one."""

import shutil
from random import Random

from msgspec.structs import replace

from qmgr import config
from qmgr.api.address import DEAD
from qmgr.api.limits import MAX_GET_COUNT
from qmgr.maintenance.verify import verify_directory
from qmgr.store.batch_index import INDEX_TREES
from qmgr.store.environment import Environment
from qmgr_channels.wire import Transfer
from tests.harness.brokers import create_broker
from tests.harness.in_process import InProcessNode

DAY = 86400
CONFIG_TEXT = """insecure = true
routes = [
    { class = "sale", source = "till", destination = "erp" },
    { class = "sale", source = "till", destination = "crm" },
    { class = "note", source = "erp", destination = "crm" },
]
classes = { sale = {}, note = {} }
systems = { erp = { node = "HQ" }, crm = { node = "HQ" }, till = { node = "SHOP" } }
[nodes.SHOP]
[nodes.HQ]
address = "127.0.0.1:1"
queues = { ORDERS = {}, OTHER = {}, SMALL = { max_depth = 2 } }
"""


class Node(InProcessNode):
    def __init__(self, directory, name, settings):
        self.name, self._directory = name, directory
        self.network = self._parse_config(settings)
        self.now = 1000.0
        self._environment = Environment(lambda: self.now, lambda: 1.8e9 + self.now, Random(name))
        self._start()
        self.api = self.create_client()

    def _parse_config(self, settings):
        lines = "".join(f'{key} = "{value}"\n' for key, value in settings.items())
        return config.parse_network(CONFIG_TEXT + lines, self._directory / "qmgr.toml")

    def _start(self):
        self.broker = create_broker(self.network, self.name, self._environment, lambda *_: None)
        self.broker.apply_config(self.network)
        self.store, self.index = self.broker.store, self.broker.store.index

    def reconfigure(self, **hq_settings):
        self.network = self._parse_config(hq_settings)
        self.broker.apply_config(self.network)
        self.run_until_idle()

    def reinstall(self):
        self.close()
        shutil.rmtree(self.network.nodes[self.name].data)
        self._start()

    def advance_time(self, seconds):
        """Run two retention sweeps that archive the finished batches, then advance the clock by `seconds`."""
        for step in (6, 6, *[seconds / 8] * 8):
            self.run_until_idle(step)
        self.broker.write_checkpoint()

    def consume_all(self, queue):
        consumed_messages = []
        while messages := self.api.get(queue, MAX_GET_COUNT):
            self.api.ack(messages)
            consumed_messages += messages
        return consumed_messages

    def list_dead_reasons(self):
        return [message.reason for message in self.consume_all(DEAD)]

    def get_index_bytes(self):
        return self.store.db.get_tree_bytes(*INDEX_TREES)

    def count_rows(self, tree):
        return self.store.db.count_rows(tree)

    def assert_store_valid(self):
        self.broker.write_checkpoint()
        self.close()
        assert verify_directory(self.network.nodes[self.name].data).findings == []
        self._start()


class Network:
    def __init__(self, directory, hq_settings):
        self.hq, self.shop = Node(directory, "HQ", hq_settings), Node(directory, "SHOP", hq_settings)

    def close(self):
        self.hq.close()
        self.shop.close()

    def take_transfers(self, sender, receiver):
        """Return the transfers that `sender` has for `receiver`, and confirm them."""
        queue, transfers = sender.broker.queues.get_transmission_queue(receiver.name), []
        for key, send_subqueue in queue.send_subqueues.items():
            while header := queue.find_next_header(key, send_subqueue.send_state.confirmed.seq):
                offset = 0
                while offset < header.envelope.size:
                    data, checksum = queue.read_chunk(key, header, offset, 1 << 20)
                    transfers.append(Transfer(key, send_subqueue.send_state.confirmed, header, offset, checksum, data))
                    offset += len(data)
                queue.confirm_position(key, header.end, 0, final=False)
        return transfers

    def deliver_transfers(self, transfers, *, replayed=False, **envelope_changes):
        """Pass transfers from SHOP to HQ, and return the rejection reason of each, or None."""
        rejection_reasons = []
        for transfer in transfers:
            envelope = replace(transfer.header.envelope, **envelope_changes)
            header = replace(transfer.header, envelope=envelope, replayed=replayed)
            rejection_reasons.append(
                self.hq.broker.inbound_stores.get_peer_store("SHOP").accept_transfers(
                    [replace(transfer, header=header)]
                )[1]
            )
        self.hq.run_until_idle()
        return rejection_reasons

    def send_to_hq(self, **envelope_changes):
        transfers = self.take_transfers(self.shop, self.hq)
        assert not any(self.deliver_transfers(transfers, **envelope_changes))
        return transfers

    def return_receipts(self):
        self.hq.run_until_idle(1)
        for transfer in self.take_transfers(self.hq, self.shop):
            assert self.shop.broker.inbound_stores.get_peer_store("HQ").accept_transfers([transfer]) == (1, None)
        self.shop.run_until_idle()
