"""A newer manager's console shows a 0.1.0 node's messages, and offers nothing that this node would refuse."""

import shutil

import pytest

from tests.compatibility.fleet import MixedVersionFleet
from tests.protocols.http.console.browser import ConsoleTab, create_token, launch_chromium

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]

NETWORK = """insecure = true
managed_by = "HQ"
[nodes.HQ]
address = "<HQ>"
http = "<http>"
[nodes.OLD.queues.ORDERS]
"""


def put_failed_message(client):
    message_id = client.put("ORDERS", b"tea")
    client.fail(client.get("ORDERS"), "no such article")
    return message_id


def test_messages_of_a_released_node_have_only_bulk_actions(network, release_directory):
    fleet = MixedVersionFleet(network(NETWORK), release_directory)
    fleet.start("HQ", "OLD")
    message_id = fleet.call("OLD", put_failed_message)
    with launch_chromium() as browser:
        tab = ConsoleTab(browser, fleet.network.get_address("http")).sign_in(create_token(fleet.network["HQ"]))
        tab.navigate(f"messages/{message_id}?on=OLD")
        expect(tab.get_card("Body").locator("pre")).to_have_text("tea")
        expect(tab.main.get_by_role("button")).to_have_text(["Show hex"])
        tab.navigate("queues/ORDERS?status=failed&on=OLD")
        expect(tab.main).to_contain_text("OLD runs qmgr 0.1.0")
        expect(tab.main.get_by_role("button")).to_have_text(["Retry all", "Cancel all", "Delete all"])
        sections = tab.page.get_by_role("navigation", name="Sections")
        expect(sections).to_contain_text("Queues")
        for title in "Clients", "Search", "Audit":
            expect(sections).not_to_contain_text(title)
        tab.get_button("Retry all in ORDERS: error").click()
        tab.confirm_dialog()
        expect(tab.notification).to_contain_text("Retried 1 message.")
        tab.close()
