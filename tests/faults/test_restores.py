"""A sender, a receiver or a hop restarts from a backup or with an empty store."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

from qmgr.api.incidents import ListIncidents
from qmgr.api.operating import ReplayChannels
from qmgr.maintenance.backup import create_backup
from qmgr.maintenance.restore import restore_store
from qmgr.maintenance.verify import verify_directory
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import FAST_RETRIES, ONE_NODE, TWO_NODES
from tests.harness.stores import assert_store_valid

CHANNEL, ORDERS_DESTINATION = "SHOP1.TO.HQ", "ORDERS@HQ"
NAT_CONFIG = TWO_NODES.replace('address = "<SHOP1>"\n', "")

HOP_CONFIG = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]
[nodes.HUB]
address = "<HUB>"
[nodes.SHOP1]
via = "HUB"
[nodes.SHOP2]
via = "HUB"
"""


def back_up_node(node):
    return Path(create_backup(node.name, node.data, node.network.directory / "var" / "backups").path)


def restore_backup(node):
    node.kill()
    restore_store(node.name, node.data, node.network.directory / "var" / "backups", keep=False)


def reinstall_node(node):
    node.kill()
    shutil.rmtree(node.data)
    node.start()


def deliver_messages(checker, shop, hq, count):
    """Put `count` messages on `shop`, wait until `hq` has confirmed them, and consume them."""
    assert checker.put_messages(shop.client, ORDERS_DESTINATION, count) == "accepted"
    wait_until(lambda: shop.get_channel(CHANNEL).pending == 0)
    checker.drain_queue(hq, "ORDERS")


@pytest.mark.parametrize("method", ["restore", "cp"])
def test_restored_sender_loses_no_new_message_and_duplicates_no_old_one(network, method):
    net, checker = network(TWO_NODES), DeliveryChecker()
    shop, hq = net.start("SHOP1", "HQ")
    deliver_messages(checker, shop, hq, 5)
    hq.kill()
    checker.put_messages(shop.client, ORDERS_DESTINATION, 7)
    if method == "cp":
        shop.kill()
        copy_directory = copy_data_directory(shop.data, net.directory / "var" / "copy")
        shop.start()
    else:
        back_up_node(shop)
    hq.start()
    deliver_messages(checker, shop, hq, 9)
    hq.kill()
    if method == "cp":
        shop.kill()
        shutil.rmtree(shop.data)
        copy_directory.rename(shop.data)
    else:
        restore_backup(shop)
    shop.start()
    assert shop.get_channel(CHANNEL).pending == 7
    # Put as many messages as were sent after the backup, so that they reuse sequence numbers that HQ has received.
    checker.put_messages(shop.client, ORDERS_DESTINATION, 9)
    hq.start()
    deliver_messages(checker, shop, hq, 1)
    checker.assert_delivered()
    assert shop.get_status().gaps == 0
    assert_store_valid(shop, hq)


def test_reinstalled_sender_delivers_new_messages(network):
    shop, hq = network(NAT_CONFIG).start("SHOP1", "HQ")
    checker = DeliveryChecker()
    deliver_messages(checker, shop, hq, 20)
    reinstall_node(shop)
    deliver_messages(checker, shop, hq, 3)
    checker.assert_delivered()
    assert shop.get_status().gaps == 0
    assert_store_valid(shop, hq)


def test_restored_receiver_gets_missing_messages_over_idle_channel(network):
    shop, hq = network(TWO_NODES.replace(FAST_RETRIES, f'{FAST_RETRIES}disconnect_after = "200ms"\n')).start(
        "SHOP1", "HQ"
    )
    checker = DeliveryChecker()
    checker.put_messages(shop.client, ORDERS_DESTINATION, 3)
    hq.wait_for_depth("ORDERS", 3)
    back_up_node(hq)
    checker.put_messages(shop.client, ORDERS_DESTINATION, 4)
    hq.wait_for_depth("ORDERS", 7)
    shop.wait_for_state(CHANNEL, "inactive")
    restore_backup(hq)
    messages = hq.start().consume_messages("ORDERS", 7)
    checker.record_received(messages)
    assert [message.replayed for message in messages] == [True] * 7
    deliver_messages(checker, shop, hq, 1)
    checker.assert_delivered()
    assert shop.get_status().gaps == 0
    assert_store_valid(shop, hq)


