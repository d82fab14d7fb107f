"""The steps of `qmgr demo --ha`, and their narration."""

import json
import shutil
import time
from contextlib import suppress
from typing import Final

import click

from qmgr.api.operating import ListChannels, ListQueues
from qmgr.demo.cluster import Cluster, find_free_port, open_cluster, wait_until
from qmgr.demo.scenario import (
    CHANNEL,
    ROUTES,
    OrderProducer,
    consume_orders,
    print_step,
    verify_orders,
    write_network,
)
from qmgr.errors import ConfigError, QmgrError

_INSTANCES: Final = ("a", "b")
_NODES: Final = """\
[nodes.HQ]
address = ["127.0.0.1:{0}", "127.0.0.1:{1}"]
[nodes.HQ.ha]
postgres = {{ file = "postgres.dsn" }}
[nodes.HQ.ha.instances.a]
listen = "127.0.0.1:{0}"
data = "var/HQ-a"
[nodes.HQ.ha.instances.b]
listen = "127.0.0.1:{1}"
data = "var/HQ-b"
[nodes.SHOP1]
"""


def run_failover_demo(order_count: int) -> None:
    """Publish `order_count` orders across a failover. Raises `QmgrError` unless each arrives once and in order."""
    with open_cluster() as cluster:
        _start_postgres(cluster)
        print_step(1, "PostgreSQL, a shop (SHOP1) and two instances of a head office (HQ) start. One is a standby.")
        write_network(cluster, _NODES.format(find_free_port(), find_free_port()) + ROUTES)
        for instance in _INSTANCES:
            cluster.launch_daemon("HQ", instance)
        (shop,) = cluster.start_nodes("SHOP1")
        first_instance, hq = cluster.connect_to_active("HQ", _INSTANCES)
        (second_instance,) = set(_INSTANCES) - {first_instance}
        _show_instances(cluster, first_instance)
        producer = OrderProducer(shop)

        print_step(
            2, f"The shop's till publishes {order_count // 2:,} orders. They leave its disk once HQ confirms them."
        )
        producer.publish_up_to(order_count // 2)
        shop.flush()
        wait_until(lambda: not shop.call(ListChannels(CHANNEL))[0].pending, "the first orders")
        cluster.show_command("-n", "HQ", "--instance", first_instance, "queue", "list", "erp")

        print_step(
            3, f"More orders are in flight. The instance {first_instance} gets kill -9, and its disk is deleted."
        )
        producer.publish_up_to(order_count * 3 // 4)
        wait_until(lambda: hq.call(ListQueues("erp"))[0].depth > order_count // 2, "more orders")
        cluster.kill_node("HQ", first_instance)
        killed_at = time.monotonic()
        shutil.rmtree(cluster.get_data_directory("HQ", first_instance))
        producer.publish_up_to(order_count)
        _, hq = cluster.connect_to_active("HQ", [second_instance])

        elapsed_seconds = time.monotonic() - killed_at
        print_step(
            4, f"The instance {second_instance} is active after {elapsed_seconds:.1f}s, and the shop reconnects."
        )
        shop.flush()
        wait_until(lambda: not shop.call(ListChannels(CHANNEL))[0].pending, "the backlog to drain")
        cluster.show_command("-n", "SHOP1", "channel", "list", CHANNEL)

        print_step(5, f"The instance {first_instance} starts with an empty disk, and becomes the standby by itself.")
        cluster.launch_daemon("HQ", first_instance)
        _show_instances(cluster, first_instance)

        print_step(6, "erp processes its inbox, and each order is checked against what the till sent.")
        verify_orders(producer.get_sent_orders(), consume_orders(hq))
    click.echo("\nPostgreSQL, the daemons and their directories are removed.")


def _start_postgres(cluster: Cluster) -> None:
    try:
        from qmgr.demo.postgres import TemporaryPostgres
    except ImportError as error:
        raise ConfigError(
            f'--ha needs the extra `ha` ({error}). In the source directory, run: pip install ".[ha]"'
        ) from None
    postgres = TemporaryPostgres(find_free_port())
    cluster.cleanup.callback(postgres.close)
    (cluster.directory / "postgres.dsn").write_text(postgres.start().get_connection_string())


def _show_instances(cluster: Cluster, instance: str) -> None:
    """Print `ha status` once there is an active instance and a standby that follows it."""
    arguments = "-n", "HQ", "--instance", instance, "ha", "status"

    def has_standby() -> bool:
        with suppress(QmgrError):
            instances = json.loads(cluster.run_command(*arguments, "--json"))
            return {info["role"] for info in instances if info["lag"] is not None} == {"active", "standby"}
        return False

    wait_until(has_standby, "the standby")
    cluster.show_command(*arguments)
