"""A destination writes each message once for `read_committed` readers, wherever its process dies."""

import os

import pytest

import qmgr
from qmgr import config
from qmgr.api.incidents import ListIncidents
from qmgr.api.operating import ListMessages
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.kafka.identifiers import compute_transactional_id
from qmgr.bridges.kafka.intents import ClaimIntent
from tests.bridges.kafka.test_bridge import NETWORK_FILE, build_destination_table, wait_for_bridge_state
from tests.harness import wait_until
from tests.soak.kafka import run_soak

pytestmark = pytest.mark.slow
#: The bridge imports this as its translator. It kills the process at the step that the file "crash" names.
CRASH_MODULE = """
import os, pathlib
from qmgr.bridges.kafka.destination import Destination
from qmgr.bridges.kafka.transactions import TransactionalWriter

def crash_at(step):
    path = pathlib.Path("crash")
    if path.exists() and path.read_text() == step:
        path.unlink()
        os._exit(1)

def write_records(self, records, token, before_commit, original=TransactionalWriter.write_records):
    def store_intent():
        self._producer.flush()
        crash_at("before the intent")
        before_commit()
        crash_at("before the commit")
    original(self, records, token, store_intent)
    crash_at("before the ack")

def commit_records(self, records, original=Destination._commit_records):
    original(self, records)
    crash_at("after the ack")

TransactionalWriter.write_records, Destination._commit_records = write_records, commit_records

def keep_headers(headers):
    pass
"""
COUNT_MODULE = """
from qmgr.bridges.kafka.transactions import TransactionalWriter

def write_records(self, *args, original=TransactionalWriter.write_records, **options):
    with open("transactions", "a") as file:
        file.write(".")
    original(self, *args, **options)

TransactionalWriter.write_records = write_records

def keep_headers(headers):
    if "surrogate" in headers:
        headers[chr(0xD800)] = 1
"""
#: Added to `COUNT_MODULE`, it gives the response of a cluster that denies DescribeConfigs.
DENY_CONFIGS_MODULE = """
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

def describe_configs(self, resources, **options):
    raise KafkaException(KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))

AdminClient.describe_configs = describe_configs
"""
#: It delays a commit while the file "delay" exists.
DELAY_MODULE = """
import pathlib, time
from qmgr.bridges.kafka.transactions import TransactionalWriter

def commit_transaction(self, token, original=TransactionalWriter._commit_transaction):
    pathlib.Path("committing").touch()
    while pathlib.Path("delay").exists():
        time.sleep(0.01)
    original(self, token)

TransactionalWriter._commit_transaction = commit_transaction

def keep_headers(headers):
    pass
"""
STEPS = ["before the intent", "before the commit", "before the ack", "after the ack"]


@pytest.fixture
def topic(broker):
    return broker.create_unique_topic()


@pytest.fixture
def hq(network, broker, topic):
    net = network(NETWORK_FILE + build_destination_table(broker.address, topic, 'translator = "crashes:keep_headers"'))
    (net.directory / "crashes.py").write_text(CRASH_MODULE)
    return net["HQ"].start()


def put_and_crash(hq, step, bodies, **options):
    crash_file = hq.network.directory / "crash"
    crash_file.write_text(step)
    message_ids = hq.client.put_many("erp", bodies, **options)
    wait_until(lambda: not crash_file.exists(), timeout=90)
    return message_ids


def get_transactional_id(hq):
    return compute_transactional_id(list_assignments(config.load_network(hq.network.path), "HQ")[0])


def test_crash_at_each_step_doubles_and_loses_nothing(hq, broker, topic):
    expected_bodies = []
    for index, step in enumerate(STEPS):
        bodies = [f"{step} {number}".encode() for number in range(300)]
        put_and_crash(hq, step, bodies, key="one key" if index % 2 else None)
        expected_bodies += bodies
        hq.run_cli("kafka", "start", "out")
        hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == expected_bodies
    assert hq.client.call(ListIncidents()) == []


@pytest.mark.parametrize("earlier_bodies", [[], [b"first"]], ids=["first transaction", "later transaction"])
def test_expired_group_offset_is_reported_as_an_incident(hq, broker, topic, earlier_bodies):
    wait_for_bridge_state(hq, "out", "running")
    for body in earlier_bodies:
        hq.client.put("erp", body)
    hq.wait_for_depth("erp", 0)
    translator_path = hq.network.directory / "crashes.py"
    # The next process fails until the file is back, so that it cannot read the offset before its deletion.
    translator_path.unlink()
    (message_id,) = put_and_crash(hq, "before the ack", [b"second"])
    group_id = get_transactional_id(hq)
    wait_until(lambda: not broker.admin.delete_consumer_groups([group_id])[group_id].exception())
    translator_path.write_text(CRASH_MODULE)
    hq.run_cli("kafka", "start", "out")
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [*earlier_bodies, b"second", b"second"]
    (incident,) = hq.client.call(ListIncidents())
    assert incident.kind == "destination_replay" and message_id in incident.text


def test_broker_outage_during_a_commit_is_reported_and_recovered(network, broker, topic):
    net = network(NETWORK_FILE + build_destination_table(broker.address, topic, 'translator = "delays:keep_headers"'))
    (net.directory / "delays.py").write_text(DELAY_MODULE)
    hq = net["HQ"].start()
    hq.client.put("erp", b"first")
    hq.wait_for_depth("erp", 0)
    wait_for_bridge_state(hq, "out", "running")
    (net.directory / "committing").unlink()
    (net.directory / "delay").touch()
    hq.client.put("erp", b"second")
    wait_until((net.directory / "committing").exists)
    broker.run_action("kill")
    try:
        (net.directory / "delay").unlink()
        wait_for_bridge_state(hq, "out", "retrying")
        assert "stopped reporting" not in hq.log_path.read_text()
    finally:
        broker.run_action("start")
    wait_until(lambda: hq.get_queue("erp").depth == 0, hq.get_status, 120)
    assert [record.value() for record in broker.read_records(topic)] == [b"first", b"second"]


