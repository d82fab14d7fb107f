"""The search page, and the trace page for a dedupe key that several nodes have used and for a dead letter on a hop."""

import pytest

from tests.harness import wait_until
from tests.search.hub_network import resend_dead_letter, start_nodes

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes(module_network):
    return start_nodes(module_network, "HUB", "SHOP1", "SHOP2")


def submit_search(tab, label, text):
    tab.navigate("search")
    tab.page.get_by_label(label).fill(text)
    tab.page.keyboard.press("Enter")


def test_processed_order_is_found_read_and_resent(nodes, open_console):
    hq, _, shop1, _ = nodes
    message_id = shop1.client.put("ORDERS@HQ", "заказ 4711".encode())
    hq.consume_messages("ORDERS", 1)
    wait_until(lambda: shop1.client.trace(message_id)[0].copies[0].remote_status == "processed")
    tab = open_console(hq)
    submit_search(tab, "Body contains", "заказ")
    expect(tab.get_row(message_id)).to_contain_text("processed")
    expect(tab.get_card("Not searched")).to_contain_text("SHOP3")
    expect(tab.get_card("Not searched")).to_contain_text("ORDERS@HQ")

    tab.get_link(message_id).click()
    expect(tab.main).to_contain_text("заказ 4711")
    tab.page.go_back()
    tab.page.get_by_label("To queue").fill("COPIES@HQ")
    tab.get_button("Resend").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("Copy 1 message from SHOP1 to COPIES@HQ")
    tab.confirm_dialog()
    expect(tab.get_card("Resend")).to_contain_text("Copied 1 message to COPIES@HQ.")
    assert hq.consume_messages("COPIES", 1)[0].body == "заказ 4711".encode()
    tab.page.set_viewport_size({"width": 360, "height": 740})
    assert tab.fits_viewport()


def test_search_shows_progress_and_continues_after_failed_request(nodes, open_console):
    hq, _, shop1, _ = nodes
    message_id = shop1.client.put("PRICES", b"", headers={"slow": True})
    tab, held_routes = open_console(hq, "read"), []
    tab.page.route("**/v1/nodes/search?*after=*", lambda route: held_routes.append(route), times=1)
    with tab.page.expect_request("**/v1/nodes/search?*after=*"):
        submit_search(tab, "Headers match", "slow")
    expect(tab.get_card("Results").get_by_role("progressbar")).to_have_attribute("value", "1")
    expect(tab.get_card("Results")).to_contain_text("on 1 of 5 nodes")

    tab.expected_errors.append("net::")
    wait_until(lambda: tab.page.title() and held_routes)
    held_routes[0].abort()
    expect(tab.get_card("Results")).to_contain_text("The search is not finished")
    tab.get_button("Continue the search").click()
    expect(tab.get_row(message_id)).to_contain_text("SHOP1")
    expect(tab.get_button("Resend")).to_have_count(0)

    tab.expected_errors.append(400)
    submit_search(tab, "Headers match", "slow =")
    expect(tab.get_card("Results").get_by_role("alert")).to_contain_text("Invalid selector")


@pytest.mark.parametrize(("selector", "suggestion"), [("n = 17", "n = '17'"), ("n = '17'", "n = 17")])
def test_empty_result_suggests_the_other_type_of_literal(nodes, open_console, selector, suggestion):
    tab = open_console(nodes[0], "read")
    submit_search(tab, "Headers match", selector)
    expect(tab.get_card("Results")).to_contain_text(f"Try: {suggestion}")


def test_trace_shows_every_message_with_dedupe_key(network, open_console):
    hq, shop1 = start_nodes(network, "SHOP1")
    own_id = hq.client.put("COPIES", b"own", dedupe_key="4711")
    order_id = shop1.client.put("ORDERS@HQ", b"order", dedupe_key="4711")
    hq.wait_for_depth("ORDERS", 1)
    for is_online in (True, False):
        if not is_online:
            shop1.stop()
        tab = open_console(hq)
        tab.navigate("trace")
        tab.page.get_by_label("Message id or dedupe key").fill(" 4711 ")
        tab.page.keyboard.press("Enter")
        expect(tab.get_card(own_id)).to_contain_text("Waiting for a consumer on HQ")
        expect(tab.get_card(order_id)).to_contain_text("Waiting to be processed on HQ")
    expect(tab.get_card("Nodes that could not be queried")).to_contain_text("SHOP1")


def test_trace_shows_dead_letter_on_its_hop(network, open_console):
    hq, hub, shop2 = start_nodes(network, "HUB", "SHOP2")
    message_id = hq.client.put("PRICES@SHOP2", bytes(2000))
    hub.wait_for_depth("DEAD", 1)
    tab = open_console(hq)
    tab.navigate(f"trace/{message_id}")
    copies = tab.get_card(message_id).locator(".copy")
    expect(copies.locator("li b")).to_have_text(["Accepted on HQ", "Sent from HQ", "Failed on HUB"])
    expect(copies.get_by_role("link")).to_have_attribute("href", f"#/messages/{message_id}?on=HUB")

    resend_dead_letter(hub, shop2, message_id)
    expect(copies.locator("li b").last).to_have_text("Processed on SHOP2")
    expect(copies).to_have_count(1)
