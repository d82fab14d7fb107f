"""The console's audit page, its route edits beside other saved edits, and a token that expires."""

import pytest

from qmgr.api.audit import RecordCommand
from qmgr.api.operating import ChangeMessages
from qmgr.api.tokens import CreateToken, Scope
from tests.fleet.fixtures import NETWORK_FILE, FleetCluster
from tests.protocols.http.console.browser import PHONE

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

FLEET_FILE = NETWORK_FILE.replace('listen = "<HQ>"', 'listen = "<HQ>"\nhttp = "<http>"')
MARKUP = "<img src=x onerror=alert(1)>" + "W" * 80


@pytest.fixture(scope="module")
def fleet(module_network):
    return FleetCluster(module_network, "SHOP1", text=FLEET_FILE)


def submit_filter(tab, text):
    tab.page.get_by_label("User, action, queue or message id").fill(text)
    tab.page.keyboard.press("Enter")


def test_audit_page_filters_and_pages(fleet, open_console):
    for number in range(60):
        fleet.hq.client.call(RecordCommand("rehearse", f"step={number}"))
    tab = open_console(fleet.hq, "read")
    tab.get_link("Audit").click()
    submit_filter(tab, "REHEARSE")
    details = tab.main.locator("td[data-label=Detail]")
    expect(tab.page).to_have_url(f"{tab.url}#/audit?text=REHEARSE")
    expect(details).to_have_text([f"step={number}" for number in range(59, 9, -1)])
    tab.get_link("Older").click()
    expect(details).to_have_text([f"step={number}" for number in range(9, -1, -1)])
    expect(tab.get_link("Older")).to_have_count(0)
    tab.page.go_back()
    expect(details).to_have_count(50)
    expect(tab.page.get_by_label("User, action, queue or message id")).to_have_value("REHEARSE")
    submit_filter(tab, "no such text")
    expect(tab.main).to_contain_text("No audit record matches.")


def test_audit_page_of_a_shop_finds_a_message_on_a_phone(fleet, open_console):
    shop = fleet["SHOP1"]
    message_id = shop.client.put("PRICES", b"price")
    fleet.call_remote("SHOP1", ChangeMessages("delete", "PRICES"))
    shop.client.call(RecordCommand(MARKUP, MARKUP))
    tab = open_console(fleet.hq, **PHONE)
    tab.navigate("audit?on=SHOP1")
    expect(tab.main).to_contain_text(MARKUP)
    assert tab.main.locator("img").count() == 0 and tab.fits_viewport()
    submit_filter(tab, message_id)
    expect(tab.main.locator("td[data-label=Action]")).to_have_text(["delete messages"])
    expect(tab.main.locator("td[data-label=Via]")).to_have_text(["local on HQ"])


def test_route_edits_report_an_existing_route_and_other_saved_edits(fleet, open_console):
    tab = open_console(fleet.hq)
    tab.navigate("routes")

    def save_queue(name):
        with fleet.hq.network.path.open("a") as file:
            file.write(f"\n[nodes.SHOP2.queues.{name}]\n")

    def add_route():
        for label, value in (("Class", "order"), ("Source", "till1"), ("Destination", "erp")):
            tab.page.get_by_label(label, exact=True).fill(value)
        tab.get_button("Add route").click()

    other_edits = "This also applied and pushed other edits that were saved in the file: added nodes.SHOP2.queues."
    save_queue("FIRST")
    add_route()
    expect(tab.notification).to_contain_text(f"Added the route of order from till1 to erp. {other_edits}FIRST.")
    add_route()
    expect(tab.notification.locator("p")).to_have_text("The route of order from till1 to erp is already there.")
    save_queue("SECOND")
    tab.get_button("Remove order from till1 to erp").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text(f"Removed the route of order from till1 to erp. {other_edits}SECOND.")


def test_expired_token_returns_to_the_sign_in_form(fleet, open_console):
    tab = open_console(fleet.hq, None)
    tab.expected_errors.append("401")
    tab.sign_in(fleet.hq.client.call(CreateToken("visitor", Scope.READ, expires_in=3)).token)
    expect(tab.page.locator("body")).to_contain_text("The token visitor expired on", timeout=60_000)
    expect(tab.page.get_by_label("Token")).to_be_visible()
