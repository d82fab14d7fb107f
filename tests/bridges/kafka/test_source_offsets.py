"""A source reads each record once or reports it as lost, whatever happens to the topic or to the node's store."""

import shutil
import time

import pytest

from qmgr import config
from qmgr.api.incidents import ListIncidents
from qmgr.api.operating import ListMessages
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.kafka.identifiers import compute_group_id
from qmgr.bridges.kafka.offsets import CommitRecords, GetCheckpoint, Position
from tests.bridges.kafka.test_bridge import (
    NETWORK_FILE,
    build_destination_table,
    build_numbered_records,
    build_source_table,
    get_bridge,
    start_node,
    wait_for_bridge_state,
)
from tests.harness import wait_until

pytestmark = pytest.mark.slow

TIMESTAMP = int(time.time() * 1000)


def get_group_id(node):
    assignment = list_assignments(config.load_network(node.network.path), node.name)[0]
    return compute_group_id(assignment.endpoint, assignment.system)


def get_stored_offsets(node):
    checkpoint = node.client.call(GetCheckpoint(get_group_id(node)))
    return {partition: position.offset for partition, position in checkpoint.positions.items()}


def list_gaps(node):
    return [incident for incident in node.client.call(ListIncidents()) if incident.kind == "source_gap"]


def consume_numbers(node, count, queue="erp"):
    """Consume `count` messages, and check that the source has no more to deliver."""
    numbers = [int(message.body) for message in node.consume_messages(queue, count)]
    wait_until(lambda: get_bridge(node, "in").lag == 0, lambda: get_bridge(node, "in"))
    assert node.get_queue(queue).depth == 0
    return numbers


def build_records(first_number, count, **fields):
    return [record | fields for record in build_numbered_records(first_number, count)]


def build_two_node_file(source_node, destination_node):
    return f"""insecure = true
nodes = {{ HQ.address = "<HQ>", SHOP.address = "<SHOP>" }}
systems = {{ web.node = "{source_node}", erp.node = "{destination_node}" }}
classes.order = {{}}
routes = [{{ class = "order", source = "web", destination = "erp" }}]
"""


def stop_source(node):
    node.run_cli("kafka", "stop", "in")
    wait_for_bridge_state(node, "in", "stopped")


@pytest.mark.parametrize("is_running", [True, False])
def test_recreated_topic_is_read_from_its_start(network, broker, is_running):
    # The new topic's first 100 records equal the old one's in offset, timestamp and value.
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_records(0, 100, timestamp=TIMESTAMP))
    hq = start_node(network, build_source_table(broker.address, topic))
    assert consume_numbers(hq, 100) == list(range(100))
    if not is_running:
        hq.stop()
    broker.recreate_topic(topic)
    broker.produce_records(topic, build_records(0, 150, timestamp=TIMESTAMP))
    if not is_running:
        hq.start()
    assert consume_numbers(hq, 150) == list(range(150))
    [gap] = list_gaps(hq)
    assert (gap.subject, gap.lost_count) == ("in", 0)
    assert f"{topic} was recreated" in gap.text and "offset 100 of partition 0" in gap.text


def test_deleted_records_are_reported_once_and_incident_survives_restart(network, broker):
    topic = broker.create_unique_topic(2)
    broker.produce_records(topic, build_records(0, 10, partition=0))
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 10)
    stop_source(hq)
    broker.produce_records(topic, build_records(10, 30, partition=0) + build_records(100, 7, partition=1))
    broker.delete_records(topic, 0, 35)
    broker.delete_records(topic, 1, 7)
    hq.run_cli("kafka", "start", "in")
    assert consume_numbers(hq, 5) == list(range(35, 40))
    wait_until(lambda: get_stored_offsets(hq) == {0: 40, 1: 7})
    hq.kill()
    hq.start()
    broker.produce_records(topic, build_records(107, 1, partition=1))
    assert consume_numbers(hq, 1) == [107]
    small_gap, large_gap = sorted(list_gaps(hq), key=lambda gap: gap.lost_count)
    assert (small_gap.lost_count, large_gap.lost_count) == (7, 25)
    assert f"offsets 0 to 6 of topic {topic}, partition 1" in small_gap.text
    assert f"offsets 10 to 34 of topic {topic}, partition 0" in large_gap.text
    assert any("offsets 10 to 34" in str(problem) for problem in hq.get_status().problems)