def test_restored_receiver_behind_nat_gets_missing_messages(network):
    shop, hq = network(NAT_CONFIG).start("SHOP1", "HQ")
    back_up_node(shop)
    sent_ids = hq.client.put_many("PRICES@SHOP1", [b"1", b"2"])
    shop.wait_for_depth("PRICES", 2)
    hq.wait_for_depth("SHOP1", 0)
    restore_backup(shop)
    assert [(message.id, message.replayed) for message in shop.start().consume_messages("PRICES", 2)] == [
        (message_id, True) for message_id in sent_ids
    ]


def test_reinstalled_receiver_gets_processed_messages_only_on_replay(network):
    shop, hq = network(TWO_NODES).start("SHOP1", "HQ")
    started_at = datetime.now(UTC).replace(microsecond=0)
    sent_ids = shop.client.put_many(ORDERS_DESTINATION, [b"%d" % index for index in range(5)])
    hq.consume_messages("ORDERS", 2)
    wait_until(lambda: shop.client.trace(sent_ids[1])[0].copies[0].remote_status == "processed")
    reinstall_node(hq)
    assert [(message.id, message.replayed) for message in hq.consume_messages("ORDERS", 3)] == [
        (message_id, True) for message_id in sent_ids[2:]
    ]
    new_id = shop.client.put(ORDERS_DESTINATION, b"new")
    assert [(message.id, message.replayed) for message in hq.consume_messages("ORDERS", 1)] == [(new_id, False)]

    shop.run_cli("channel", "replay", CHANNEL, "--since", started_at.isoformat())
    assert [(message.id, message.replayed) for message in hq.consume_messages("ORDERS", 2)] == [
        (message_id, True) for message_id in sent_ids[:2]
    ]
    assert shop.client.call(ReplayChannels(CHANNEL, started_at)).count >= 5
    last_id = shop.client.put(ORDERS_DESTINATION, b"last")
    assert hq.consume_messages("ORDERS", 1)[0].id == last_id
    assert_store_valid(shop, hq)


def test_gap_beyond_history_is_reported_until_reset(network):
    net = network(TWO_NODES.replace("[nodes.SHOP1]\n", '[nodes.SHOP1]\nhistory_bytes = 0\nhttp = "<WEB>"\n'))
    shop, hq = net.start("SHOP1", "HQ")
    checker, started_at = DeliveryChecker(), datetime.now(UTC).replace(microsecond=0)
    deliver_messages(checker, shop, hq, 2)
    back_up_node(hq)
    deliver_messages(checker, shop, hq, 11)
    wait_until(lambda: shop.get_status().history_bytes == 0)
    restore_backup(hq)
    deliver_messages(checker, shop, hq.start(), 3)
    checker.assert_delivered()

    shop.kill()
    (gap,) = shop.start().get_channel(CHANNEL).gaps
    assert (gap.destination, gap.count) == (ORDERS_DESTINATION, 11)
    assert started_at <= gap.since <= gap.until <= datetime.now(UTC)
    status = json.loads(shop.run_cli("status", "--json", status=None).stdout)
    assert any("11 messages" in problem["text"] for problem in status["problems"])
    metrics = httpx.get(f"http://{net.get_address('WEB')}/metrics", trust_env=False, timeout=30).text
    assert f'qmgr_channel_gap_messages{{channel="{CHANNEL}"}} 11' in metrics
    shop.run_cli("channel", "reset", CHANNEL)
    assert (shop.get_channel(CHANNEL).gaps, shop.get_status().gaps) == ([], 0)


def test_restored_hop_with_reordered_input_causes_no_loss_or_duplicates(network):
    shop1, shop2, hub, hq = network(HOP_CONFIG).start("SHOP1", "SHOP2", "HUB", "HQ")
    checker = DeliveryChecker()

    def send_messages(shop, count):
        checker.put_messages(shop.client, ORDERS_DESTINATION, count)
        checker.drain_queue(hq, "ORDERS")
        shop.wait_for_depth("HUB", 0)

    send_messages(shop1, 3)
    back_up_node(hub)
    send_messages(shop1, 4)
    send_messages(shop2, 4)
    shop1.kill()
    restore_backup(hub)
    checker.put_messages(shop2.client, ORDERS_DESTINATION, 4)
    hub.start()
    checker.drain_queue(hq, "ORDERS")
    send_messages(shop1.start(), 2)
    checker.assert_delivered()
    assert [node.get_status().gaps for node in (shop1, shop2, hub)] == [0, 0, 0]
    assert_store_valid(shop1, shop2, hub, hq)


