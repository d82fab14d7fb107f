"""The console's views and actions, against real daemons."""

import re
import signal

import pytest

from qmgr.api.operating import ListMessages
from tests.harness import wait_until
from tests.protocols.http.console.files import FLEET, put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def get_statuses(node, queue):
    return {message.id: message.status for message in node.client.call(ListMessages(queue)).messages}


def test_fleet_diagram_follows_channels_by_severity(network, open_console):
    test_network = network(FLEET + '[nodes.KIOSK]\naddress = "<KIOSK>"\nvia = "SHOP1"\n')
    hq, shop1, _ = test_network.start("HQ", "SHOP1", "SHOP2")
    tab = open_console(hq)
    tiles = tab.get_card("Fleet").locator(".tile")
    expect(tiles).to_have_text(["KIOSKnever seen", "SHOP11 problem", "SHOP2running"])
    expect(tab.get_card("Fleet")).to_contain_text("through another node")
    expect(tab.get_card("Problems")).to_contain_text("None on this node")

    test_network["SHOP2"].kill()
    hq.client.put_many("till2@SHOP2", [b"a", b"b"])
    put_failed_messages(shop1, "till1", 1)
    expect(tiles).to_have_text(
        [
            "KIOSKnever seen",
            re.compile(r"^SHOP2offline for \w+backlog unknown(behind for \w+)?2 waiting$"),
            "SHOP11 failed1 problem",
        ]
    )
    expect(tab.get_link("HQ.TO.SHOP2: inactive (2)")).to_be_visible()
    expect(tab.get_card("Problems")).to_contain_text("Is SHOP2 running?")
    assert tiles.first.locator("path").get_attribute("d") != tiles.last.locator("path").get_attribute("d")

    tiles.nth(1).click()
    expect(tab.get_card("Last report")).to_contain_text("2 messages, the oldest for")
    test_network["SHOP2"].start()
    expect(tab.get_card("Last report")).to_contain_text("Seennow")


def test_certificate_advice_is_not_rewritten_with_on_option(network, open_console):
    test_network = network(FLEET.replace("insecure = true\n", ""))
    test_network.issue_certificates()
    test_network["HQ"].run_cli("tls", "issue", "SHOP1", "--days", "9")
    test_network["HQ"].run_cli("tls", "revoke", "SHOP2")
    tab = open_console(test_network.start("HQ", "SHOP1", "SHOP2")[0])
    expect(tab.get_card("Problems")).to_contain_text("qmgr tls issue SHOP2")
    assert "qmgr tls issue SHOP2." not in tab.main.locator("code").all_inner_texts()
    tab.navigate("nodes/SHOP1")
    expect(tab.get_card("Problems in that report").locator("li div")).to_have_text(["qmgr tls issue SHOP1"])


def test_managed_node_shows_neighbours_and_advice(network, open_console):
    tab = open_console(network(FLEET)["SHOP1"].start(), address="shop_http")
    expect(tab.get_link("HQ: never seen")).to_be_visible()
    expect(tab.get_card("Problems").locator("code").first).to_have_text(re.compile(r"^qmgr channel ping \S+$"))
    tab.get_card("Problems").get_by_role("link").first.click()
    expect(tab.get_card("Now")).to_contain_text("refused")
    tab.page.get_by_role("button", name="Ping").click()
    expect(tab.notification).to_contain_text("refused")
    tab.navigate("failed")
    expect(tab.main.get_by_role("region")).to_have_count(1)


def test_standalone_node_renders_every_page(network, open_console):
    tab = open_console(network('insecure = true\n[nodes.HQ]\nhttp = "<http>"\n')["HQ"].start())
    tab.expected_errors.append(404)
    expected_text = {
        "": "no channels",
        "channels": "no channels",
        "queues": "DEAD",
        "routes": "no routes",
        "bridges": "no bridges",
    }
    for location, text in (expected_text | {"failed": "None.", "trace/x": "has no record of a message"}).items():
        tab.navigate(location)
        expect(tab.main).to_contain_text(text)


def test_channel_is_stopped_started_pinged_and_plotted(network, open_console):
    hq, _ = network(FLEET).start("HQ", "SHOP1")
    hq.wait_for_state("HQ.TO.SHOP1", "running")
    tab = open_console(hq)
    tab.navigate("channels/HQ.TO.SHOP1")
    tab.get_button("Stop HQ.TO.SHOP1").click()
    tab.get_button("Go back").click()
    tab.get_button("Ping HQ.TO.SHOP1").click()
    expect(tab.notification).to_contain_text("SHOP1 replied in")
    assert hq.get_channel("HQ.TO.SHOP1").state == "running"

    tab.get_button("Stop HQ.TO.SHOP1").click()
    tab.confirm_dialog()
    expect(tab.get_card("History").get_by_role("listitem").first).to_contain_text(re.compile("^stopped.*stopped by"))
    expect(tab.get_card("Problems")).to_contain_text("qmgr channel start HQ.TO.SHOP1")
    hq.client.put_many("till1@SHOP1", [b"x"] * 4000)
    expect(tab.get_card("Now")).to_contain_text("Waiting4,000 messages")

    tab.get_button("Start HQ.TO.SHOP1").click()
    expect(tab.get_card("Now")).to_contain_text("Carried4,000 messages")
    # 4,000 messages between two samples, which are from one to thirty seconds apart.
    expect(tab.get_card("Throughput").locator(".axis").first).to_have_text(re.compile(r"^([1-5]00|[1-5],000) msg/s$"))
    tab.get_button("Reset HQ.TO.SHOP1").click()
    expect(tab.notification).to_contain_text("HQ.TO.SHOP1 is running")


