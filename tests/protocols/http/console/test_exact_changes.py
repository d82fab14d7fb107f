"""A button changes only the copy and the state that its row shows, and a double click makes one change."""

import re
import time

import pytest

from qmgr.api.operating import ChangeMessages, ListMessages, StopChannels
from tests.harness import wait_until
from tests.protocols.http.console.files import FLEET, put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

TWO_SYSTEMS_ON_SHOP2 = FLEET + '[systems.scale2]\nnode = "SHOP2"\ngroups = ["tills"]\n'


def list_messages(node, queue):
    return node.client.call(ListMessages(queue)).messages


def freeze_listing(tab):
    """Serve the current listing for each later poll, as if the operator acted before the next refresh."""
    pattern = re.compile(r"/v1/queues/\w+/messages")
    listing = tab.page.wait_for_event("response", lambda response: pattern.search(response.url)).json()
    tab.page.route(pattern, lambda route: route.fulfill(json=listing))


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def double_click_across_redraw(tab, button, wait_for_redraw):
    """Double-click `button`, and call `wait_for_redraw` between the two clicks."""
    mouse = tab.page.mouse
    mouse.click(*get_center(button))
    wait_for_redraw()
    mouse.down(click_count=2)
    mouse.up(click_count=2)
    tab.wait_for_polls(1)


def test_cancel_affects_only_the_selected_copy(network, open_console):
    hq = network(TWO_SYSTEMS_ON_SHOP2)["HQ"].start()
    message_id = hq.client.publish("price", b"2.40", source="erp")
    tab = open_console(hq)
    tab.navigate("queues/SHOP2")
    tab.get_row("till2@SHOP2").get_by_role("button", name="Cancel").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text(f"{message_id} for till2@SHOP2")
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("Cancelled 1 message.")
    assert [row.destination for row in list_messages(hq, "SHOP2")] == ["scale2@SHOP2"]


@pytest.mark.parametrize("fails_again", [False, True])
def test_delete_of_concurrently_retried_message_is_rejected(network, open_console, fails_again):
    hq = network(FLEET)["HQ"].start()
    (message_id,) = put_failed_messages(hq, "erp", 1)
    tab = open_console(hq)
    tab.expected_errors.append(409)
    tab.navigate("queues/erp")
    freeze_listing(tab)
    hq.client.call(ChangeMessages("retry", ids=[message_id]))
    if fails_again:
        hq.client.fail(hq.client.get("erp"), "out of stock")
    tab.get_button(f"Delete {message_id}").click()
    tab.confirm_dialog()
    expected = "status=error, attempts=2 (out of stock)" if fails_again else "status=awaiting_processing"
    expect(tab.notification).to_contain_text(f"now has {expected}")
    assert [row.id for row in list_messages(hq, "erp")] == [message_id]
    tab.page.unroute_all(behavior="wait")


def test_two_copies_in_one_queue_are_cancelled_retried_and_traced_separately(network, open_console):
    hq = network(TWO_SYSTEMS_ON_SHOP2)["HQ"].start()
    message_id = hq.client.publish("price", b"2.40", source="erp")
    hq.client.call(ChangeMessages("move", "SHOP2", to="ORDERS"))
    for reason in ("first error", "second error"):
        hq.client.fail(hq.client.get("ORDERS", 1), reason)
    tab = open_console(hq)
    tab.navigate(f"messages/{message_id}")
    tab.get_row("first error").get_by_role("button", name="Cancel").click()
    tab.confirm_dialog()
    expect(tab.get_row("first error")).to_contain_text("cancelled by")
    tab.get_row("second error").get_by_role("button", name="Retry").click()
    hq.consume_messages("ORDERS", 1)
    tab.navigate(f"trace/{message_id}")
    copies = tab.get_card(message_id).locator(".copy", has=tab.page.locator("h3", has_text="ORDERS@HQ"))
    expect(copies).to_have_text([re.compile("Cancelled.*first error"), re.compile("Processed")])


def test_double_click_on_retry_does_not_affect_next_row(network, open_console):
    hq = network(FLEET)["HQ"].start()
    first_id, second_id = put_failed_messages(hq, "erp", 2)
    tab = open_console(hq)
    tab.navigate("queues/erp?status=error")
    double_click_across_redraw(tab, tab.get_button(f"Retry {first_id}"), expect(tab.get_row(first_id)).to_be_hidden)
    assert len(tab.list_change_requests()) == 1
    tab.get_button(f"Retry {second_id}").click()
    expect(tab.get_row(second_id)).to_be_hidden()


def test_two_quick_single_clicks_count_as_a_double_click(network, open_console):
    hq = network(FLEET)["HQ"].start()
    first_id, _ = put_failed_messages(hq, "erp", 2)
    tab = open_console(hq)
    tab.navigate("queues/erp?status=error")
    x, y = get_center(tab.get_button(f"Retry {first_id}"))
    devtools = tab.page.context.new_cdp_session(tab.page)
    start_time = time.time()
    # Explicit timestamps keep the clicks 200 ms apart, however long the redraw between them takes.
    for delay in (0, 0.2):
        click = {"x": x, "y": y, "button": "left", "clickCount": 1, "timestamp": start_time + delay}
        for event_type in ("mousePressed", "mouseReleased"):
            devtools.send("Input.dispatchMouseEvent", click | {"type": event_type})
        expect(tab.get_row(first_id)).to_be_hidden()
    tab.wait_for_polls(1)
    assert len(tab.list_change_requests()) == 1


def test_double_click_on_start_starts_one_channel(network, open_console):
    hq = network(FLEET)["HQ"].start()
    hq.client.call(StopChannels("HQ.TO.*"))
    wait_until(lambda: hq.get_status().channels.get("stopped") == 2)
    tab = open_console(hq)
    tab.navigate("channels")
    start_button = tab.get_button("Start HQ.TO.SHOP1")
    double_click_across_redraw(tab, start_button, expect(start_button).to_be_hidden)
    expect(tab.page.get_by_role("dialog")).to_be_hidden()
    assert len(tab.list_change_requests()) == 1
    assert hq.get_channel("HQ.TO.SHOP2").state == "stopped"


def test_second_click_does_not_confirm_a_dialog(network, open_console):
    hq = network(FLEET)["HQ"].start()
    (message_id,) = put_failed_messages(hq, "erp", 1)
    tab = open_console(hq)
    tab.navigate("queues/erp")
    confirm_button = tab.page.get_by_role("dialog").get_by_role("button", name="Delete")
    double_click_across_redraw(tab, tab.get_button(f"Delete {message_id}"), confirm_button.hover)
    expect(confirm_button).to_be_visible()
    assert tab.list_change_requests() == []
