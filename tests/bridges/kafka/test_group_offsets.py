"""A source whose consumer group is ahead of its store reports every record that it repeats or skips."""

import os
import shutil

import pytest

from qmgr.api.incidents import ListIncidents
from qmgr.bridges.kafka.offsets import CommitRecords, GetCheckpoint, Position
from tests.bridges.kafka.test_bridge import (
    NETWORK_FILE,
    build_numbered_records,
    build_source_table,
    start_node,
    wait_for_bridge_state,
)
from tests.bridges.kafka.test_source_offsets import (
    build_records,
    build_two_node_file,
    consume_numbers,
    get_group_id,
    stop_source,
)
from tests.compatibility.conftest import release_directory  # noqa: F401
from tests.harness import wait_until

pytestmark = pytest.mark.slow


def consume_replayed_flags(node, count, queue="erp"):
    """Consume `count` messages, and return the `replayed` flag of each by its number."""
    return {int(message.body): message.replayed for message in node.consume_messages(queue, count)}


def list_incidents(node):
    return [incident for incident in node.client.call(ListIncidents()) if incident.kind == "source_offsets"]


def wait_for_group_offsets(broker, node, expected_offsets):
    wait_until(lambda: broker.get_group_offsets(get_group_id(node)) == expected_offsets)


def reinstall_node(node):
    node.kill()
    shutil.rmtree(node.data)
    return node.start()


def start_node_with_ten_records(network, broker, topic, extra_settings=""):
    """Start the node HQ of a new network, wait until it has stored and committed records 0 to 9, and return it."""
    hq = start_node(network, build_source_table(broker.address, topic, extra_settings))
    wait_for_bridge_state(hq, "in", "running")
    broker.produce_records(topic, build_numbered_records(0, 10))
    hq.wait_for_depth("erp", 10)
    wait_until(lambda: max(broker.get_group_offsets(get_group_id(hq)).values(), default=0) >= 10)
    return hq


@pytest.mark.parametrize("method", ["restore", "cp", "reinstall"])
def test_records_that_are_read_again_are_marked_and_reported_once(network, broker, method):
    topic = broker.create_unique_topic(2)
    broker.produce_records(topic, build_records(0, 3, partition=0))
    hq = start_node(network, build_source_table(broker.address, topic))
    hq.consume_messages("erp", 3)
    backup_directory = hq.network.directory / "backup"
    if method == "restore":
        hq.run_cli("backup", backup_directory)
    elif method == "cp":
        hq.stop()
        shutil.copytree(hq.data, backup_directory, ignore=shutil.ignore_patterns("*.sock"))
        hq.start()
    broker.produce_records(topic, build_records(3, 5, partition=0) + build_records(100, 4, partition=1))
    assert not any(consume_replayed_flags(hq, 9).values())
    wait_for_group_offsets(broker, hq, {0: 8, 1: 4})
    assert list_incidents(hq) == []
    hq.kill()
    broker.produce_records(topic, build_records(8, 2, partition=0) + build_records(104, 2, partition=1))
    if method == "restore":
        hq.run_cli("restore", backup_directory)
    else:
        shutil.rmtree(hq.data)
    if method == "cp":
        backup_directory.rename(hq.data)

    first_offset = 0 if method == "reinstall" else 3
    expected = dict.fromkeys([*range(first_offset, 8), *range(100, 104)], True) | dict.fromkeys([8, 9, 104, 105], False)
    assert consume_replayed_flags(hq.start(), len(expected)) == expected
    hq.kill()
    broker.produce_records(topic, build_records(10, 1, partition=0))
    assert consume_replayed_flags(hq.start(), 1) == {10: False}
    [incident] = list_incidents(hq)
    assert (incident.subject, incident.lost_count) == ("in", 0)
    assert f"topic {topic} " in incident.text and "skips" not in incident.text
    assert f"reads offsets {first_offset} to 7 of partition 0, offsets 0 to 3 of partition 1 " in incident.text


@pytest.mark.parametrize("loses_store_again", [False, True])
def test_replay_bound_survives_after_group_offset_has_moved_backwards(network, broker, loses_store_again):
    topic = broker.create_unique_topic()
    hq = start_node_with_ten_records(network, broker, topic, 'translator = "translators:stall"')
    stall_file = hq.network.directory / "stall"
    stall_file.touch()
    broker.produce_records(topic, build_numbered_records(10, 2))
    reinstall_node(hq)
    wait_for_group_offsets(broker, hq, {0: 0})
    if loses_store_again:
        reinstall_node(hq)
    else:
        hq.kill()
        hq.start()
    stall_file.unlink()
    assert consume_replayed_flags(hq, 12) == {number: number < 10 for number in range(12)}
    assert len(list_incidents(hq)) == 1


def test_replayed_flag_reaches_another_node_and_the_dead_letter_queue(network, broker):
    topic = broker.create_unique_topic()
    invalid_records = build_records(3, 1, headers={"RecipientCode": b"missing"})
    broker.produce_records(topic, build_numbered_records(0, 3) + invalid_records)
    hq = network(build_two_node_file("HQ", "SHOP") + build_source_table(broker.address, topic))["HQ"].start()
    wait_for_group_offsets(broker, hq, {0: 4})
    hq.kill()
    broker.produce_records(topic, build_numbered_records(4, 1))
    reinstall_node(hq)
    assert consume_replayed_flags(hq.network["SHOP"].start(), 4) == {0: True, 1: True, 2: True, 4: False}
    assert consume_replayed_flags(hq, 1, "DEAD") == {3: True}


