"""`qmgr salvage` delivers what a renamed, replaced, retired or damaged store still holds."""

import json
import os
import shutil
import tarfile
import tracemalloc
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

from qmgr.api.ids import format_message_id
from qmgr.api.operating import ListMessages
from qmgr.api.salvage import SalvageEntries, SalvageReply
from qmgr.errors import Corrupt, InUse
from qmgr.maintenance.backup import create_backup
from qmgr.maintenance.restore import restore_store
from qmgr.maintenance.salvage import salvage_store
from qmgr.store.files import DATA_FILE
from tests.fixtures.make_store import LARGE_BODY, MESSAGE_FIELDS
from tests.harness import wait_until
from tests.harness.files import ONE_NODE, TWO_NODES
from tests.harness.stores import assert_store_valid, flip_bit

pytestmark = pytest.mark.slow

PAGE_SIZE = 4096
RENAMED_CONFIG = TWO_NODES.replace("nodes.SHOP1", "nodes.SHOP9")


def list_orphans(node):
    return [problem.text for problem in node.get_status().problems if problem.subject == "orphaned store"]


def list_messages(node, queue):
    return node.client.call(ListMessages(queue, limit=10_000)).messages


def stat_files(directory):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.iterdir()}


def retire_store(node):
    """Kill `node`, rename its data directory, and return the new path."""
    node.kill()
    return node.data.rename(node.network.directory / "retired")


def assert_nothing_else_arrives(sender, receiver, queue):
    last_id = sender.client.put(f"{queue}@{receiver.name}", b"last")
    assert [message.id for message in receiver.consume_messages(queue, 1)] == [last_id]


def test_renamed_node_reports_orphaned_store_and_salvages_it_once(network):
    net = network(TWO_NODES)
    (old_shop,) = net.start("SHOP1")
    large_body = os.urandom(5 << 20)
    order_ids = [old_shop.client.put("ORDERS@HQ", b"first", expiry=3600, dedupe_key="S1-17", **MESSAGE_FIELDS)]
    order_ids += old_shop.client.put_many("ORDERS@HQ", [b"second", b"third"])
    order_ids += [old_shop.client.put("ORDERS@HQ", body) for body in (large_body, b"fifth")]
    _, failed_id, delayed_id, waiting_id = old_shop.client.put_many("PRICES", [b"done", b"bad", b"later", b"waits"])
    processed_message, failed_message, delayed_message = old_shop.client.get("PRICES", 3)
    old_shop.client.ack(processed_message)
    old_shop.client.fail(failed_message, "out of stock")
    old_shop.client.retry(delayed_message, 3600, "not yet")
    old_shop.kill()
    files_before = stat_files(old_shop.data)

    net.write(RENAMED_CONFIG)
    shop, hq = net.start("SHOP9", "HQ")
    (problem,) = wait_until(lambda: list_orphans(shop))
    assert "holds 8 undelivered messages" in problem
    assert problem.endswith(f"qmgr salvage {old_shop.data}")
    assert "Salvaged 8 messages from the store of SHOP1" in shop.run_cli("salvage", old_shop.data).stdout
    assert list_orphans(shop) == []

    wait_until(lambda: hq.get_queue("ORDERS").depth == 5)
    remaining_time = list_messages(hq, "ORDERS")[0].expires_at - datetime.now(UTC)
    assert timedelta(minutes=58) < remaining_time < timedelta(hours=1)
    orders = hq.consume_messages("ORDERS", 5)
    assert [order.id for order in orders] == order_ids
    assert [order.body for order in orders] == [b"first", b"second", b"third", large_body, b"fifth"]
    assert {name: getattr(orders[0], name) for name in MESSAGE_FIELDS} == MESSAGE_FIELDS
    assert {(order.origin, order.replayed) for order in orders} == {("SHOP9", True)}
    prices = {price.id: (price.status, price.reason, price.attempts) for price in list_messages(shop, "PRICES")}
    assert prices.keys() == {failed_id, delayed_id, waiting_id}
    assert (prices[failed_id], prices[delayed_id][1:]) == (("error", "out of stock", 1), ("not yet", 1))
    assert [price.id for price in shop.client.get("PRICES", 3)] == [waiting_id]

    repeated_result = json.loads(shop.run_cli("salvage", old_shop.data, "--json").stdout)
    assert (repeated_result["salvaged"], repeated_result["duplicates"], repeated_result["findings"]) == (0, 8, [])
    copy_result = salvage_store(
        shop.client, shutil.copytree(old_shop.data, net.directory / "copy", ignore=list_socket_names)
    )
    assert (copy_result.salvaged, copy_result.duplicates) == (0, 8)
    assert_nothing_else_arrives(shop, hq, "ORDERS")
    assert stat_files(old_shop.data) == files_before
    assert_store_valid(shop, hq)
    for node in (shop, hq):
        node.kill()
        assert list_orphans(node.start()) == []