def test_blocked_stop_is_forced(network, open_console):
    hq, shop = network(FLEET.replace("[defaults.channel]", '[defaults.channel]\nheartbeat = "60s"')).start(
        "HQ", "SHOP1"
    )
    hq.wait_for_state("HQ.TO.SHOP1", "running")
    tab = open_console(hq)
    tab.navigate("channels/HQ.TO.SHOP1")
    shop.process.send_signal(signal.SIGSTOP)
    hq.client.put("till1@SHOP1", b"never confirmed")
    for label in ("Stop", "Force stop"):
        tab.get_button(f"{label} HQ.TO.SHOP1").click()
        tab.confirm_dialog()
    expect(tab.notification).to_contain_text("HQ.TO.SHOP1 is stopped.")
    assert hq.get_channel("HQ.TO.SHOP1").pending == 1


def test_queues_are_listed_browsed_and_paginated(network, open_console):
    hq = network(FLEET)["HQ"].start()
    first_id = hq.client.put(
        "ORDERS", "чай".encode() * 4000 + b"!", headers={"n": 2**63 - 1}, properties={"content_type": "text/plain"}
    )
    remaining_ids = hq.client.put_many("ORDERS", [b"\xff\x00"] * 60)
    tab = open_console(hq)
    tab.navigate("queues")
    expect(tab.get_row("TO_ORDERS")).to_contain_text("alias to ORDERS@HQ")
    tab.page.get_by_label("Filter queues").fill("orders local")
    expect(tab.page.locator("td[data-label=Depth]")).to_have_text(["61"])
    tab.get_link("ORDERS").click()
    tab.get_link("Next page").click()
    expect(tab.page.locator("td.name")).to_have_text(remaining_ids[49:])
    tab.get_link(remaining_ids[-1]).click()
    expect(tab.get_card("Body")).to_contain_text("so this is hex.0000  ff 00")
    tab.navigate(f"messages/{first_id}")
    expect(tab.get_card("Properties")).to_contain_text("Content typetext/plain")
    expect(tab.get_card("Headers")).to_contain_text("9223372036854775807")
    expect(tab.get_card("Body")).to_contain_text("The first 16KiB of 23.4KiB.чайчай")


@pytest.mark.parametrize("node_name", ["HQ", "SHOP1"])
def test_failed_messages_are_retried_cancelled_and_deleted(network, open_console, node_name):
    test_network = network(FLEET)
    hq, _ = test_network.start("HQ", "SHOP1")
    node, queue = test_network[node_name], {"HQ": "erp", "SHOP1": "till1"}[node_name]
    retried_id, cancelled_id, deleted_id, *other_ids = put_failed_messages(node, queue, 5)
    tab = open_console(hq)
    tab.navigate("failed")
    if node is not hq:
        tab.get_link(node_name).click()
    tab.get_link(queue).click()
    expect(tab.get_row("no such article")).to_have_count(5)

    tab.get_button(f"Retry {retried_id}").click()
    expect(tab.notification).to_contain_text("Retried 1 message.")
    assert [message.id for message in node.consume_messages(queue, 1)] == [retried_id]
    tab.get_button(f"Cancel {cancelled_id}").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text(f"{cancelled_id} in {queue} on {node_name}")
    tab.confirm_dialog()
    expect(tab.get_card("Status cancelled")).to_contain_text(cancelled_id)
    tab.get_button(f"Delete {deleted_id}").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("Deleted 1 message.")
    tab.get_button(f"Retry all in {queue}: error").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("Retried 2 messages.")
    assert [message.id for message in node.consume_messages(queue, 2)] == other_ids
    assert get_statuses(node, queue) == {cancelled_id: "cancelled"}


def test_dead_letter_is_retried_after_limit_is_raised(network, open_console):
    hq_network = network(FLEET.replace('"<HQ>"', '"<HQ>"\nmax_message_size = "4KiB"'))
    hq, shop = hq_network["HQ"].start(), network(FLEET, hq_network.addresses)["SHOP1"].start()
    message_id = shop.client.put("ORDERS@HQ", bytes(5000))
    tab = open_console(shop, address="shop_http")
    tab.get_card("Problems").get_by_role("link", name="DEAD").click()
    expect(tab.get_row(message_id)).to_contain_text("too large")
    last_connected = shop.get_channel("SHOP1.TO.HQ").last_connected
    hq_network.write(FLEET)
    hq.reload()
    wait_until(
        lambda: (
            (channel := shop.get_channel("SHOP1.TO.HQ")).state != "running" or channel.last_connected != last_connected
        )
    )
    tab.get_button(f"Retry {message_id}").click()
    expect(tab.main).to_contain_text("The queue is empty.")
    assert [item.id for item in hq.consume_messages("ORDERS", 1)] == [message_id]