def test_network_with_other_node_names_reads_the_whole_topic_and_ignores_later_commits(network, broker):
    topic = broker.create_unique_topic()
    hq = start_node_with_ten_records(network, broker, topic)
    hq.stop()
    broker.produce_records(topic, build_numbered_records(10, 2))
    staging_node = network(NETWORK_FILE.replace("HQ", "STAGING") + build_source_table(broker.address, topic))[
        "STAGING"
    ].start()
    assert consume_replayed_flags(staging_node, 12) == {number: number < 10 for number in range(12)}
    [incident] = list_incidents(staging_node)
    assert "a node named HQ" in incident.text and "skips" not in incident.text
    staging_node.stop()
    wait_for_group_offsets(broker, hq, {0: 12})
    assert consume_replayed_flags(hq.start(), 12) == dict.fromkeys(range(12), False)
    assert list_incidents(hq) == []


def test_network_with_the_same_node_name_reports_skipped_range_and_renaming_reads_it(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(100, 5))
    hq = start_node(network, build_source_table(broker.address, topic, 'auto_offset_reset = "latest"'))
    wait_for_group_offsets(broker, hq, {0: 5})
    hq.stop()
    broker.produce_records(topic, build_numbered_records(105, 1))
    table = build_source_table(broker.address, topic)
    second_hq = start_node(network, table)
    assert consume_numbers(second_hq, 1) == [105]
    [incident] = list_incidents(second_hq)
    assert "skips offsets 0 to 4 of partition 0" in incident.text and "rename the source" in incident.text
    second_hq.network.write(NETWORK_FILE + table.replace("sources.in", "sources.renamed"))
    second_hq.reload()
    assert list(consume_replayed_flags(second_hq, 6)) == list(range(100, 106))


@pytest.mark.parametrize(("has_seen_source", "is_node_removed"), [(True, True), (False, False), (False, True)], ids=str)
def test_move_is_reported_unless_the_new_node_has_seen_the_source(network, broker, has_seen_source, is_node_removed):
    topic = broker.create_unique_topic()
    table = build_source_table(broker.address, topic)
    broker.produce_records(topic, build_numbered_records(0, 10))
    net = network(build_two_node_file("HQ", "HQ") + table)
    if has_seen_source:
        net["SHOP"].start().stop()
    wait_for_group_offsets(broker, net["HQ"].start(), {0: 10})
    net["HQ"].stop()
    broker.produce_records(topic, build_numbered_records(10, 2))
    text = build_two_node_file("SHOP", "SHOP")
    net.write((text.replace('HQ.address = "<HQ>", ', "") if is_node_removed else text) + table)
    shop = net["SHOP"].start()

    first_offset = 0 if is_node_removed and not has_seen_source else 10
    expected = {number: number < 10 for number in range(first_offset, 12)}
    assert consume_replayed_flags(shop, len(expected)) == expected
    if has_seen_source:
        assert list_incidents(shop) == []
    else:
        [incident] = list_incidents(shop)
        assert f"{'reads' if is_node_removed else 'skips'} offsets 0 to 9 of partition 0" in incident.text


def test_offsets_of_unknown_software_are_reported_at_first_start_and_ignored_later(network, broker):
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 10))
    broker.delete_records(topic, 0, 2)
    hq = network(NETWORK_FILE + build_source_table(broker.address, topic))["HQ"]
    broker.set_group_offset(get_group_id(hq), topic, 6)
    assert consume_numbers(hq.start(), 4) == [6, 7, 8, 9]
    stop_source(hq)
    broker.produce_records(topic, build_numbered_records(10, 2))
    broker.set_group_offset(get_group_id(hq), topic, 12)
    hq.run_cli("kafka", "start", "in")
    assert consume_replayed_flags(hq, 2) == {10: False, 11: False}
    [incident] = list_incidents(hq)
    assert "other software" in incident.text and "skips offsets 2 to 5 of partition 0" in incident.text


def test_upgraded_node_continues_at_its_group_offsets_with_no_incident(network, broker, release_directory):  # noqa: F811
    topic = broker.create_unique_topic()
    broker.produce_records(topic, build_numbered_records(0, 10))
    # That release joins the group, whose offsets cannot be set until the member's session has timed out.
    hq = network(NETWORK_FILE + build_source_table(broker.address, topic, "settings.session.timeout.ms = 6000"))["HQ"]
    python_path = f"{release_directory}{os.pathsep}{release_directory / 'channels'}"
    hq.launch(cwd=release_directory, env=os.environ | {"PYTHONPATH": python_path}).wait_until_up()
    wait_for_group_offsets(broker, hq, {0: 10})
    hq.stop()
    # Simulate a crash of that release before it committed its last records. Their dedupe keys must still match.
    broker.set_group_offset(get_group_id(hq), topic, 6)
    broker.produce_records(topic, build_numbered_records(10, 2))
    assert consume_replayed_flags(hq.start(), 12) == dict.fromkeys(range(12), False)
    assert consume_numbers(hq, 0) == []
    assert hq.client.call(GetCheckpoint(get_group_id(hq))).state.first_offsets == {0: 6}
    assert hq.client.call(ListIncidents()) == []


def test_commit_from_before_a_truncation_marks_nothing(network, broker):
    topic = broker.create_unique_topic()
    hq = start_node_with_ten_records(network, broker, topic)
    hq.consume_messages("erp", 10)
    stop_source(hq)
    group_id = get_group_id(hq)
    checkpoint = hq.client.call(GetCheckpoint(group_id))
    # The request of a reader that finds the log truncated, and is killed before its next commit to the group.
    rewind_request = CommitRecords(group_id, checkpoint.state.topic_id, checkpoint.positions, {0: Position(9)}, [], [])
    assert hq.client.call(rewind_request)
    broker.produce_records(topic, build_numbered_records(10, 1))
    hq.run_cli("kafka", "start", "in")
    assert consume_replayed_flags(hq, 1) == {10: False}
    assert list_incidents(hq) == []
