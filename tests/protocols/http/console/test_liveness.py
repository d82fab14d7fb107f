"""The console marks stale data, and its updates preserve focus, selection and input."""

import re
import signal
from datetime import datetime, timedelta

import pytest

from qmgr.api.operating import StartChannels, StopChannels
from tests.protocols.http.console.files import FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def test_killed_node_is_shown_as_stale(network, open_console):
    hq = network(FLEET)["HQ"].start()
    tab = open_console(hq)
    tab.expected_errors.append("net::")
    tab.navigate("channels")
    hq.kill()
    expect(tab.page.get_by_role("alert")).to_contain_text(re.compile(r"HQ is not responding.* is from \d\d:\d\d:\d\d"))
    expect(tab.page.get_by_role("banner")).to_contain_text("Not current")
    expect(tab.main).to_have_css("filter", "grayscale(1)")
    expect(tab.page).to_have_title(re.compile(r"^\(not current\)"))
    tab.get_button("Stop HQ.TO.SHOP1").click(force=True)
    expect(tab.notification).to_contain_text("No request was sent")

    tab.navigate("queues")
    expect(tab.main).to_be_empty()
    hq.start()
    expect(tab.get_link("ORDERS")).to_be_visible()
    expect(tab.page.get_by_role("banner")).to_contain_text("Live")
    expect(tab.page.locator(".stale-banner")).to_be_empty()


@pytest.mark.parametrize("name", ["HQ", "SHOP1"])
def test_suspended_node_is_detected(network, open_console, name):
    test_network = network(FLEET)
    tab = open_console(test_network.start("HQ", "SHOP1")[0])
    tab.expected_errors.append(504)
    tab.navigate(f"queues?on={name}")
    test_network[name].process.send_signal(signal.SIGSTOP)
    expect(tab.page.get_by_role("alert")).to_contain_text(f"{name} is slow to respond.")
    expect(tab.page.get_by_role("alert")).to_contain_text(f"{name} is not responding.")
    test_network[name].process.send_signal(signal.SIGCONT)
    expect(tab.page.get_by_role("banner")).to_contain_text("Live")


def test_hidden_tab_does_not_poll(network, open_console):
    tab = open_console(network(FLEET)["HQ"].start())
    tab.navigate("queues")
    tab.page.clock.install()
    set_hidden_script = """(value) => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    tab.page.evaluate(set_hidden_script, False)
    tab.page.evaluate(set_hidden_script, True)
    expect(tab.page.get_by_role("banner")).to_contain_text("Not current")
    tab.page.evaluate(
        "window.fetchCount = 0; const original = fetch; "
        "window.fetch = (...args) => (fetchCount++, original(...args)); 0"
    )
    tab.page.clock.run_for(60_000)
    assert tab.page.evaluate("fetchCount") == 0
    tab.page.evaluate(set_hidden_script, False)
    expect(tab.page.get_by_role("banner")).to_contain_text("Live")
    assert tab.page.evaluate("fetchCount") > 0


def test_ages_use_node_clock(network, open_console):
    tab = open_console(network(FLEET)["HQ"].start())
    tab.page.clock.set_system_time(datetime.now() + timedelta(days=3))
    tab.navigate("")
    tab.wait_for_polls(2)
    expect(tab.main).to_contain_text(re.compile(r"up \d+[sm]"))


def test_updates_preserve_focus_selection_and_input(network, open_console):
    hq = network(FLEET)["HQ"].start()
    tab = open_console(hq)
    tab.navigate("channels")
    names = tab.page.locator("td.name")
    tab.page.get_by_label("Filter channels").fill(".to.hq")
    expect(names).to_have_text(["SHOP1.TO.HQ", "SHOP2.TO.HQ"])
    tab.get_link("SHOP2.TO.HQ").focus()
    tab.get_link("SHOP2.TO.HQ").evaluate("(link) => getSelection().selectAllChildren(link)")
    for request, expected_first_name in [(StopChannels, "SHOP2.TO.HQ"), (StartChannels, "SHOP1.TO.HQ")]:
        hq.client.call(request("SHOP2.TO.HQ"))
        expect(names.first).to_have_text(expected_first_name)
        expect(tab.get_link("SHOP2.TO.HQ")).to_be_focused()
        assert tab.page.evaluate("String(getSelection())") == "SHOP2.TO.HQ"
    expect(tab.page.get_by_label("Filter channels")).to_have_value(".to.hq")


def test_selection_survives_update_of_its_text_node(network, open_console):
    hq = network(FLEET)["HQ"].start()
    hq.client.put("till1@SHOP1", b"waits")
    tab = open_console(hq)
    problem_paragraph = tab.get_card("Problems").locator("li p")
    initial_text = problem_paragraph.evaluate(
        """({firstChild: text}) => {
            const start = text.data.indexOf("1 message");
            getSelection().setBaseAndExtent(text, start, text, start + 15);
            return text.data;
        }"""
    )
    expect(problem_paragraph).not_to_have_text(initial_text)
    assert tab.page.evaluate("String(getSelection())") == "1 message waits"


def test_keyboard_stops_and_starts_channel(network, open_console):
    hq = network(FLEET)["HQ"].start()
    tab = open_console(hq)
    keyboard = tab.page.keyboard

    def focus_and_activate(target, key="Tab"):
        target.wait_for()
        for _ in range(15):
            keyboard.press(key)
            if target.evaluate("(target) => target === document.activeElement"):
                return keyboard.press("Enter")
        pytest.fail(f"{key} never reached {target}")

    focus_and_activate(tab.get_link("Channels"), "Shift+Tab")
    tab.page.get_by_label("Filter channels").wait_for()
    keyboard.press("/")
    keyboard.type("HQ.TO.SHOP2")
    focus_and_activate(tab.get_button("Stop HQ.TO.SHOP2"))
    keyboard.press("Escape")
    expect(tab.get_button("Stop HQ.TO.SHOP2")).to_be_focused()
    assert hq.get_channel("HQ.TO.SHOP2").state == "inactive"
    keyboard.press("Enter")
    focus_and_activate(tab.page.get_by_role("dialog").get_by_role("button", name="Stop"))
    expect(tab.get_button("Start HQ.TO.SHOP2")).to_be_focused()
    keyboard.press("Space")
    hq.wait_for_state("HQ.TO.SHOP2", "inactive")
