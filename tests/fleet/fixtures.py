"""A fleet of real daemons, and functions that inspect its nodes."""

import json
import shutil

from qmgr.api.fleet import ListNodes, OnNode, PushFile, decode_remote_reply
from qmgr.store.records import SubqueueKind
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

NETWORK_FILE = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[defaults.node]
rollback_after = "30s"

[nodes.HQ]
address = "<HQ>"
listen = "<HQ>"
[nodes.HQ.queues.ORDERS]
[systems.erp]
node = "HQ"

[nodes.SHOP1.queues.PRICES]
[systems.till1]
node = "SHOP1"
groups = ["tills"]

[nodes.SHOP2.queues.PRICES]
[systems.till2]
node = "SHOP2"
groups = ["tills"]

[classes.order]
"""
FAST_ROLLBACK_FILE = NETWORK_FILE.replace('"30s"', '"700ms"')


def replace_manager_address(text):
    return text.replace('address = "<HQ>"', 'address = "<NOBODY>"')


class FleetCluster:
    """The manager HQ and its managed nodes. Each node has its own directory, as on separate machines."""

    def __init__(self, network, *names, text=NETWORK_FILE, tls=False):
        self._network, self._tls = network, tls
        self.text = text.replace("insecure = true", "") if tls else text
        self.manager_network = network(self.text)
        if tls:
            self.manager_network.issue_certificates()
        self.hq = self.manager_network["HQ"]
        self._nodes = {"HQ": self.hq}
        for node in [self[name].launch() for name in ("HQ", *names)]:
            node.wait_until_up()
        for name in names:
            self.wait_for_config_state(name, "current")

    def __getitem__(self, name):
        if name not in self._nodes:
            self._nodes[name] = self._create_node(name, self.text)
        return self._nodes[name]

    def _create_node(self, name, text):
        node_network = self._network(text, self.manager_network.addresses)
        if self._tls:
            shutil.copytree(self.manager_network.directory / "tls" / name, node_network.directory / "tls" / name)
        return node_network[name]

    def push_config(self, text=None):
        if text:
            self.manager_network.write(text)
        return self.hq.client.call(PushFile()).push

    def get_row(self, name):
        return next(row for row in self.hq.client.call(ListNodes()).nodes if row.name == name)

    def wait_for_row(self, name, condition):
        def get_matching_row():
            row = self.get_row(name)
            return condition(row) and row

        return wait_until(get_matching_row, lambda: self.get_row(name))

    def wait_for_config_state(self, name, state):
        return self.wait_for_row(name, lambda row: row.config_state == state)

    def call_remote(self, name, request, timeout=30):
        return decode_remote_reply(request, self.hq.client.call(OnNode.from_request(name, request, timeout)))


def run_json_command(node, *arguments, **options):
    return json.loads(node.run_cli(*arguments, "--json", **options).stdout)


def read_push_states(node):
    return [event["state"] for event in node.read_log_events("push")]


def read_stored_entries(node, queue):
    """Return a stopped node's entries for the reserved `queue`, history included, by destination node."""
    from qmgr.store.environment import Environment
    from qmgr.store.store import Store

    store = Store(node.data, node.name, Environment())
    try:
        subqueues = [
            subqueue for subqueue in store.subqueues.by_number.values() if subqueue.state.kind is SubqueueKind.SEND
        ]
        return {
            subqueue.state.send_state.destination.node: [entry for entry in subqueue.iter_entries() if entry.live_mask]
            for subqueue in subqueues
            if subqueue.state.send_state.destination.queue == queue
        }
    finally:
        store.close()
