"""The console with a fleet of 300 shops."""

import pytest

from tests.protocols.http.console.browser import PHONE
from tests.protocols.http.console.retail_fleet import RetailFleet

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def hq(module_network):
    with RetailFleet(module_network, 300, offline=[17, 231], stopped=[64], failing=[205]) as fleet:
        yield fleet.start().hq


def test_fleet_is_sorted_by_severity_and_filterable(hq, open_console):
    tab = open_console(hq)
    expect(tab.get_card("Fleet").get_by_role("heading", level=3)).to_have_text(
        ["2 down1 stopped1 to look at", "296 running"]
    )
    names = tab.page.locator(".tile bdi").all_inner_texts()
    assert (set(names[:2]), names[2:6], len(names)) == (
        {"SHOP17", "SHOP231"},
        ["SHOP64", "SHOP205", "SHOP1", "SHOP2"],
        300,
    )
    tab.page.get_by_label("Find a node").fill("p299")
    expect(tab.page.locator(".tile")).to_have_text(["SHOP299"])

    tab.navigate("channels")
    expect(tab.page.locator("tbody tr")).to_have_count(100)
    expect(tab.page.locator("td.name").nth(4)).to_have_text("HQ.TO.SHOP64")
    expect(tab.main.locator(".total")).to_have_text("The first 100 of 600 rows")
    tab.get_button("Show all 600").click()
    expect(tab.page.locator("tbody tr")).to_have_count(600)


def test_arrow_keys_move_focus_between_tiles(hq, open_console):
    tab = open_console(hq)
    tab.get_link("SHOP1: running").focus()
    for key, name in [("ArrowRight", "SHOP2"), ("ArrowDown", None), ("ArrowUp", "SHOP2"), ("End", "SHOP300")]:
        tab.page.keyboard.press(key)
        assert name in (None, tab.page.evaluate("document.activeElement.innerText"))
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("SHOP300")


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_no_tile_name_is_truncated(hq, open_console, device):
    tab = open_console(hq, **device)
    tab.navigate("")
    names = tab.page.locator(".tile bdi")
    expect(names).to_have_count(300)
    assert names.evaluate_all("(all) => all.filter((name) => name.scrollWidth <= name.clientWidth).length") == 300
    assert tab.fits_viewport()


def test_poll_is_three_requests_every_five_seconds(hq, open_console):
    tab = open_console(hq)
    tab.wait_for_polls(3)
    api_requests = [request for request in tab.requests if "/v1/" in request.url][2:9]
    assert [item.url.split("/v1/")[1].strip("?") for item in api_requests] == ["status", "channels", "nodes"] * 2 + [
        "status"
    ]
    assert api_requests[3].timing["startTime"] - api_requests[2].timing["startTime"] >= 4900