def test_transaction_markers_and_records_deleted_before_first_start_report_no_gap(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 5))
    broker.delete_records(topic, 0, 5)
    for first_number in (5, 8):
        broker.produce_records(topic, build_numbered_records(first_number, 3), transaction=True)
    hq = start_node(network, build_source_table(broker.address, topic))
    assert consume_numbers(hq, 6) == list(range(5, 11))
    wait_until(lambda: get_stored_offsets(hq) == {0: 13})
    hq.stop()
    broker.delete_records(topic, 0, 13)
    broker.produce_records(topic, build_numbered_records(11, 1))
    assert consume_numbers(hq.start(), 1) == [11]
    assert list_gaps(hq) == []


def test_compaction_reports_no_gap(network, broker):
    settings = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    topic = broker.create_unique_topic(**settings)
    broker.produce_records(topic, build_records(0, 1, key=b"price", timestamp=TIMESTAMP))
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 1)
    hq.stop()
    # A later timestamp rolls the segment, and only closed segments are compacted.
    broker.produce_records(topic, build_records(1, 50, key=b"price", timestamp=TIMESTAMP + 10))
    broker.produce_records(topic, build_records(51, 1, key=b"other", timestamp=TIMESTAMP + 20))
    wait_until(lambda: f"cleaned log {topic}-0" in (broker.directory / "broker.log").read_text())
    assert consume_numbers(hq.start(), 2) == [50, 51]
    assert list_gaps(hq) == []


def test_truncated_log_is_reported_and_read_from_divergence_offset(network, broker):
    topic = broker.create_unique_topic()
    segment = broker.directory / "topics" / f"{topic}-0" / f"{0:020}.log"
    broker.produce_records(topic, build_records(0, 10, timestamp=TIMESTAMP))
    surviving_size = segment.stat().st_size
    broker.produce_records(topic, build_records(10, 10, timestamp=TIMESTAMP))
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 20)
    hq.stop()
    broker.run_action("kill")
    try:
        with segment.open("r+b") as file:
            file.truncate(surviving_size)
    finally:
        broker.run_action("start")
    # The log grows past the stored offset again, and the dedupe keys of offsets 10 to 19 conflict.
    broker.produce_records(topic, build_records(100, 15, timestamp=TIMESTAMP))
    assert consume_numbers(hq.start(), 15) == list(range(100, 115))
    [gap] = list_gaps(hq)
    assert f"truncated topic {topic}, partition 0 below offset 20" in gap.text
    assert "continues at offset 10." in gap.text


@pytest.mark.parametrize("backup_has_offsets", [True, False])
def test_restored_node_rereads_lost_records(network, broker, backup_has_offsets):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 10))
    table = build_source_table(broker.address, topic)
    hq = start_node(network, table if backup_has_offsets else "")
    if backup_has_offsets:
        hq.wait_for_depth("erp", 10)
    hq.stop()
    backup = shutil.copytree(hq.data, hq.network.directory / "backup", ignore=shutil.ignore_patterns("*.sock"))
    hq.network.write(NETWORK_FILE + table)
    broker.produce_records(topic, build_numbered_records(10, 20))
    hq.start().wait_for_depth("erp", 30)
    wait_until(lambda: broker.get_group_offsets(get_group_id(hq)) == {0: 30})
    hq.kill()
    shutil.rmtree(hq.data)
    backup.rename(hq.data)
    assert consume_numbers(hq.start(), 30) == list(range(30))


