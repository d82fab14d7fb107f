"""Kafka sources and destinations, against a real broker."""

import json
import os
import shlex
import time
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

import qmgr
from qmgr import config
from qmgr.api.bridges import ListBridges
from qmgr.api.operating import ListMessages
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.kafka.identifiers import compute_group_id
from tests.bridges.kafka.broker import run_kafka_broker
from tests.harness import wait_until
from tests.harness.nodes import Network
from tests.harness.pages import read_blocks

NETWORK_FILE = """insecure = true
[nodes.HQ]
max_message_size = "2MiB"
[systems.web]
node = "HQ"
[systems.erp]
node = "HQ"
groups = ["offices"]
[systems.crm]
node = "HQ"
groups = ["offices"]
[classes.order]
[[routes]]
class = "order"
source = "web"
destination = "offices"
"""

TRANSLATORS = """
import os, time

def stall(headers):
    while os.path.exists("stall"):
        time.sleep(0.05)

def stamp(headers):
    if "explode" in headers:
        raise ValueError("no such shop")
    headers["seen"] = True
    if "shop" in headers:
        headers["RecipientCode"] = headers.pop("shop").decode()
"""


def build_source_table(address, topic, extra_settings="", system="web"):
    table = f'brokers = ["{address}"]\ntopic = "{topic}"\nsystem = "{system}"\nclass = "order"'
    return f"[kafka.sources.in]\n{table}\n{extra_settings}\n"


def build_destination_table(address, topic, extra_settings=""):
    return f'[kafka.destinations.out]\nbrokers = ["{address}"]\ntopic = "{topic}"\nsystem = "erp"\n{extra_settings}\n'


def start_node(network, *tables):
    net = network(NETWORK_FILE + "".join(tables))
    (net.directory / "translators.py").write_text(TRANSLATORS)
    return net["HQ"].start()


def get_bridge(node, name):
    return node.client.call(ListBridges(name))[0]


def wait_for_bridge_state(node, name, state, expected_text=""):
    def has_expected_state():
        info = get_bridge(node, name)
        return info.state == state and expected_text in info.reason

    wait_until(has_expected_state, lambda: get_bridge(node, name), 90)


def build_numbered_records(first_number, count, keys=0):
    return [
        {"value": b"%d" % number, "key": b"k%d" % (number % keys) if keys else None}
        for number in range(first_number, first_number + count)
    ]


@pytest.mark.slow
def test_source_publishes_records_with_headers_and_dead_letters_invalid_ones(network, broker):
    topic = broker.create_unique_topic()
    headers = [("plain", b"\xff"), ("twice", b"1"), ("twice", b"2")]
    records = [
        {"value": b"all", "key": "Заказ".encode(), "headers": headers, "timestamp": 1_700_000_000_000},
        {"value": b"erp", "headers": {"RecipientCode": b"erp"}},
        {"value": b"nobody", "headers": {"RecipientCode": b"missing"}},
        {"value": b"explodes", "headers": {"explode": b""}},
        {"value": b"crm", "key": b"\xff", "headers": {"shop": b"crm"}},
        {"value": None, "key": b"tombstone"},
    ]
    broker.produce_records(topic, records)
    hq = start_node(network, build_source_table(broker.address, topic, 'translator = "translators:stamp"'))
    erp_messages, crm_messages, dead_letters = (
        hq.consume_messages("erp", 3),
        hq.consume_messages("crm", 3),
        hq.consume_messages("DEAD", 2),
    )
    assert [[message.body for message in inbox] for inbox in (erp_messages, crm_messages)] == [
        [b"all", b"erp", b""],
        [b"all", b"crm", b""],
    ]
    assert (erp_messages[0].key, erp_messages[0].source, erp_messages[0].message_class) == ("Заказ", "web", "order")
    assert erp_messages[0].headers == {
        "plain": b"\xff",
        "twice": [b"1", b"2"],
        "seen": True,
        "Kafka.Topic": topic,
        "Kafka.Key": "Заказ",
        "Kafka.Offset": 0,
        "Kafka.Partition": 0,
        "Kafka.Timestamp": 1_700_000_000_000,
    }
    assert (erp_messages[1].headers["RecipientCode"], crm_messages[1].headers["Kafka.Key"]) == ("erp", b"\xff")
    assert erp_messages[2].headers["Kafka.Tombstone"] is True
    assert crm_messages[1].key and erp_messages[1].key is None
    assert [message.body for message in dead_letters] == [b"nobody", b"explodes"]
    assert "missing" in dead_letters[0].headers["Kafka.Error"]
    assert "no such shop" in dead_letters[1].headers["Kafka.Error"]
    wait_until(lambda: get_bridge(hq, "in").lag == 0)
    assert ["in", "source", "running"] in [line.split()[:3] for line in hq.run_cli("kafka", "list").stdout.splitlines()]


