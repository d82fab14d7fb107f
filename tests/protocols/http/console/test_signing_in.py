"""Signing in to the console, and what each scope may do in it."""

import pytest

from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from tests.protocols.http.console.browser import create_token
from tests.protocols.http.console.files import BRIDGE, FLEET, put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(FLEET + BRIDGE)["HQ"].start()


def test_invalid_token_is_rejected_with_reason(hq, open_console):
    tab = open_console(hq, None)
    tab.expected_errors.append(401)
    alert = tab.page.get_by_role("alert")
    tab.sign_in("два слова")
    expect(alert).to_contain_text("Invalid token")
    tab.sign_in(create_token(hq, Scope.SYSTEM, "erp"))
    expect(alert).to_contain_text("the token of the system erp")
    with tab.page.expect_response("**/v1/token*") as response_info:
        tab.sign_in("qmgr_wrong")
    expect(alert).to_have_text(response_info.value.json()["detail"])
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_session_survives_reload_and_sign_out_clears_storage(hq, open_console):
    tab, token = open_console(hq, None), create_token(hq)
    tab.sign_in(token).navigate("queues")
    tab.page.reload()
    expect(tab.get_link("ORDERS")).to_be_visible()
    tab.get_button("Sign out").click()
    expect(tab.page.get_by_label("Token")).to_be_focused()
    assert tab.page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0
    assert "ORDERS" not in tab.page.content()
    assert not any(token in request.url for request in tab.requests)


def test_revocation_ends_session(hq, open_console):
    tab = open_console(hq, None).sign_in(hq.client.call(CreateToken("revoked", Scope.READ)).token)
    tab.expected_errors.append(401)
    tab.navigate("queues")
    hq.client.call(RevokeToken("revoked"))
    expect(tab.get_button("Sign in")).to_be_visible()
    assert "ORDERS" not in tab.page.content()


def test_read_scope_sees_every_page_without_action_buttons(hq, open_console):
    (message_id,) = put_failed_messages(hq, "ORDERS", 1)
    reader, operator = open_console(hq, "read"), open_console(hq)
    expected_texts = {
        "channels": "SHOP1.TO.HQ",
        "channels/HQ.TO.SHOP1": "heartbeat",
        "nodes/SHOP1": "HQ.TO.SHOP1",
        "queues/ORDERS?status=failed": "no such article",
        f"messages/{message_id}": "tea 0",
        "routes": "tills",
        "bridges": "web",
    }
    read_only_labels = {"Filter", "Show hex", "Download"}
    for location, text in expected_texts.items():
        for tab in (reader, operator):
            tab.navigate(location)
            expect(tab.main).to_contain_text(text)
        assert set(operator.main.get_by_role("button").all_inner_texts()) - read_only_labels, location
        assert set(reader.main.get_by_role("button").all_inner_texts()) <= read_only_labels, location
    expect(reader.page.get_by_role("banner")).to_contain_text("read only")