def test_cloned_node_is_reported_and_neither_instance_loses_messages(network):
    net, checker = network(NAT_CONFIG), DeliveryChecker()
    shop, hq = net.start("SHOP1", "HQ")
    deliver_messages(checker, shop, hq, 3)
    clone = network(NAT_CONFIG, net.addresses)["SHOP1"]
    restore_store("SHOP1", clone.data, back_up_node(shop))
    instances = [shop, clone.start()]
    for _ in range(3):
        for instance in instances:
            body = checker.create_body(stream=instance)
            checker.record_outcome(body, "accepted", instance.client.put(ORDERS_DESTINATION, body))

    rejected_instance = wait_until(
        lambda: next((instance for instance in instances if "clone" in instance.get_channel(CHANNEL).reason), None)
    )
    wait_until(lambda: any("clone" in problem.text for problem in hq.get_status().problems))
    instances.remove(rejected_instance)
    wait_until(lambda: instances[0].get_channel(CHANNEL).pending == 0)
    instances[0].stop()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def test_data_directory_rejects_second_process_and_other_node(network):
    net = network(TWO_NODES)
    (hq,) = net.start("HQ")
    message_id = hq.client.put("ORDERS", b"1")
    assert f"in use by another qmgr (process {hq.process.pid})" in hq.run_cli("run", status=1).stderr
    hq.stop()
    shutil.copytree(hq.data, net["SHOP1"].data)
    assert "belongs to node HQ, not to SHOP1" in net["SHOP1"].run_cli("run", status=1).stderr
    assert hq.start().consume_messages("ORDERS", 1)[0].id == message_id


def list_restore_problems(node):
    return [problem.text for problem in node.get_status().problems if "publish them again" in problem.text]


def copy_data_directory(source, target):
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.sock"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["restore", "restore on another machine", "cp", "cp after an empty start"])
def test_restored_node_marks_messages_replayed_and_reports_time_range_until_cleared(network, tmp_path, method):
    net = network(ONE_NODE)
    (hq,) = net.start("HQ")
    waiting_id = hq.client.put("ORDERS", b"waiting")
    hq.stop()
    copy_directory = copy_data_directory(hq.data, tmp_path / "copy")
    copied_at = datetime.now(UTC)
    hq.start().consume_messages("ORDERS", 1)
    hq.client.put("ORDERS", b"lost")
    hq.kill()
    lost_at = datetime.now(UTC)
    shutil.rmtree(hq.data.parent if method == "restore on another machine" else hq.data)
    if method == "cp after an empty start":
        hq.start().kill()
        shutil.rmtree(hq.data)
    if method.startswith("cp"):
        copy_directory.rename(hq.data)
    else:
        restore_store("HQ", hq.data, copy_directory)

    new_id = hq.start().client.put("ORDERS", b"new")
    hq.kill()
    assert [(message.id, message.replayed) for message in hq.start().consume_messages("ORDERS", 2)] == [
        (waiting_id, True),
        (new_id, False),
    ]
    assert len(list_restore_problems(hq)) == 1
    (incident,) = hq.client.call(ListIncidents())
    assert copied_at - timedelta(seconds=30) < incident.since <= copied_at < lost_at <= incident.until
    hq.run_cli("incident", "clear", incident.number)
    hq.kill()
    assert hq.start().get_status().problems == []


@pytest.mark.slow
def test_moved_data_directory_and_failover_are_not_reported_as_restores(network):
    first_node, second_node = network(ONE_NODE)["HQ"], network(ONE_NODE)["HQ"]
    for active_node, standby_node in [(first_node, second_node), (second_node, first_node), (first_node, second_node)]:
        active_node.start().client.put("ORDERS", b"order")
        active_node.kill()
        shutil.rmtree(standby_node.data, ignore_errors=True)
        copy_data_directory(active_node.data, standby_node.data)
    assert [message.replayed for message in second_node.start().consume_messages("ORDERS", 3)] == [False] * 3
    assert second_node.get_status().problems == []


@pytest.mark.slow
def test_journal_that_is_deleted_after_a_crash_is_reported(network):
    (hq,) = network(ONE_NODE).start("HQ")

    def crash_with_a_put_in_the_journal():
        hq.client.put("ORDERS", b"in the journal")
        hq.kill()
        confirmed_count = verify_directory(hq.data).messages
        (hq.data / "journal").unlink()
        is_lost = verify_directory(hq.data).messages < confirmed_count
        if is_lost:
            assert "lacks commits that were confirmed" in hq.run_cli("verify", status=1).stdout
        hq.start()
        return is_lost

    wait_until(crash_with_a_put_in_the_journal)
    assert len(hq.client.call(ListIncidents())) == 1