def list_socket_names(directory, names):
    return [name for name in names if name.endswith(".sock")]


def test_salvage_of_replaced_store_adds_only_messages_missing_from_backup(network):
    net = network(TWO_NODES)
    (shop,) = net.start("SHOP1")
    backed_up_ids = [shop.client.put(queue, b"before") for queue in ("ORDERS@HQ", "PRICES")]
    create_backup("SHOP1", shop.data, net.directory / "backups")
    later_ids = [shop.client.put(queue, b"after") for queue in ("ORDERS@HQ", "PRICES")]
    shop.kill()
    replaced_directory = Path(restore_store("SHOP1", shop.data, net.directory / "backups").kept)
    shop, hq = net.start("SHOP1", "HQ")
    assert str(replaced_directory) in wait_until(lambda: list_orphans(shop))[0]
    assert [message.id for message in shop.consume_messages("PRICES", 1)] == backed_up_ids[1:]

    result = salvage_store(shop.client, replaced_directory)
    assert (result.salvaged, result.duplicates, result.findings, list_orphans(shop)) == (2, 2, [], [])
    assert salvage_store(shop.client, net.directory / "backups").salvaged == 0
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == [backed_up_ids[0], later_ids[0]]
    assert [message.id for message in shop.consume_messages("PRICES", 1)] == later_ids[1:]
    assert_nothing_else_arrives(shop, hq, "ORDERS")
    assert_nothing_else_arrives(shop, shop, "PRICES")


