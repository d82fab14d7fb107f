"""What a node knows besides its messages survives a failover, its bridges move with it, and its database is bounded."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pika
import psycopg
import pytest

from qmgr.api.tokens import CreateToken, Scope
from qmgr.ha.service import MIN_LOG_BYTES
from qmgr.tls import files
from tests.bridges.kafka.broker import run_kafka_broker
from tests.ha.checked_traffic import INSECURE_NETWORK, assert_no_loss_reported, fill_log
from tests.harness.ha import create_database
from tests.harness.ha_faults import HA_NETWORK, INSTANCE_NAMES, FailoverCluster
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
LIVE_SIZES_QUERY = f"""SELECT (SELECT coalesce(sum(length(payload)), 0) < {MIN_LOG_BYTES} FROM qmgr_log),
    (SELECT count(*) FROM qmgr_snapshots)"""
KAFKA_TABLES = """
[systems]
web = {{ node = "HQ" }}
erp = {{ node = "HQ" }}
[classes.order]
[[routes]]
class = "order"
source = "web"
destination = "erp"
[kafka.sources.in]
brokers = ["{address}"]
topic = "{input_topic}"
system = "web"
class = "order"
[kafka.destinations.out]
brokers = ["{address}"]
topic = "{output_topic}"
system = "erp"
"""


@pytest.fixture
def create_cluster(network, postgres):
    with ExitStack() as exit_stack:
        yield lambda text: exit_stack.enter_context(
            closing(FailoverCluster(network(text), [postgres], create_database(postgres)))
        )


def open_amqp_connection(instance, token):
    address = instance.network.get_address(f"clients_{instance.instance_name}")
    return pika.BlockingConnection(pika.URLParameters(f"amqp://{token.name}:{token.token}@{address}/?heartbeat=0"))


def list_child_commands(instance):
    commands = []
    for children_file in Path(f"/proc/{instance.process.pid}/task").glob("*/children"):
        with suppress(OSError):
            commands += [Path(f"/proc/{pid}/cmdline").read_text() for pid in children_file.read_text().split()]
    return commands


def test_declared_objects_survive_a_failover_and_exclusive_queues_do_not(create_cluster):
    cluster = create_cluster(INSECURE_NETWORK)
    active, standby = cluster.start(*INSTANCE_NAMES)
    token = active.client.call(CreateToken("app", Scope.OPERATE))
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        open_amqp_connection(standby, token)
    channel = open_amqp_connection(active, token).channel()
    channel.confirm_delivery()
    channel.exchange_declare("events", "topic", durable=True)
    channel.queue_declare("audit", durable=True)
    channel.queue_bind("audit", "events", "order.*")
    channel.queue_declare("deleted", durable=True)
    channel.queue_delete("deleted")
    channel.queue_declare("private", exclusive=True)
    channel.basic_publish("events", "order.new", b"before", mandatory=True)
    channel.basic_get("audit")

    cluster.kill_active_and_delete_disk(active)
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        channel.queue_declare("audit", passive=True)
    with open_amqp_connection(cluster.wait_for_active(), token) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("events", "order.new", b"after", mandatory=True)
        assert [channel.basic_get("audit", auto_ack=True)[2] for _ in range(3)] == [b"before", b"after", None]
        for queue in "deleted", "private":
            with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="404"):
                connection.channel().queue_declare(queue, passive=True)


def test_revoked_certificate_stays_revoked_on_an_instance_that_lacks_the_list(create_cluster):
    cluster = create_cluster(HA_NETWORK)
    network = cluster.network
    network.issue_certificates()
    active, standby = cluster.start(*INSTANCE_NAMES)
    active.run_cli("tls", "revoke", "SHOP1")
    active.reload()
    # Neither the standby's machine nor the shop has received the list.
    for path in network.directory.rglob(files.REVOCATIONS):
        path.unlink()
    active.kill()
    assert cluster.wait_for_active(excluded=active) is standby
    shop = network["SHOP1"].start()
    shop.client.put("ORDERS@HQ", b"from a stolen disk")
    wait_until(lambda: "was revoked on" in shop.get_channel("SHOP1.TO.HQ").reason, lambda: shop.get_status().problems)
    assert standby.get_queue("ORDERS").depth == 0


def test_database_stays_bounded_while_the_standby_is_frozen(create_cluster):
    """Each cycle writes more than `MIN_LOG_BYTES`, so without trimming the database would grow by that each time."""
    cluster = create_cluster(INSECURE_NETWORK)
    active, standby = cluster.start(*INSTANCE_NAMES)

    def execute(statement):
        with psycopg.connect(cluster.connection_string, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    with standby.freeze_process():
        for _ in range(3):
            fill_log(active)
            wait_until(lambda: execute(LIVE_SIZES_QUERY) == [(True, 1)], cluster.describe)
            execute("VACUUM")
        message_id = active.client.put("LOCAL", b"last")
    assert execute("SELECT pg_database_size(current_database())")[0][0] < 2.5 * MIN_LOG_BYTES
    cluster.wait_for_standby(standby)
    active.stop()
    assert [message.id for message in cluster.wait_for_active(excluded=active).client.get("LOCAL", 9)] == [message_id]


def test_kafka_bridges_run_only_on_the_active_instance_and_continue_after_a_failover(create_cluster, tmp_path):
    with run_kafka_broker(tmp_path / "kafka") as broker:
        topics = {"input_topic": broker.create_unique_topic(), "output_topic": broker.create_unique_topic()}
        cluster = create_cluster(INSECURE_NETWORK + KAFKA_TABLES.format(address=broker.address, **topics))
        active, standby = cluster.start(*INSTANCE_NAMES)
        values = [b"%d" % number for number in range(300)]

        def send_values(start, end):
            broker.produce_records(topics["input_topic"], [{"value": value} for value in values[start:end]])

        def wait_for_value(index):
            def read_values():
                return [record.value() for record in broker.read_records(topics["output_topic"])]

            return wait_until(lambda: values[index] in (output := read_values()) and output, cluster.describe, 90)

        send_values(0, 100)
        wait_for_value(0)
        assert any("kafka" in command for command in list_child_commands(active))
        assert list_child_commands(standby) == []
        with active.partition_from_database():
            send_values(100, 200)
            assert cluster.wait_for_active(excluded=active) is standby
            wait_until(lambda: active.read_log_events("lease lost") and not list_child_commands(active))
        send_values(200, 300)
        assert wait_for_value(299) == values
        assert_no_loss_reported(standby)