@pytest.mark.slow
def test_destination_converts_headers_by_type_and_fails_only_oversized_record(network, broker):
    topic = broker.create_unique_topic(**{"max.message.bytes": "100000"})
    hq = start_node(network, build_destination_table(broker.address, topic, 'translator = "translators:stamp"'))
    headers = {
        "no": False,
        "bytes": b"\xff",
        "duration": timedelta(seconds=1.5),
        "moment": datetime(2027, 1, 5, 9, 30, tzinfo=UTC),
        "day": date(2027, 1, 5),
        "text": "Заказ",
        "number": Decimal("19.90"),
        "list": [1, "я", None, timedelta(seconds=1)],
        "map": {"a": 1.5},
        "none": None,
    }
    typed_id = hq.client.put(
        "erp", b"typed", headers=headers, key="order-17", properties={"content_type": "text/plain"}
    )
    bodies = [bytes(200_000) if number == 40 else b"%d" % number for number in range(100)]
    ids = hq.client.put_many("erp", bodies)
    untranslatable_id = hq.client.put("erp", b"", headers={"explode": 1})
    hq.wait_for_depth("erp", 0)
    typed_record, *other_records = broker.read_records(topic)
    assert (typed_record.key(), typed_record.value()) == (b"order-17", b"typed")
    assert dict(typed_record.headers()) == {
        "no": b"0",
        "seen": b"1",
        "bytes": b"\xff",
        "duration": b"1500",
        "moment": b"2027-01-05T09:30:00+00:00",
        "day": b"2027-01-05",
        "text": "Заказ".encode(),
        "number": b"19.90",
        "list": '[1,"я",null,1000]'.encode(),
        "map": b'{"a":1.5}',
        "qmgr-content-type": b"text/plain",
        "qmgr-id": typed_id.encode(),
    }
    assert sorted(record.value() for record in other_records) == sorted(bodies[:40] + bodies[41:])
    reasons_by_id = {message.id: message.reason for message in hq.client.call(ListMessages("erp", "error")).messages}
    assert reasons_by_id.keys() == {ids[40], untranslatable_id}
    assert "too large" in reasons_by_id[ids[40]]


@pytest.mark.slow
def test_latest_source_skips_existing_records_and_loses_none_while_stopped(network, broker):
    topic = broker.create_unique_topic(2)
    broker.produce_records(topic, build_numbered_records(0, 10))
    hq = start_node(network, build_source_table(broker.address, topic, 'auto_offset_reset = "latest"'))
    wait_for_bridge_state(hq, "in", "running")
    hq.run_cli("kafka", "stop", "in")
    wait_for_bridge_state(hq, "in", "stopped")
    broker.produce_records(topic, build_numbered_records(10, 5))
    hq.stop()
    assert json.loads(hq.start().run_cli("kafka", "list", "--json").stdout)[0]["state"] == "stopped"
    assert "stopped" in hq.run_cli("status", status=None).stdout
    hq.run_cli("kafka", "start", "in")
    assert sorted(int(message.body) for message in hq.consume_messages("erp", 5)) == list(range(10, 15))
    assert hq.get_queue("erp").depth == 0