def test_status_omits_deleted_and_empty_orphaned_stores(network):
    net = network(TWO_NODES)
    hq, shop = net.start("HQ", "SHOP1")
    shop.client.put("PRICES", b"waits")
    for node in (hq, shop):
        node.kill()
    net.write(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nhttp = "<WEB>"').replace("HQ", "OTHER"))
    (other_node,) = net.start("OTHER")
    (problem,) = wait_until(lambda: list_orphans(other_node))
    assert "store of SHOP1" in problem
    assert [event["directory"] for event in other_node.read_log_events("orphaned store")] == [str(shop.data)]
    metrics = httpx.get(f"http://{net.get_address('WEB')}/metrics", trust_env=False, timeout=30).text
    assert "qmgr_orphaned_stores 1" in metrics
    shutil.rmtree(shop.data)
    assert list_orphans(other_node) == []


@pytest.mark.parametrize("salvaging_node", ["SHOP1", "HQ"])
def test_messages_that_the_destination_has_are_not_delivered_again(network, salvaging_node):
    net = network(TWO_NODES)
    (shop,) = net.start("SHOP1")
    delivered_ids = shop.client.put_many("ORDERS@HQ", [b"1", b"2"])
    backup_file = Path(create_backup("SHOP1", shop.data, net.directory / "backups").path)
    (hq,) = net.start("HQ")
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == delivered_ids
    retire_store(shop)
    shop.start()
    assert salvage_store(net[salvaging_node].client, backup_file).findings == []
    assert_nothing_else_arrives(shop, hq, "ORDERS")


def test_store_that_is_started_again_after_a_salvage_elsewhere_delivers_nothing_twice(network):
    net = network(TWO_NODES)
    (shop,) = net.start("SHOP1")
    order_id = shop.client.put("ORDERS@HQ", b"order")
    failed_id = shop.client.put("PRICES", b"bad")
    shop.client.fail(shop.client.get("PRICES"), "out of stock")
    shop.kill()
    (hq,) = net.start("HQ")
    assert salvage_store(hq.client, shop.data).salvaged == 2
    assert [(message.id, message.origin) for message in hq.consume_messages("ORDERS", 1)] == [(order_id, "SHOP1")]
    (dead_letter,) = list_messages(hq, "DEAD")
    assert (dead_letter.id, dead_letter.destination, dead_letter.reason) == (failed_id, "PRICES@SHOP1", "out of stock")
    assert_nothing_else_arrives(shop.start(), hq, "ORDERS")
    for running_node in (shop, hq):
        with pytest.raises(InUse, match="Stop it before"):
            salvage_store(hq.client, running_node.data)


def test_unplaced_messages_are_reported_and_salvaged_in_order_once_capacity_allows(network):
    net = network(ONE_NODE)
    (hq,) = net.start("HQ")
    expected_ids = hq.client.put_many("ORDERS", [b"1", b"2", b"3"]) + hq.client.put_many("ORDERS", [b"4"])
    source = retire_store(hq)
    net.write(ONE_NODE.replace("ORDERS", "OTHER"))
    cli_result = hq.start().run_cli("salvage", source, status=1)
    assert "queue ORDERS@HQ, 4 messages:" in cli_result.stdout
    assert "Could not import 4 messages" in cli_result.stderr

    net.write(ONE_NODE + "max_depth = 2\n")
    hq.reload()
    first_result = salvage_store(hq.client, source)
    assert (first_result.salvaged, first_result.unplaced) == (2, 2)
    assert "max_depth" in first_result.findings[0].text
    consumed_messages = hq.consume_messages("ORDERS", 2)
    second_result = salvage_store(hq.client, source)
    assert (second_result.salvaged, second_result.duplicates, second_result.findings) == (2, 2, [])
    assert [message.id for message in consumed_messages + hq.consume_messages("ORDERS", 2)] == expected_ids


@pytest.mark.parametrize("body_size", [100_000, 3_000_000])
def test_salvage_stays_within_max_bytes_and_in_bounded_memory(network, body_size):
    net = network(ONE_NODE)
    (hq,) = net.start("HQ")
    expected_ids = [hq.client.put("ORDERS", os.urandom(body_size)) for _ in range(30_000_000 // body_size)]
    hq.stop()
    source = retire_store(hq)
    net.write(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nmax_bytes = "20MiB"'))
    hq.start()
    tracemalloc.start()
    result = salvage_store(hq.client, source)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16 << 20
    assert result.salvaged and result.salvaged + result.unplaced == len(expected_ids)
    assert "max_bytes" in result.findings[0].text
    assert hq.get_status().used_bytes <= 20 << 20
    consumed_ids = []
    while result.salvaged:
        consumed_ids += [message.id for message in hq.consume_messages("ORDERS", result.salvaged)]
        result = salvage_store(hq.client, source)
    assert (consumed_ids, result.findings) == (expected_ids, [])


def test_second_salvage_adds_nothing_after_history_expires(network):
    (hq,) = network(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nhistory = "200ms"')).start("HQ")
    order_id = hq.client.put("ORDERS", b"order")
    hq.client.put("ORDERS", b"expires", expiry=0.3)
    source = retire_store(hq)
    first_result = salvage_store(hq.start().client, source)
    assert first_result.salvaged + first_result.expired == 2
    assert hq.consume_messages("ORDERS", 1)[0].id == order_id
    wait_until(lambda: hq.run_cli("trace", order_id, status=None).returncode != 0)
    assert salvage_store(hq.client, source).salvaged == 0
    assert hq.get_queue("ORDERS").depth == 0


def test_copies_of_one_publish_share_their_content_again(network):
    shops = "".join(f'[nodes.S{index}]\n[systems.till{index}]\nnode = "S{index}"\n' for index in range(8))
    routes = "".join(
        f'[[routes]]\nclass = "price"\nsource = "erp"\ndestination = "till{index}"\n' for index in range(8)
    )
    header = 'insecure = true\n[nodes.HQ]\naddress = "<HQ>"\n[systems.erp]\nnode = "HQ"\n[classes.price]\n'
    (hq,) = network(header + shops + routes).start("HQ")
    hq.client.publish("price", os.urandom(1 << 20), source="erp")
    source = retire_store(hq)
    assert salvage_store(hq.start().client, source).salvaged == 8
    assert hq.get_status().used_bytes < 2 << 20
    assert_store_valid(hq)


def test_corrupt_content_is_reported_on_every_run_and_other_messages_are_salvaged(network):
    (hq,) = network(ONE_NODE).start("HQ")
    first_id, damaged_id, last_id = (hq.client.put("ORDERS", body) for body in (b"first", b"order of salt", b"last"))
    hq.stop()
    source = retire_store(hq)
    flip_bit(source, b"order of salt")
    hq.start()
    for expected_count in (2, 0):
        result = json.loads(hq.run_cli("salvage", source, "--json", status=1).stdout)
        assert (result["salvaged"], result["unreadable"]) == (expected_count, 1)
        assert [finding["ids"] for finding in result["findings"]] == [[damaged_id]]
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == [first_id, last_id]


def test_any_single_corrupt_page_loses_only_reported_messages(network, tmp_path):
    (hq,) = network(ONE_NODE).start("HQ")
    bodies = {hq.client.put("ORDERS", body): body for body in (b"%0200d" % number for number in range(60))}
    intact_content = Path(create_backup("HQ", hq.data, tmp_path / "backups").path).read_bytes()
    retire_store(hq)
    hq.start()
    damaged_files = [
        intact_content[:offset] + bytes(PAGE_SIZE) + intact_content[offset + PAGE_SIZE :]
        for offset in list_page_offsets(intact_content)
    ]
    damaged_files += [intact_content[:offset] for offset in list_page_offsets(intact_content)]
    readable_counts = []
    for number, content in enumerate(damaged_files):
        path = tmp_path / f"{number}.backup"
        path.write_bytes(content)
        try:
            result = salvage_store(ContentChecker(hq.client, bodies), path)
        except Corrupt:
            continue
        readable_counts.append(result.salvaged)
        assert result.salvaged == len(bodies) or result.findings
    assert len(bodies) in readable_counts
    # Only the page that lists the trees has no second copy.
    assert len(readable_counts) >= len(damaged_files) // 2 - 2
    assert any(0 < count < len(bodies) for count in readable_counts)


def test_store_whose_checkpoint_id_is_lost_is_salvaged_without_its_journal(network):
    (hq,) = network(ONE_NODE).start("HQ")
    order_id = hq.client.put("ORDERS", b"order")
    hq.stop()
    source = retire_store(hq)
    (source / DATA_FILE).write_bytes((source / DATA_FILE).read_bytes().replace(b"checkpoint", b"checkpo..."))
    assert "checkpoint id is damaged" in hq.start().run_cli("salvage", source, status=1).stdout
    assert hq.consume_messages("ORDERS", 1)[0].id == order_id


def list_page_offsets(content):
    return range(0, len(content), PAGE_SIZE)


class ContentChecker:
    """A client that accepts every entry and checks its body, so that each corrupt file is read in full."""

    def __init__(self, client, bodies):
        self._client = client
        self._bodies = bodies

    def call(self, request):
        if not isinstance(request, SalvageEntries):
            return self._client.call(request)
        if missing_content := [index for index, entry in enumerate(request.entries) if entry.content is None]:
            return SalvageReply(missing_content=missing_content)
        for entry in request.entries:
            assert self._bodies[format_message_id(entry.envelope.id, 0)] in b"".join(entry.content)
        return SalvageReply(entry_count=len(request.entries), salvaged=len(request.entries))


def test_store_of_format_1_is_salvaged_with_its_journal(network, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    old_ids = json.loads((tmp_path / "old" / "ids.json").read_text())
    (hq,) = network((tmp_path / "old" / "network.txt").read_text()).start("HQ")
    source = tmp_path / "old" / "var" / "HQ"
    result = salvage_store(hq.client, source)
    assert result.findings == []
    assert {path.name for path in source.iterdir()} == {DATA_FILE, "journal"}
    statuses = {message.id: message.status for message in list_messages(hq, "ASIDE")}
    assert old_ids["processed"] not in statuses
    for name in ("error", "no_handler", "cancelled"):
        assert statuses[old_ids[name]] == name
    assert hq.consume_messages("LARGE", 1)[0].body == LARGE_BODY
    # The ack of "acked" is only in the journal.
    order_ids = [message.id for message in hq.consume_messages("ORDERS", 42)]
    assert order_ids == [old_ids["arrived"], old_ids["fields"], *old_ids["many"]]
    assert_store_valid(hq)


def test_backup_supplies_a_message_that_the_live_store_has_lost_to_damage(network, tmp_path):
    (hq,) = network(ONE_NODE).start("HQ")
    _, lost_id = hq.client.put_many("ORDERS", [b"processed", b"order of salt"])
    create_backup("HQ", hq.data, tmp_path / "backups")
    hq.consume_messages("ORDERS", 1)
    hq.stop()
    flip_bit(hq.data, b"order of salt")
    assert hq.start().client.get("ORDERS") == []
    assert [salvage_store(hq.client, tmp_path / "backups").salvaged for _ in range(2)] == [1, 0]
    assert [(message.id, message.body) for message in hq.client.get("ORDERS", 2)] == [(lost_id, b"order of salt")]
    assert hq.get_queue("DEAD").depth == 0


@pytest.mark.parametrize("damage_location", ["store", "backup file"])
def test_backup_with_a_bad_record_is_restored_with_accept_damage(network, tmp_path, damage_location):
    (hq,) = network(ONE_NODE).start("HQ")
    message_ids = [hq.client.put("ORDERS", body) for body in (b"first", b"second", b"third")]
    hq.stop()
    second_batch = bytes.fromhex(message_ids[1].replace("-", ""))
    if damage_location == "store":
        flip_bit(hq.data, second_batch + b"\x01\xa2HQ")
    backup_file = Path(create_backup("HQ", hq.data, tmp_path / "backups").path)
    if damage_location == "backup file":
        flip_bit(backup_file, second_batch + b"\x01\xa2HQ")
    assert "--accept-damage" in hq.run_cli("restore", backup_file, status=1).stderr
    hq.run_cli("restore", backup_file, "--accept-damage")
    assert [message.id for message in hq.start().consume_messages("ORDERS", 3)] == message_ids