def test_crash_before_the_first_commit_is_no_incident(hq, broker, topic):
    put_and_crash(hq, "before the commit", [b"first"])
    hq.run_cli("kafka", "start", "out")
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [b"first"]
    assert hq.client.call(ListIncidents()) == []


def test_first_transaction_lets_the_broker_create_the_topic(network, broker):
    hq = network(NETWORK_FILE + build_destination_table(broker.address, "auto-created"))["HQ"].start()
    hq.client.put("erp", b"first")
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records("auto-created")] == [b"first"]


def test_replaced_process_commits_nothing_more(hq, broker, topic):
    wait_for_bridge_state(hq, "out", "running")
    hq.client.put("erp", b"first")
    hq.wait_for_depth("erp", 0)
    hq.client.call(ClaimIntent(get_transactional_id(hq), owner=1))
    hq.client.put("erp", b"second")
    wait_until(lambda: any("has replaced it" in event["reason"] for event in hq.read_log_events("Kafka destination")))
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [b"first", b"second"]


def test_rejected_records_fail_alone_in_a_run_of_one_key(network, broker):
    topic = broker.create_unique_topic(**{"max.message.bytes": "100000"})
    hq = network(NETWORK_FILE + build_destination_table(broker.address, topic))["HQ"].start()
    bodies = [b"0", bytes(200_000), b"2", b"3", bytes(200_000), b"5"]
    message_ids = hq.client.put_many("erp", bodies, key="one key")
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [b"0", b"2", b"3", b"5"]
    assert [message.id for message in hq.client.call(ListMessages("erp", "error")).messages] == message_ids[1::3]


def start_counting_node(network, broker, topic, *settings, extra_code=""):
    """Start a node whose bridge appends one byte to the file "transactions" for each that it begins."""
    options = "\n".join(['translator = "counts:keep_headers"', *settings])
    net = network(NETWORK_FILE + build_destination_table(broker.address, topic, options))
    (net.directory / "counts.py").write_text(COUNT_MODULE + extra_code)
    return net["HQ"].start()


def test_invalid_records_do_not_take_a_transaction_each(network, broker):
    topic = broker.create_unique_topic(**{"cleanup.policy": "compact"})
    hq = start_counting_node(network, broker, topic, extra_code=DENY_CONFIGS_MODULE)
    # A compacted topic rejects a record without a key.
    keys = [str(number) if number % 3 == 0 else None for number in range(100)]
    hq.client.put_many("erp", [qmgr.Outgoing(b"body", {"key": key}) for key in keys])
    hq.wait_for_depth("erp", 0)
    assert [record.key().decode() for record in broker.read_records(topic)] == list(filter(None, keys))
    assert hq.get_queue("erp").failed == keys.count(None)
    assert (hq.network.directory / "transactions").stat().st_size < keys.count(None) / 2


@pytest.mark.parametrize(("setting", "value"), [("cleanup.policy", "compact"), ("max.message.bytes", "1000")])
def test_batch_of_only_invalid_records_takes_one_transaction(network, broker, setting, value):
    hq = start_counting_node(network, broker, broker.create_unique_topic(**{setting: value}))
    hq.client.put_many("erp", [bytes(2000)] * 100)
    hq.wait_for_depth("erp", 0)
    assert (hq.network.directory / "transactions").stat().st_size == 1
    assert hq.get_queue("erp").failed == 100
    (reason,) = {message.reason for message in hq.client.call(ListMessages("erp", "error")).messages}
    assert f"{setting}={value}" in reason


def test_record_that_fits_after_compression_is_written(network, broker):
    topic = broker.create_unique_topic(**{"max.message.bytes": "1000"})
    hq = start_counting_node(network, broker, topic, 'settings.compression.type = "gzip"')
    hq.client.put_many("erp", [os.urandom(2000), bytes(2000)])
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [bytes(2000)]


def test_stop_during_a_long_bisection_releases_the_messages(network, broker):
    topic = broker.create_unique_topic(**{"cleanup.policy": "compact"})
    hq = start_counting_node(network, broker, topic, extra_code=DENY_CONFIGS_MODULE)
    hq.client.put_many("erp", [b"no key"] * 125)
    wait_until((hq.network.directory / "transactions").exists, timeout=90)
    hq.run_cli("kafka", "stop", "out")
    wait_for_bridge_state(hq, "out", "stopped")
    assert {message.attempt for message in hq.client.get("erp", 125)} == {1}


def test_header_name_that_is_not_unicode_fails_its_message(network, broker, topic):
    hq = start_counting_node(network, broker, topic)
    invalid_id = hq.client.put("erp", b"invalid", headers={"surrogate": True})
    hq.client.put("erp", b"valid")
    hq.wait_for_depth("erp", 0)
    assert [record.value() for record in broker.read_records(topic)] == [b"valid"]
    (message,) = hq.client.call(ListMessages("erp", "error")).messages
    assert message.id == invalid_id and "UnicodeEncodeError" in message.reason


def test_short_soak_copies_a_topic_exactly_once(broker, tmp_path):
    assert run_soak(tmp_path, broker, record_count=6000, round_count=6, seed=1, kills_broker=False)