@pytest.mark.slow
def test_node_or_broker_kill_causes_no_loss_and_no_duplicates(network, broker):
    inbound_topic, outbound_topic, record_count = broker.create_unique_topic(4), broker.create_unique_topic(4), 60_000
    broker.produce_records(inbound_topic, build_numbered_records(0, record_count, keys=2000))
    hq = start_node(
        network,
        build_source_table(broker.address, inbound_topic, "consumers = 2"),
        build_destination_table(broker.address, outbound_topic),
    )
    for depth in (1, record_count // 3):
        wait_until(lambda depth=depth: hq.get_queue("crm").depth >= depth)
        hq.kill()
        hq.start()
    wait_until(lambda: hq.get_queue("crm").depth >= record_count // 2)
    broker.run_action("kill")
    try:
        wait_for_bridge_state(hq, "out", "retrying")
        wait_for_bridge_state(hq, "in", "retrying")
    finally:
        broker.run_action("start")
    broker.produce_records(inbound_topic, build_numbered_records(record_count, 2000, keys=2000))
    received_numbers = [int(message.body) for message in hq.consume_messages("crm", record_count + 2000)]
    wait_until(lambda: hq.get_queue("erp").depth == 0 and get_bridge(hq, "in").lag == 0, hq.get_status, 120)
    assert hq.get_queue("crm").depth == 0
    assert sorted(received_numbers, key=lambda number: number % 2000) == sorted(
        range(record_count + 2000), key=lambda number: number % 2000
    )
    written_numbers = [int(record.value()) for record in broker.read_records(outbound_topic)]
    assert sorted(written_numbers, key=lambda number: number % 2000) == sorted(
        received_numbers, key=lambda number: number % 2000
    )


@pytest.mark.slow
def test_latest_source_reads_later_created_topic_from_start(network, broker):
    hq = start_node(network, build_source_table(broker.address, "later", 'auto_offset_reset = "latest"'))
    wait_for_bridge_state(hq, "in", "retrying", "Unknown topic")
    hq.stop()
    broker.produce_records("later", build_numbered_records(0, 3))
    assert [int(message.body) for message in hq.start().consume_messages("erp", 3)] == [0, 1, 2]


@pytest.mark.slow
def test_source_switches_topic_on_reload(network, broker):
    old_topic, new_topic = broker.create_unique_topic(), broker.create_unique_topic()
    broker.produce_records(old_topic, build_numbered_records(0, 1))
    broker.produce_records(new_topic, build_numbered_records(1, 1))
    hq = start_node(network, build_source_table(broker.address, old_topic))
    assert hq.consume_messages("erp", 1)[0].body == b"0"
    hq.network.write(NETWORK_FILE + build_source_table(broker.address, new_topic))
    hq.reload()
    assert hq.consume_messages("erp", 1)[0].body == b"1"


@pytest.mark.slow
def test_clean_stop_during_transfer_writes_no_duplicates(network, broker):
    topic, record_count = broker.create_unique_topic(), 100_000
    hq = start_node(network, build_destination_table(broker.address, topic))
    hq.client.put_many("erp", [b"%d" % number for number in range(record_count)])
    for remaining_count in (record_count, record_count * 2 // 3, record_count // 3):
        wait_until(lambda remaining_count=remaining_count: hq.get_queue("erp").depth < remaining_count)
        hq.stop()
        hq.start()
    hq.wait_for_depth("erp", 0)
    assert [int(record.value()) for record in broker.read_records(topic)] == list(range(record_count))


@pytest.mark.slow
def test_documented_bridge_example_runs(broker, tmp_path):
    page = {block.mark: block.text for block in read_blocks("docs/how-to/kafka.md")}
    (tmp_path / "translators.py").write_text(page["file: translators.py"])
    broker.produce_records("orders", [{"value": b"two coffees", "headers": {"shop": b"erp"}}])
    with closing(Network(tmp_path, page["file: qmgr.toml"].replace("127.0.0.1:9092", broker.address))) as net:
        hq = net["HQ"].start()
        assert hq.consume_messages("erp", 1)[0].headers["RecipientCode"] == "erp"
        for line in page["run by: tests/bridges/kafka/test_bridge.py"].splitlines():
            hq.run_cli(*shlex.split(line, comments=True)[1:])
        hq.wait_for_depth("web", 0)
    assert [(record.key(), record.value()) for record in broker.read_records("prices")] == [(b"tea", b"2.50")]


@pytest.mark.slow
def test_idle_bridges_detect_broker_outage_and_recovery(network, broker):
    hq = start_node(
        network,
        build_source_table(broker.address, broker.create_unique_topic()),
        build_destination_table(broker.address, broker.create_unique_topic()),
    )

    def wait_for_both_bridges(state):
        for name in ("in", "out"):
            wait_for_bridge_state(hq, name, state)

    wait_for_both_bridges("running")
    broker.run_action("kill")
    try:
        wait_for_both_bridges("retrying")
    finally:
        broker.run_action("start")
    wait_for_both_bridges("running")


@pytest.mark.slow
def test_transaction_marker_does_not_count_as_lag(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 3), transaction=True)
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 3)
    # Within two more status reports, the consumer has fetched the topic's end offset.
    started_at = time.monotonic()
    wait_until(
        lambda: get_bridge(hq, "in").lag == 0 and time.monotonic() > started_at + 1.5, lambda: get_bridge(hq, "in")
    )


@pytest.mark.slow
def test_blocked_translator_sets_state_to_paused(network, broker):
    hq = start_node(
        network,
        build_destination_table(broker.address, broker.create_unique_topic(), 'translator = "translators:stall"'),
    )
    wait_for_bridge_state(hq, "out", "running")
    stall_file = hq.network.directory / "stall"
    stall_file.touch()
    hq.client.put("erp", b"")
    wait_for_bridge_state(hq, "out", "paused", "translator")
    stall_file.unlink()
    wait_for_bridge_state(hq, "out", "running")
    hq.wait_for_depth("erp", 0)


@pytest.mark.slow
def test_small_producer_buffer_does_not_block_and_partitioning_matches_java(network, broker):
    topic, settings = (
        broker.create_unique_topic(7),
        "settings.queue.buffering = { max.messages = 10, max.kbytes = 100 }",
    )
    hq = start_node(network, build_destination_table(broker.address, topic, settings))
    bodies = [bytes(200_000) if number == 40 else b"%d" % number for number in range(100)]
    ids = hq.client.put_many("erp", bodies, headers={"Kafka.Key": "foobar"})
    hq.wait_for_depth("erp", 0)
    records = broker.read_records(topic)
    assert [record.value() for record in records] == bodies[:40] + bodies[41:]
    assert [message.id for message in hq.client.call(ListMessages("erp", "error")).messages] == [ids[40]]
    # Java's murmur2 of "foobar" is -790332482.
    assert {record.partition() for record in records} == {(-790332482 & 0x7FFFFFFF) % 7}


@pytest.mark.slow
def test_sasl_and_tls_pass_through_with_secrets_from_a_file_and_the_environment(network, tmp_path):
    net = network(NETWORK_FILE.replace("insecure = true\n[nodes.HQ]", '[nodes.HQ]\naddress = "<HQ>"'))
    net.issue_certificates()
    tls_directory = net.directory / "tls" / "HQ"
    keystore = tmp_path / "broker.pem"
    keystore.write_text((tls_directory / "node.key").read_text() + (tls_directory / "node.crt").read_text())
    login = 'org.apache.kafka.common.security.plain.PlainLoginModule required username="hq" password="sesame"'
    broker_settings = [
        "listener.security.protocol.map=CLIENTS:SASL_SSL,CONTROLLER:PLAINTEXT",
        *(f"sasl.{name}=PLAIN" for name in ("enabled.mechanisms", "mechanism.inter.broker.protocol")),
        f'listener.name.clients.plain.sasl.jaas.config={login} user_hq="sesame";',
        *(f"ssl.{store}.type=PEM" for store in ("keystore", "truststore")),
        f"ssl.keystore.location={keystore}",
        f"ssl.truststore.location={tls_directory / 'ca.crt'}",
    ]
    settings = """
settings.security.protocol = "SASL_SSL"
settings.ssl.ca.location = "tls/HQ/ca.crt"
settings.sasl = {{ mechanism = "PLAIN", username = "hq", password = {} }}"""
    with run_kafka_broker(tmp_path / "kafka", broker_settings) as broker:
        net.write(
            net.text.replace('destination = "offices"', 'destination = "crm"')
            + build_destination_table(broker.address, "loop", settings.format('{ env = "KAFKA_PASSWORD" }'))
            + build_source_table(broker.address, "loop", settings.format('{ file = "password.txt" }'))
        )
        password_path = net.directory / "password.txt"
        password_path.write_text("mistaken\n")
        hq = net["HQ"].start(env=os.environ | {"KAFKA_PASSWORD": "sesame"})
        sent_id = hq.client.put("erp", b"there and back")
        hq.wait_for_depth("erp", 0)
        wait_for_bridge_state(hq, "in", "retrying", "Authentication failed")
        password_path.write_text("sesame\n")
        hq.reload()
        assert [(message.body, message.headers["qmgr-id"]) for message in hq.consume_messages("crm", 1)] == [
            (b"there and back", sent_id.encode())
        ]
        assert not any(secret in hq.log_path.read_text() for secret in ("sesame", "mistaken"))


@pytest.mark.slow
def test_failing_bridge_reports_reason_and_rate_limits_log(network):
    pytest.importorskip("confluent_kafka")
    secret = 'settings.sasl.password = { file = "password.txt" }'
    hq = start_node(network, build_source_table("<nothing>", "t", secret), build_destination_table("<nothing>", "t"))
    hq.client.put("erp", b"waits")
    wait_for_bridge_state(hq, "in", "retrying", "cannot be read from password.txt")
    wait_for_bridge_state(hq, "out", "retrying", "refused")
    assert get_bridge(hq, "out").lag == 1
    assert {problem.subject for problem in hq.get_status().problems} == {"in", "out"}
    (hq.network.directory / "password.txt").write_text("secret\r\n")
    hq.reload()
    wait_for_bridge_state(hq, "in", "retrying", "refused")
    hq.stop()
    assert len(hq.log_path.read_text().splitlines()) < 15


def test_each_group_member_has_stable_consumer_group_id(tmp_path):
    network = config.parse_network(
        NETWORK_FILE + build_source_table("k:9092", "t", system="offices"), tmp_path / "qmgr.toml"
    )
    assert {
        assignment.name: compute_group_id(assignment.endpoint, assignment.system)
        for assignment in list_assignments(network, "HQ")
    } == {
        "in/erp": "qmgr-7929110a-fdeb-5050-aa57-26f15b024f32",
        "in/crm": "qmgr-e646f8a1-f861-54ea-9969-9bdc3e167dbd",
    }


def test_two_destinations_for_one_inbox_are_rejected(tmp_path):
    second_table = build_destination_table("k:9092", "u").replace(".out]", ".all]").replace('"erp"', '"offices"')
    with pytest.raises(qmgr.ConfigError, match="out already drains the inbox of erp"):
        config.parse_network(
            NETWORK_FILE + build_destination_table("k:9092", "t") + second_table, tmp_path / "qmgr.toml"
        )


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [('"sasl.password" = "x"', "every node"), ("enable.idempotence = false", "sets enable.idempotence itself")],
)
def test_plaintext_secret_and_reserved_setting_are_rejected(tmp_path, setting, expected_text):
    with pytest.raises(qmgr.ConfigError, match=expected_text):
        config.parse_network(
            NETWORK_FILE + build_destination_table("k:9092", "t", f"settings = {{ {setting} }}"), tmp_path / "qmgr.toml"
        )


