"""No confirmed action runs late, and no transient failure signs the operator out."""

import re
import time

import pytest

from tests.harness import wait_until
from tests.protocols.http.console.files import FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

CHANNEL = "HQ.TO.SHOP1"
STANDBY_PROBLEM = {"code": "node_not_running", "detail": "This instance is a standby."}
FAILURES = {
    "reset": lambda route: route.abort(),
    "proxy": lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
    "json gateway": lambda route: route.fulfill(status=401, json={"message": "no upstream session"}),
    "standby": lambda route: route.fulfill(status=503, json=STANDBY_PROBLEM),
    "quota": lambda route: route.fulfill(status=429, json={"code": "quota_exceeded", "detail": "Too many requests."}),
}


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(FLEET)["HQ"].start()


@pytest.fixture
def tab(hq, open_console):
    tab = open_console(hq)
    tab.expected_errors += ["net::", 401, 429, 502, 503, 504]
    tab.navigate("channels")
    expect(tab.get_button(f"Stop {CHANNEL}")).to_be_visible()
    return tab


def test_confirmation_while_not_current_does_nothing(hq, tab):
    tab.get_button(f"Stop {CHANNEL}").click()
    tab.page.route("**/v1/status?*", FAILURES["standby"])
    expect(tab.page.locator("header")).to_contain_text("Not current")
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("No request was sent")
    expect(tab.get_button(f"Stop {CHANNEL}")).to_be_disabled()
    tab.page.unroute_all(behavior="wait")
    expect(tab.page.get_by_role("banner")).to_contain_text("Live")
    assert tab.list_change_requests() == []
    assert hq.get_channel(CHANNEL).state != "stopped"


def test_action_is_not_sent_to_a_node_that_has_just_failed(tab):
    tab.page.route("**/v1/nodes/self?*", FAILURES["reset"])
    tab.get_button(f"Stop {CHANNEL}").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("No request was sent. The connection failed.")
    assert tab.list_change_requests() == []


def test_action_that_is_delayed_in_transit_is_not_run(hq, tab):
    def delay_until_deadline(route):
        deadline = float(route.request.headers["qmgr-deadline"])
        assert deadline <= time.time() + 10
        wait_until(lambda: time.time() > deadline)
        route.continue_()

    tab.page.route("**/stop?*", delay_until_deadline)
    tab.get_button(f"Stop {CHANNEL}").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("after its deadline, and was not run")
    assert hq.get_channel(CHANNEL).state != "stopped"


@pytest.mark.parametrize(
    ("path", "failure"),
    [
        ("v1/token", "reset"),
        ("v1/token", "json gateway"),
        ("v1/nodes/self", "standby"),
        ("v1/status", "quota"),
        ("console/views/channels.js", "proxy"),
        ("console/base.css", "reset"),
    ],
)
def test_failed_request_during_reload_is_retried(tab, path, failure):
    tab.page.route(re.compile(path), FAILURES[failure], times=1)
    with tab.page.expect_response(lambda response: path in response.url and response.ok):
        tab.page.reload()
    expect(tab.get_button(f"Stop {CHANNEL}")).to_be_enabled()
    expect(tab.page.get_by_role("banner")).to_have_css("display", "flex")


def test_operator_can_sign_out_while_the_node_is_unavailable(tab):
    tab.page.route("**/v1/**", FAILURES["proxy"])
    tab.page.reload()
    expect(tab.main).to_contain_text("You are still signed in.")
    tab.get_button("Sign out").click()
    expect(tab.page.get_by_label("Token")).to_be_visible()
    assert tab.page.evaluate("sessionStorage.length") == 0
