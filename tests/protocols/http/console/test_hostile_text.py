"""Names and reasons that contain markup, control characters or shell syntax are displayed as text."""

import json
import shlex
from urllib.parse import quote

import pytest

from tests.harness.files import FAST_RETRIES
from tests.protocols.http.console.browser import PHONE
from tests.protocols.http.console.files import put_failed_messages

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

SHOP = "Магазин №7 'שלום' &amp; %41+#" + "W" * 50
QUEUE = "<img src=x onerror=alert(1)>/\"'\\ #%2F: qmgr x; date #"
SYSTEM = "</td><script>alert(2)</script>"
CLASS = "__proto__"
TEXT = "<svg onload=alert(3)> Ошибка \x00\x1b[31m\u202egnp.exe\u2066\u2028 " + "Ж" * 600
ESCAPED_TEXT = r"<svg onload=alert(3)> Ошибка \u{0}\u{1b}[31m\u{202e}gnp.exe\u{2066}\u{2028} ЖЖЖ"
KEY = TEXT[:70]
CONFIG_TEMPLATE = """insecure = true
managed_by = "HQ"
{quick}
[nodes.HQ]
address = "<HQ>"
http = "<http>"
[nodes.HQ.queues.{queue}]
[nodes.HQ.queues.".."]
[nodes.{shop}]
[systems.{system}]
node = {shop}
[systems.erp]
node = "HQ"
[classes.__proto__]
[[routes]]
class = "__proto__"
source = "erp"
destination = {system}
"""


def quote_segment(name):
    return quote(name, safe="")


@pytest.fixture(scope="module")
def fleet_with_message(module_network):
    names = {"shop": SHOP, "queue": QUEUE, "system": SYSTEM}
    quoted_names = {key: json.dumps(name).replace("<", r"\u003c") for key, name in names.items()}
    hq, shop = module_network(CONFIG_TEMPLATE.format(quick=FAST_RETRIES, **quoted_names)).start("HQ", SHOP)
    put_failed_messages(hq, QUEUE, 1, TEXT)
    message_id = hq.client.publish(CLASS, TEXT.encode(), source="erp", dedupe_key=KEY, key=KEY, headers={KEY: TEXT})
    shop.client.fail(shop.client.get(SYSTEM, wait=40), TEXT)
    return hq, message_id


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_every_page_escapes_text_and_fits_viewport(fleet_with_message, open_console, device):
    hq, message_id = fleet_with_message
    tab, node_query = open_console(hq, **device), f"on={quote_segment(SHOP)}"
    expected_texts = {
        "": [SHOP, QUEUE],
        f"?{node_query}": [SHOP, SYSTEM],
        f"nodes/{quote_segment(SHOP)}": [SYSTEM],
        "channels": [f"HQ.TO.{SHOP}"],
        f"channels/HQ.TO.{quote_segment(SHOP)}": [f"connected to {SHOP}"],
        "queues": [QUEUE],
        f"queues/{quote_segment(QUEUE)}": [ESCAPED_TEXT],
        "failed": [QUEUE, SHOP],
        f"queues/{quote_segment(SYSTEM)}?status=failed&{node_query}": [ESCAPED_TEXT, CLASS],
        f"messages/{message_id}?{node_query}": [ESCAPED_TEXT],
        "routes": [SYSTEM, CLASS],
        f"trace/{quote_segment(KEY)}": [ESCAPED_TEXT, f"Failed on {SHOP}"],
    }
    for location, texts in expected_texts.items():
        tab.navigate(location)
        for text in texts:
            expect(tab.main).to_contain_text(text)
        assert tab.main.locator("img, script, [onload], [onerror]").count() == 0
        assert not set(tab.page.locator("body").text_content() + tab.page.title()) & set("\x00\x1b\u202e\u2066\u2028")
        assert tab.fits_viewport(), location


def test_links_and_buttons_preserve_names(fleet_with_message, open_console):
    hq, message_id = fleet_with_message
    tab = open_console(hq, **PHONE)
    tab.page.locator(".tile").tap()
    tab.get_button(f"Stop {SHOP}.TO.HQ").tap()
    tab.confirm_dialog()
    tab.get_button(f"Start {SHOP}.TO.HQ").tap()
    hq.wait_for_state(f"{SHOP}.TO.HQ", "running")
    tab.get_link("Its failed messages").tap()
    tab.get_link(SYSTEM).tap()
    expect(tab.get_link(message_id)).to_be_visible()
    tab.navigate("routes")
    tab.get_button(f"Remove {CLASS} from erp to {SYSTEM}").tap()
    expect(tab.page.get_by_role("dialog")).to_contain_text(SYSTEM)
    tab.confirm_dialog()
    expect(tab.main).to_contain_text("There are no routes")
    for label, text in {"Class": CLASS, "Source": "erp", "Destination": SYSTEM}.items():
        tab.page.get_by_label(label, exact=True).fill(text)
    tab.get_button("Add route").tap()
    expect(tab.get_row(SYSTEM)).to_be_visible()


def test_suggested_command_is_shell_quoted(fleet_with_message, open_console):
    command = open_console(fleet_with_message[0]).get_card("Problems").locator("code").first.inner_text()
    assert shlex.split(command) == ["qmgr", "message", "list", QUEUE, "--status", "error"]


@pytest.mark.parametrize(
    "location", [f"nodes/{quote_segment(SHOP)}", f"?on={quote_segment(SHOP)}"], ids=["report", "opened"]
)
def test_suggested_command_for_managed_node_runs_from_manager(fleet_with_message, open_console, location):
    hq, message_id = fleet_with_message
    tab = open_console(hq)
    tab.navigate(location)
    command = shlex.split(tab.main.get_by_role("region", name="Problems").locator("code").first.inner_text())
    assert command == ["qmgr", "--on", SHOP, "message", "list", SYSTEM, "--status", "error"]
    assert message_id in hq.run_cli(*command[1:]).stdout


def test_invalid_location_shows_error(fleet_with_message, open_console):
    tab = open_console(fleet_with_message[0])
    tab.expected_errors += [400, 404]
    expected_texts = {
        "queues/..": "A browser cannot send",
        "queues/%E0%A4%A": "There is no queue",
        "queues/DEAD?status=%3Cb%3E": "not valid",
        "channels/*": "There is no channel *",
        "nodes/constructor": "no channel to a node called constructor",
        "messages/17": "not a message id",
        "queues?on=NOWHERE": "There is no node NOWHERE",
        "constructor": "Throughput",
    }
    for location, expected_text in expected_texts.items():
        tab.navigate(location)
        expect(tab.main).to_contain_text(expected_text)
