"""The console over HTTPS, which a node serves on an address other than loopback."""

import pytest

from tests.harness import reserve_port
from tests.protocols.http.console.browser import ConsoleTab, create_token
from tests.protocols.http.console.files import FLEET, put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_shop_is_operated_over_https(network, browser):
    port = reserve_port()
    test_network = network(FLEET.replace("insecure = true\n", "").replace("<http>", f"0.0.0.0:{port}"))
    test_network.issue_certificates()
    hq, shop = test_network.start("HQ", "SHOP1")
    (message_id,) = put_failed_messages(shop, "till1", 1)
    # Chromium reads extra CAs only from the user's own certificate database. test_listening.py verifies the chain.
    tab = ConsoleTab(browser, f"127.0.0.1:{port}", "https", ignore_https_errors=True)
    tab.sign_in(create_token(hq)).navigate(f"messages/{message_id}?on=SHOP1")
    assert tab.page.reload().security_details()["subjectName"] == "HQ"
    assert tab.download_body() == (f"{message_id}.bin", b"tea 0")
    tab.get_button(f"Retry {message_id}").click()
    expect(tab.notification).to_contain_text("Retried 1 message.")
    assert [message.id for message in shop.client.get("till1", wait=40)] == [message_id]
    tab.close()
