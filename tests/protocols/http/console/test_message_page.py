"""A message's page: its dedupe key, binary headers, hex view and download."""

import random
import re

import pytest

from tests.protocols.http.console.browser import PHONE
from tests.protocols.http.console.files import FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes(module_network):
    return module_network(FLEET).start("HQ", "SHOP1")


def test_dedupe_key_binary_headers_and_hex_are_shown(nodes, open_console):
    headers = {"text": "/wA=", "raw": b"\xff\x00", "shop": b"17", "nested": [b"a"]}
    message_id = nodes[0].client.put("ORDERS", "чай, 2 kg".encode(), dedupe_key="order-4711", headers=headers)
    tab = open_console(nodes[0], "read", **PHONE)
    tab.navigate(f"messages/{message_id}")
    expect(tab.get_card("Properties")).to_contain_text("Dedupe keyorder-4711")
    expect(tab.get_card("Headers").locator("dd")).to_have_text(
        ['"/wA="', "binary, 2 bytesff 00", 'binary, 2 bytes31 37As UTF-8: "17"', 'binary values as base64 ["YQ=="]']
    )
    body = tab.get_card("Body").locator("pre")
    expect(body).to_have_text("чай, 2 kg")
    tab.get_button("Show hex").tap()
    expect(body).to_have_text("0000 d1 87 d0 b0 d0 b9 2c 20 ......, 0008 32 20 6b 67 2 kg")
    assert body.evaluate("(body) => body.scrollWidth <= body.clientWidth")


@pytest.mark.parametrize(("node_index", "queue"), [(0, "ORDERS"), (1, "till1")], ids=["local", "shop"])
def test_download_is_the_whole_body_despite_a_failed_range(nodes, open_console, node_index, queue):
    node, body = nodes[node_index], random.Random(1).randbytes((2 << 20) + 3)
    message_id = node.client.put(queue, body, properties={"content_type": "text/html"})
    tab = open_console(nodes[0], "read")
    tab.expected_errors.append("net::")
    tab.navigate(f"messages/{message_id}?on={node.name}")
    tab.page.route(re.compile(r"/body\?.*offset=[1-9]"), lambda route: route.abort(), times=1)
    file_name, content = tab.download_body()
    assert (file_name, content == body) == (f"{message_id}.bin", True)


def test_download_shows_progress_and_is_cancelled(nodes, open_console):
    message_id = nodes[0].client.put("ORDERS", b"x" * (64 << 10))
    tab, downloads = open_console(nodes[0]), []
    tab.page.on("download", lambda download: downloads.append(download))
    tab.navigate(f"messages/{message_id}")
    tab.page.route(re.compile(r"/body\?.*offset=[1-9]"), lambda route: None)
    tab.get_button("Download").click()
    expect(tab.get_card("Body").get_by_role("progressbar", name="16KiB of 64KiB")).to_be_visible()
    # Without a key between them, the two clicks would count as a double click.
    tab.page.keyboard.press("Shift")
    tab.get_button("Cancel download").click()
    expect(tab.get_button("Download")).to_be_visible()
    expect(tab.notification).to_be_empty()
    assert downloads == []


def test_sent_message_is_downloaded_from_history_and_resent(nodes, open_console):
    hq, shop = nodes
    message_id = shop.client.put("erp@HQ", b"2 teas")
    hq.consume_messages("erp", 1)
    tab = open_console(hq)
    tab.navigate(f"messages/{message_id}?on=SHOP1")
    expect(tab.get_card("Copies")).to_contain_text("In history.")
    expect(tab.get_card("Copies").get_by_role("button")).to_have_text(["Resend"])
    assert tab.download_body()[1] == b"2 teas"
    tab.get_button(f"Resend {message_id}").click()
    tab.confirm_dialog()
    expect(tab.notification).to_contain_text("Copied 1 message to erp@HQ.")
    assert hq.consume_messages("erp", 1)[0].body == b"2 teas"
