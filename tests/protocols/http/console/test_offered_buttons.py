"""The console offers only the buttons whose requests the node would accept."""

import pytest

from qmgr.api.operating import ChangeMessages
from qmgr.api.tokens import Scope
from tests.protocols.http.console.browser import create_token
from tests.protocols.http.console.files import FLEET, put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hq(module_network):
    test_network = module_network(FLEET + '[nodes.KIOSK]\naddress = "<KIOSK>"\nvia = "SHOP1"\n')
    return test_network.start("HQ", "SHOP1", "KIOSK")[0]


def test_message_buttons_follow_its_status(hq, open_console):
    failed_id, cancelled_id = put_failed_messages(hq, "ORDERS", 2)
    hq.client.call(ChangeMessages("cancel", ids=[cancelled_id]))
    leased_id, delayed_id, new_id = (hq.client.put("ORDERS", b"tea") for _ in range(3))
    hq.client.get("ORDERS", 1, lease=3600)
    hq.client.retry(hq.client.get("ORDERS", 1), delay=3600)
    tab = open_console(hq)
    tab.navigate("queues/ORDERS")
    expected_labels = {
        failed_id: ["Retry", "Cancel", "Delete"],
        cancelled_id: ["Retry", "Delete"],
        delayed_id: ["Retry", "Cancel"],
        new_id: ["Cancel"],
        leased_id: [],
    }
    for message_id, labels in expected_labels.items():
        expect(tab.get_row(message_id)).to_be_visible()
        expect(tab.get_row(message_id).get_by_role("button")).to_have_text(labels)


def test_dead_message_is_not_retried_without_destination_or_changed_while_leased(hq, open_console):
    leased_id, moved_id = (hq.client.put("erp", b"tea") for _ in range(2))
    hq.client.call(ChangeMessages("move", "erp", to="DEAD"))
    hq.client.get("DEAD", 1, lease=3600)
    tab = open_console(hq)
    tab.navigate("queues/DEAD")
    expect(tab.get_row(moved_id).get_by_role("button")).to_have_text(["Cancel", "Delete"])
    expect(tab.get_row(leased_id).get_by_role("button")).to_have_count(0)
    expect(tab.main.get_by_role("button", name=" all in ")).to_have_text(["Cancel all", "Delete all"])


def test_message_is_sent_again_only_while_its_destination_exists(network, open_console):
    without_queue = FLEET.replace("[nodes.SHOP1]\n", '[nodes.SHOP1]\nmax_message_size = "1KiB"\n')
    hq, _ = network(without_queue + "[nodes.SHOP1.queues.RETURNS]\n").start("HQ", "SHOP1")
    sent_id, dead_id = (hq.client.put("RETURNS@SHOP1", bytes(size)) for size in (10, 2000))
    hq.wait_for_depth("DEAD", 1)
    tab = open_console(hq)

    def expect_buttons(history_labels, dead_labels):
        tab.navigate(f"messages/{sent_id}")
        expect(tab.get_card("Copies")).to_contain_text("In history.")
        expect(tab.get_card("Copies").get_by_role("button")).to_have_text(history_labels)
        tab.navigate("queues/DEAD")
        expect(tab.get_row(dead_id).get_by_role("button")).to_have_text(dead_labels)
        expect(tab.main.get_by_role("button", name=" all in ")).to_have_text([f"{label} all" for label in dead_labels])

    expect_buttons(["Resend"], ["Retry", "Cancel", "Delete"])
    hq.network.write(without_queue)
    hq.reload()
    expect_buttons([], ["Cancel", "Delete"])
    expect(tab.get_row(dead_id)).to_contain_text("It cannot be sent to its destination now. There is no queue RETURNS")


@pytest.mark.parametrize(
    ("node", "stoppable_channels"), [("SHOP1", ["KIOSK.TO.SHOP1", "SHOP1.TO.KIOSK"]), ("KIOSK", [])]
)
def test_route_to_manager_cannot_be_stopped_remotely(hq, open_console, node, stoppable_channels):
    tab = open_console(hq)
    tab.navigate(f"channels?on={node}")
    expect(tab.page.locator("tbody tr")).to_have_count(2 + len(stoppable_channels))
    buttons = tab.main.get_by_role("button", name="Stop")
    assert sorted(buttons.evaluate_all("(all) => all.map((button) => button.ariaLabel)")) == [
        f"Stop {name}" for name in stoppable_channels
    ]


def test_token_without_bodies_is_offered_no_body(hq, open_console):
    message_id = hq.network["SHOP1"].client.put("till1", b"secret", headers={"shop": 17})
    tab = open_console(hq, None).sign_in(create_token(hq, Scope.READ, no_bodies=True))
    tab.navigate("queues/till1?on=SHOP1")
    expect(tab.main.get_by_role("textbox")).to_have_accessible_name("Where")
    tab.get_link(message_id).click()
    expect(tab.get_card("Headers")).to_contain_text("shop17")
    expect(tab.get_card("Body")).to_contain_text("This token cannot read message bodies.")
    expect(tab.main.get_by_role("button")).to_have_count(0)
