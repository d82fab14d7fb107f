"""The demo's steps and their narration."""

from typing import Final

import click

from qmgr import config
from qmgr.api.operating import ListChannels, ListQueues
from qmgr.api.status import Status
from qmgr.client.sync import Client, Pending
from qmgr.demo.cluster import Cluster, find_free_port, open_cluster, wait_until
from qmgr.demo.verification import count_delivery_errors
from qmgr.errors import QmgrError
from qmgr.tls import authority, nodes

CHANNEL: Final = "SHOP1.TO.HQ"
_NODES: Final = """\
[defaults.channel]
retry_max = "2s"

[nodes.HQ]
address = "127.0.0.1:{port}"
[nodes.SHOP1]
"""
ROUTES: Final = """
[systems.erp]
node = "HQ"
[systems.till1]
node = "SHOP1"

[classes.order]

[[routes]]
class = "order"
source = "till1"
destination = "erp"
"""


class OrderProducer:
    """The shop's application, which publishes numbered orders and records them."""

    def __init__(self, shop: Client) -> None:
        self._shop = shop
        self._orders: list[tuple[Pending, bytes]] = []

    def publish_up_to(self, last_number: int) -> None:
        """Publish the next orders through `last_number`, without waiting for confirmation."""
        for number in range(len(self._orders) + 1, last_number + 1):
            body = b'{"order": %d, "item": "tea"}' % number
            pending_put = self._shop.publish_nowait("order", body, source="till1", dedupe_key=f"order-{number}")
            self._orders.append((pending_put, body))

    def get_sent_orders(self) -> list[tuple[str, bytes]]:
        """Return the id and body of each order, waiting for any that is unconfirmed."""
        return [(pending_put.result(), body) for pending_put, body in self._orders]


def run_demo(order_count: int) -> None:
    """Publish `order_count` orders across a crash. Raises `QmgrError` unless each arrives once and in order."""
    with open_cluster() as cluster:
        print_step(1, "A head office (HQ) and a shop (SHOP1) start, as two daemons connected by mutual TLS.")
        write_network(cluster, _NODES.format(port=find_free_port()) + ROUTES)
        hq, shop = cluster.start_nodes("HQ", "SHOP1")
        producer = OrderProducer(shop)

        print_step(2, f"The shop's till publishes {order_count // 4:,} orders, which are routed to erp at HQ.")
        producer.publish_up_to(order_count // 4)
        shop.flush()
        wait_until(lambda: hq.call(ListQueues("erp"))[0].depth == order_count // 4, "the first orders")
        cluster.show_command("-n", "SHOP1", "channel", "list")

        print_step(3, "HQ is killed with kill -9 while more orders are in flight. The till keeps publishing.")
        producer.publish_up_to(order_count // 2)
        cluster.kill_node("HQ")
        shop.flush()
        wait_until(lambda: shop.call(ListChannels(CHANNEL))[0].attempts > 1, "the channel to retry")
        cluster.show_command("-n", "SHOP1", "channel", "list", CHANNEL)

        print_step(4, "The backlog grows on the shop's disk, and its status shows the reason.")
        producer.publish_up_to(order_count)
        shop.flush()
        cluster.show_command("-n", "SHOP1", "status")

        print_step(5, "HQ restarts, and recovers without manual repair.")
        (hq,) = cluster.start_nodes("HQ")
        wait_until(lambda: not shop.call(ListChannels(CHANNEL))[0].pending, "the backlog to drain")
        cluster.show_command("-n", "SHOP1", "channel", "list", CHANNEL)

        print_step(6, "erp processes its inbox, and each order is checked against what the till sent.")
        verify_orders(producer.get_sent_orders(), consume_orders(hq))

        print_step(7, "The shop traces the last order, using the receipt that HQ sent back.")
        key = f"order-{order_count}"
        wait_until(lambda: shop.trace(key)[0].copies[0].remote_status is Status.PROCESSED, "the receipt")
        cluster.show_command("-n", "SHOP1", "trace", key)
    click.echo("\nThe daemons and their directory are removed. To start a network of your own: qmgr init")


def print_step(number: int, text: str) -> None:
    """Print the heading of a step."""
    click.secho(f"{chr(10) if number > 1 else ''}{number}. {text}", bold=True)


def write_network(cluster: Cluster, text: str) -> None:
    """Write the network file `text`, and issue its nodes' certificates."""
    cluster.config_path.write_text(text)
    network = config.load_network(cluster.config_path)
    authority.create_ca(authority.get_ca_directory(network.path))
    for name in network.nodes:
        nodes.issue_node_certificate(network, name)


def consume_orders(hq: Client) -> list[tuple[str, bytes]]:
    """Get and ack all of erp's inbox, and return the id and body of each order."""
    received_orders: list[tuple[str, bytes]] = []
    while messages := hq.get("erp", 5000):
        received_orders += [(message.id, message.body) for message in messages]
        hq.ack(messages)
    return received_orders


def verify_orders(sent_orders: list[tuple[str, bytes]], received_orders: list[tuple[str, bytes]]) -> None:
    """Print the comparison of the two lists. Raises `QmgrError` if they differ."""
    errors = count_delivery_errors(sent_orders, received_orders)
    counts = f"{len(sent_orders):,} sent, {len(received_orders):,} arrived: "
    counts += f"{errors.lost:,} lost, {errors.duplicated:,} duplicated, {errors.out_of_order:,} out of order."
    if any(errors):
        raise QmgrError(f"The demo's check failed, which is a bug in qmgr. {counts}")
    click.secho(f"\n   {counts} Each arrived once and in order.", fg="green", bold=True)