def test_destination_node_deduplicates_records_from_reinstalled_source(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 10))
    hq, managed_node = network(build_two_node_file("HQ", "SHOP") + build_source_table(broker.address, topic)).start(
        "HQ", "SHOP"
    )
    managed_node.consume_messages("erp", 10)
    hq.stop()
    shutil.rmtree(hq.data)
    broker.produce_records(topic, build_numbered_records(10, 2))
    hq.start()
    assert [int(message.body) for message in managed_node.consume_messages("erp", 2)] == [10, 11]
    assert managed_node.get_queue("erp").depth == 0


def test_system_that_moves_to_another_node_and_back_reads_each_record_once(network, broker):
    topic = broker.create_unique_topic()

    table = build_source_table(broker.address, topic)
    net = network(build_two_node_file("HQ", "HQ") + table)
    for index, node_name in enumerate(["HQ", "SHOP", "HQ"]):
        net.write(build_two_node_file(node_name, node_name) + table)
        nodes = net.start("HQ", "SHOP")
        broker.produce_records(topic, build_numbered_records(10 * index, 10))
        assert consume_numbers(net[node_name], 10) == list(range(10 * index, 10 * index + 10))
        for node in nodes:
            assert node.client.call(ListIncidents()) == []
            node.stop()


def test_commit_with_a_stale_position_or_topic_id_is_rejected(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 3))
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 3)
    group_id = get_group_id(hq)
    checkpoint = hq.client.call(GetCheckpoint(group_id))
    for topic_id, expected in [(checkpoint.state.topic_id, {0: Position(0)}), ("other", checkpoint.positions)]:
        assert not hq.client.call(CommitRecords(group_id, topic_id, expected, {0: Position(99)}, puts=[], gaps=[]))
    assert get_stored_offsets(hq) == {0: 3}


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_new_partition_is_read_within_30_seconds_and_committed_to_group(network, broker, protocol):
    topic = broker.create_unique_topic()
    settings = f'consumers = 2\nauto_offset_reset = "latest"\nsettings.group.protocol = "{protocol}"'
    hq = start_node(network, build_source_table(broker.address, topic, settings))
    wait_for_bridge_state(hq, "in", "running")
    broker.produce_records(topic, build_numbered_records(0, 2))
    hq.consume_messages("erp", 2)
    started_at = time.monotonic()
    broker.add_partitions(topic, 3)
    broker.produce_records(topic, build_records(2, 3, partition=2))
    assert consume_numbers(hq, 3) == [2, 3, 4]
    assert time.monotonic() - started_at < 30
    wait_until(lambda: broker.get_group_offsets(get_group_id(hq)) == {0: 2, 1: 0, 2: 3})
    assert list_gaps(hq) == []


def test_null_and_empty_values_stay_distinct_in_both_directions(network, broker):
    inbound_topic, outbound_topic = broker.create_unique_topic(), broker.create_unique_topic()
    values = [None, b"", b"text"]
    records = [{"key": b"price", "value": value, "headers": {"Kafka.Tombstone": b"1"}} for value in values]
    broker.produce_records(inbound_topic, records)
    hq = start_node(
        network,
        build_source_table(broker.address, inbound_topic),
        build_destination_table(broker.address, outbound_topic),
    )
    messages = [hq.consume_messages("crm", 1)[0] for _ in values]
    assert [(message.body, message.headers.get("Kafka.Tombstone")) for message in messages] == [
        (b"", True),
        (b"", None),
        (b"text", None),
    ]
    hq.client.put("erp", b"", headers={"Kafka.Tombstone": "false"})
    invalid_ids = {
        hq.client.put("erp", b"body", headers={"Kafka.Tombstone": True}),
        hq.client.put("erp", b"", headers={"Kafka.Tombstone": "perhaps"}),
    }
    hq.wait_for_depth("erp", 0)
    written_records = broker.read_records(outbound_topic)
    assert [record.value() for record in written_records if record.key()] == values
    assert [record.value() for record in written_records if not record.key()] == [b""]
    assert not any("Kafka.Tombstone" in dict(record.headers()) for record in written_records)
    failed_messages = hq.client.call(ListMessages("erp", "error")).messages
    assert {message.id for message in failed_messages} == invalid_ids
    assert all("Kafka.Tombstone" in message.reason for message in failed_messages)