def test_blocked_subqueue_appears_in_diagram_and_channel_view(network, open_console):
    hq_network = network(FLEET + "[nodes.SHOP1.queues.NEW]\n")
    hq, _ = hq_network["HQ"].start(), network(FLEET, hq_network.addresses)["SHOP1"].start()
    hq.client.put("NEW@SHOP1", b"early")
    tab = open_console(hq)
    tab.page.get_by_role("link", name=re.compile(r"^SHOP1: blocked for .*1 waiting$")).click()
    tab.get_link("HQ.TO.SHOP1").click()
    expect(tab.get_card("Now")).to_contain_text("Held backNEW@SHOP1, priority 4")


def test_routes_are_added_and_removed(network, open_console):
    test_network = network(FLEET)
    hq, shop = test_network.start("HQ", "SHOP1")
    tab = open_console(hq)
    tab.expected_errors += [404, 422]
    tab.navigate("routes")
    for label, text in {"Class": "order", "Source": "tills", "Destination": "epr"}.items():
        tab.page.get_by_label(label, exact=True).fill(text)
    tab.get_button("Add route").click()
    expect(tab.notification).to_contain_text("Did you mean erp?")
    tab.page.get_by_label("Destination").fill("erp")
    tab.get_button("Add route").click()
    expect(tab.get_row("order")).to_contain_text("tills 2 systems")
    wait_until(lambda: shop.get_status().config_digest == hq.get_status().config_digest)
    shop.client.publish("order", b"tea", source="till1")
    assert hq.consume_messages("erp", 1)[0].body == b"tea"

    tab.get_button("Remove order from tills to erp").click()
    tab.confirm_dialog()
    expect(tab.get_row("order")).to_have_count(0)
    assert 'class = "order"' not in test_network.path.read_text()

    test_network.write(FLEET + "[classes.refund]\n")
    hq.reload()
    expect(tab.page.locator("#classes option[value=refund]")).to_have_count(1)


def test_managed_node_shows_routes_read_only(network, open_console):
    tab = open_console(network(FLEET)["SHOP1"].start(), address="shop_http")
    tab.navigate("routes")
    expect(tab.get_row("price")).to_be_visible()
    expect(tab.main).to_contain_text("They are changed on HQ.")
    assert tab.main.get_by_role("button").count() == 0


def test_trace_updates_each_copy(network, open_console):
    hq, shop = network(FLEET).start("HQ", "SHOP1")
    message_id = hq.client.publish("price", b"2.40", source="erp", dedupe_key="price/17?#%")
    tab = open_console(hq)
    tab.navigate("trace")
    tab.page.get_by_label("Message id or dedupe key").fill("price/17?#%")
    tab.page.keyboard.press("Enter")
    till1, till2 = (tab.get_card(message_id).locator(".copy", has_text=name) for name in ("till1", "till2"))
    expect(till2.locator("li b")).to_have_text(["Accepted on HQ", "Waiting to be sent on HQ"])
    expect(till2).to_contain_text("HQ.TO.SHOP2 is inactive")
    shop.client.fail(shop.client.get("till1", wait=40), "no such article")
    expect(till1.locator("li b")).to_have_text(["Accepted on HQ", "Sent from HQ", "Failed on SHOP1"])

    till1.get_by_role("link").click()
    tab.get_button(f"Retry {message_id}").click()
    shop.consume_messages("till1", 1)
    tab.expected_errors.append(404)
    expect(tab.main).to_contain_text("SHOP1 no longer holds")
    tab.navigate(f"trace/{message_id}")
    expect(till1.locator("li b").last).to_have_text("Processed on SHOP1")

    till2.get_by_role("link").click()
    tab.get_button(f"Cancel {message_id}").click()
    tab.confirm_dialog()
    hq.wait_for_depth("SHOP2", 0)


def test_fleet_wide_trace_is_repeated_only_on_request(network, open_console):
    hq, shop = network(FLEET).start("HQ", "SHOP1")
    hq.wait_for_state("HQ.TO.SHOP1", "running")
    message_id = shop.client.put("till1", b"local", dedupe_key="receipt-9")
    tab = open_console(hq)
    tab.navigate("trace/receipt-9")
    expect(tab.get_card(message_id)).to_contain_text("Waiting for a consumer on SHOP1")
    expect(tab.get_card("Nodes that could not be queried")).to_contain_text("SHOP2")
    expect(tab.page.get_by_role("banner")).to_contain_text("As of")
    shop.consume_messages("till1", 1)
    tab.wait_for_polls(2)
    assert sum("/trace/" in request.url for request in tab.requests) == 1
    tab.get_button("Trace").click()
    expect(tab.get_card(message_id)).to_contain_text("Processed on SHOP1")
