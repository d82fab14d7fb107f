"""Totals, paging, filters and progress in the console's lists."""

import re

import pytest

from tests.harness import wait_until
from tests.protocols.http.console.files import FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

QUEUES = {"HQ": "ORDERS", "SHOP1": "till1"}
LIST_URL = re.compile(r"/v1/queues/\w+/messages")


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(FLEET).start("HQ", "SHOP1")


@pytest.fixture(scope="module")
def message_ids(nodes):
    """By node: the ids of 120 failed messages. The header `shop` of the one at index N is N % 2."""
    ids = {}
    for node in nodes:
        queue = QUEUES[node.name]
        ids[node.name] = [
            node.client.put(queue, b"tea %d;" % index, headers={"shop": index % 2}, dedupe_key=f"order-{index}")
            for index in range(120)
        ]
        node.client.fail(node.client.get(queue, 120), "no such article")
    return ids


def wait_for_route(tab, held_routes):
    """Return the first of `held_routes`. Playwright calls route handlers only during one of its own calls."""
    wait_until(lambda: tab.page.evaluate("true") and held_routes)
    return held_routes[0]


def submit_filter(tab, label, text):
    tab.page.get_by_label(label, exact=True).fill(text)
    tab.page.keyboard.press("Enter")


def test_messages_show_their_total_and_are_paged_both_ways(nodes, message_ids, open_console):
    tab, ids = open_console(nodes[0]), message_ids["HQ"]
    rows = tab.page.locator("td.name")
    tab.navigate("queues/ORDERS?status=failed")
    expect(tab.get_row(ids[7])).to_contain_text("dedupe key order-7")
    expect(tab.main.locator(".total")).to_have_text("50 of 120 messages")
    expect(tab.get_link("Previous page")).to_have_count(0)
    for label, expected_ids in [
        ("Next page", ids[50:100]),
        ("Next page", ids[100:]),
        ("Previous page", ids[50:100]),
        ("Last page", ids[70:]),
        ("First page", ids[:50]),
    ]:
        tab.get_link(label).click()
        expect(rows).to_have_text(expected_ids)


def test_filters_survive_paging_and_back_and_hide_bulk_actions(nodes, message_ids, open_console):
    tab, ids = open_console(nodes[0]), message_ids["SHOP1"]
    tab.expected_errors.append(400)
    rows, bulk_buttons = tab.page.locator("td.name"), tab.main.get_by_role("button", name=" all in ")
    tab.navigate("queues/till1?status=error&on=SHOP1")
    expect(bulk_buttons).to_have_count(3)
    submit_filter(tab, "Where", "shop = ")
    expect(tab.main.get_by_role("alert")).to_contain_text("selector")
    submit_filter(tab, "Where", "shop = 1")
    expect(tab.main.locator(".total")).to_have_text("50 matches on this page, among 120 messages")
    expect(bulk_buttons).to_have_count(0)
    tab.get_link("Next page").click()
    expect(rows).to_have_text(ids[101::2])

    submit_filter(tab, "Body contains", "tea 11")
    expect(rows).to_have_text([ids[11], *ids[111::2]])
    tab.get_link(ids[11]).click()
    expect(tab.get_card("Body")).to_contain_text("tea 11;")
    tab.page.go_back()
    expect(rows).to_have_text([ids[11], *ids[111::2]])
    expect(tab.page.get_by_label("Where")).to_have_value("shop = 1")


def test_long_scan_shows_its_progress_and_matches_and_resumes_after_a_failure(nodes, message_ids, open_console):
    tab, ids, held_routes = open_console(nodes[0]), message_ids["SHOP1"], []
    tab.expected_errors.append("net::")

    def hold_after_two_matches(route):
        """The node ends a page early when its time budget is spent, which a test cannot rely on."""
        limit = int(re.search(r"limit=(\d+)", route.request.url)[1])
        if limit == 48:
            held_routes.append(route)
        else:
            route.continue_(url=route.request.url.replace(f"limit={limit}", f"limit={limit - 48}"))

    tab.page.route(LIST_URL, hold_after_two_matches)
    tab.navigate("queues/till1?contains=tea+11&on=SHOP1")
    expect(tab.main.get_by_role("progressbar", name=re.compile(r"Scanned \d+ of 120 messages"))).to_be_visible()
    expect(tab.page.locator("td.name")).to_have_text([ids[11], ids[110]])
    wait_for_route(tab, held_routes).abort()
    tab.page.unroute(LIST_URL)
    expect(tab.page.locator("td.name")).to_have_text([ids[11], *ids[110:]])
    expect(tab.main.get_by_role("progressbar")).to_have_count(0)
    expect(tab.page.get_by_role("banner")).to_contain_text("As of")


def test_slow_shop_shows_progress(nodes, message_ids, open_console):
    tab, held_routes = open_console(nodes[0]), []
    tab.page.route(LIST_URL, lambda route: held_routes.append(route))
    tab.page.get_by_role("navigation").wait_for()
    tab.page.goto(f"{tab.url}#/queues/till1?on=SHOP1")
    expect(tab.main).to_contain_text(re.compile(r"Querying SHOP1: \d+s, 1 response so far"))
    wait_for_route(tab, held_routes).continue_()
    tab.page.unroute(LIST_URL)
    expect(tab.get_row(message_ids["SHOP1"][0])).to_be_visible()


def test_table_filter_shows_its_total_and_survives_back_and_reload(nodes, open_console):
    tab = open_console(nodes[0])
    tab.navigate("channels")
    tab.page.get_by_label("Filter channels").fill("shop2")
    tab.get_link("HQ.TO.SHOP2").click()
    expect(tab.get_card("Now")).to_be_visible()
    for return_to_list in (tab.page.go_back, tab.page.reload):
        return_to_list()
        expect(tab.page.get_by_label("Filter channels")).to_have_value("shop2")
        expect(tab.main.locator(".total")).to_have_text("2 matching rows")
    tab.navigate("queues")
    expect(tab.page.get_by_label("Filter queues")).to_have_value("")