@pytest.mark.slow
def test_bridges_follow_a_reload_that_changes_max_message_size(network, broker):
    inbound_topic, outbound_topic = (broker.create_unique_topic(**{"max.message.bytes": "4000000"}) for _ in range(2))
    tables = build_source_table(broker.address, inbound_topic) + build_destination_table(broker.address, outbound_topic)
    hq = network(NETWORK_FILE.replace("2MiB", "1KiB") + tables)["HQ"].start()

    def reload_with_limit(limit):
        hq.network.write(NETWORK_FILE.replace("2MiB", limit) + tables)
        hq.reload()
        for name in ("in", "out"):
            wait_for_bridge_state(hq, name, "running")

    reload_with_limit("1KiB")
    reload_with_limit("2MiB")
    broker.produce_records(inbound_topic, [{"value": bytes(2000)}])
    wait_until(lambda: hq.get_queue("crm").depth + hq.get_queue("DEAD").depth)
    assert hq.get_queue("DEAD").depth == 0
    hq.client.put("erp", bytes(2 << 20))
    wait_until(lambda: get_bridge(hq, "out").lag == 0 and len(broker.read_records(outbound_topic)) == 2)
    assert [len(record.value()) for record in broker.read_records(outbound_topic)] == [2000, 2 << 20]
    reload_with_limit("1KiB")
    broker.produce_records(inbound_topic, [{"value": bytes(2000)}])
    [dead_letter] = hq.consume_messages("DEAD", 1)
    assert dead_letter.body == b"" and "max_message_size is 1,024" in dead_letter.headers["Kafka.Error"]
