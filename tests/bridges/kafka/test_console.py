"""The web console's page for a running Kafka source. It is in this directory so that it shares the broker."""

import re
import shutil

import pytest

from tests.protocols.http.console.browser import ConsoleTab, create_token, launch_chromium

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]

NETWORK_FILE = """insecure = true
[nodes.HQ]
http = "<http>"
[systems.web]
node = "HQ"
[systems.erp]
node = "HQ"
[classes.order]
[[routes]]
class = "order"
source = "web"
destination = "erp"
[kafka.sources.orders]
brokers = ["{address}"]
topic = "{topic}"
system = "web"
class = "order"
translator = "translators:throttle"
"""
TRANSLATORS = """
import os, time

def throttle(headers):
    if os.path.exists("throttle"):
        time.sleep(0.001)
"""


def test_running_source_shows_its_lag_and_is_stopped_and_started(network, broker):
    topic = broker.create_unique_topic()
    test_network = network(NETWORK_FILE.format(address=broker.address, topic=topic))
    (test_network.directory / "translators.py").write_text(TRANSLATORS)
    throttle_file = test_network.directory / "throttle"
    hq = test_network["HQ"].start()
    with launch_chromium() as browser:
        tab = ConsoleTab(browser, test_network.get_address("http")).sign_in(create_token(hq))
        tab.navigate("bridges")
        state, lag = (tab.get_row("Kafka source").locator(f"[data-label={label}]") for label in ("State", "Lag"))
        expect(state).to_have_text("running", timeout=120_000)
        expect(lag).to_have_text("0")

        # The throttled source needs at least 100 s for these records.
        throttle_file.touch()
        broker.produce_records(topic, [{"value": b"tea"}] * 100_000)
        expect(tab.get_row("Kafka source")).to_contain_text(re.compile(r"running\w+,\d{3}connected to the topic"))
        throttle_file.unlink()
        hq.wait_for_depth("erp", 100_000)
        expect(lag).to_have_text("0")

        tab.get_button("Stop orders").click()
        tab.confirm_dialog()
        expect(state).to_have_text("stopped")
        tab.get_button("Start orders").click()
        expect(state).to_have_text("running", timeout=120_000)
        tab.close()
