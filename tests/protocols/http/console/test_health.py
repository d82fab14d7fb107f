"""The console shows the health that the node computes, and advises only commands that can work."""

import re

import pytest

from tests.harness import wait_until
from tests.protocols.http.console.files import FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def get_tile(tab, name):
    return tab.get_card("Fleet").locator(".tile", has_text=name)


def test_stop_at_shop_is_shown_with_unknown_backlog_and_local_advice(network, open_console):
    hq, shop1, shop2 = network(FLEET).start("HQ", "SHOP1", "SHOP2")
    tab = open_console(hq)
    expect(tab.get_card("Fleet").locator(".tile")).to_have_text(["SHOP1running", "SHOP2running"])

    shop1.run_cli("channel", "stop", "SHOP1.TO.HQ")
    shop1.client.put_many("erp@HQ", [b"order"] * 40)
    shop2.run_cli("channel", "stop", "HQ.TO.SHOP2")
    expect(get_tile(tab, "SHOP1")).to_have_text(re.compile(r"^SHOP1stopped at SHOP1 for \w+backlog unknown$"))
    expect(get_tile(tab, "SHOP2")).to_have_text(re.compile(r"^SHOP2stopped at SHOP2 for \w+$"))
    expect(tab.get_card("Problems")).to_contain_text("At SHOP1, run: qmgr channel start SHOP1.TO.HQ")

    get_tile(tab, "SHOP1").click()
    expect(tab.get_card("Last report")).to_contain_text("Waiting on itunknown")

    tab.navigate("nodes/SHOP2")
    expect(tab.get_card("Health")).to_contain_text("At SHOP2, run: qmgr channel start HQ.TO.SHOP2")
    expect(tab.get_card("Problems in that report")).to_contain_text("(at SHOP2):qmgr channel start HQ.TO.SHOP2")
    expect(tab.page.locator("main")).not_to_contain_text("--on")
    expect(tab.get_link("Open SHOP2")).to_have_count(0)

    shop2.run_cli("channel", "start", "HQ.TO.SHOP2")
    expect(tab.get_link("Open SHOP2")).to_be_visible()


def test_outage_and_stop_are_both_shown_with_their_times_after_restart(network, open_console):
    hq, shop = network(FLEET).start("HQ", "SHOP1")

    def get_start_times():
        (peer,) = (peer for peer in hq.get_status().peers if peer.name == "SHOP1")
        return {fact.code: fact.since for fact in peer.facts}

    wait_until(lambda: not get_start_times())
    shop.kill()
    wait_until(lambda: hq.get_status().channels == {"inactive": 4})
    hq.run_cli("channel", "stop", "HQ.TO.SHOP1")
    hq.stop()
    hq.start()

    assert max(get_start_times().values()) < hq.get_status().started
    tab = open_console(hq)
    expected_text = r"^SHOP1offline for \w+stopped at HQ for \w+backlog unknown$"
    expect(get_tile(tab, "SHOP1")).to_have_text(re.compile(expected_text))
    expect(get_tile(tab, "SHOP1")).to_have_class(re.compile(r"\bbad\b"))


def test_connected_shop_that_could_never_report_is_shown_as_stopped(network, open_console):
    test_network = network(FLEET)
    shop = test_network["SHOP1"].start()
    shop.run_cli("channel", "stop", "SHOP1.TO.HQ")
    tab = open_console(test_network["HQ"].start())
    expect(get_tile(tab, "SHOP1")).to_have_text(re.compile(r"^SHOP1stopped at SHOP1 for \w+backlog unknown$"))
    shop.run_cli("channel", "start", "SHOP1.TO.HQ")
    expect(get_tile(tab, "SHOP1")).to_have_text("SHOP1running")
