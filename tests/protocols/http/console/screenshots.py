"""Regenerates docs/images from real daemons: `python -m tests.protocols.http.console.screenshots`."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.harness import Network
from tests.harness.pages import ROOT
from tests.protocols.http.console.browser import ConsoleTab, create_token, launch_chromium
from tests.protocols.http.console.retail_fleet import RetailFleet

#: How long the plot collects samples before the screenshot.
SAMPLING_TIME_MS = 27_000


def take_screenshot(browser, name, height, shop_count, **faults):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = RetailFleet(lambda text: Network(directory, text), shop_count, **faults)
        stack.callback(fleet.network.close)
        stack.enter_context(fleet).start().start_traffic()
        tab = ConsoleTab(browser, fleet.address, viewport={"width": 1440, "height": height})
        tab.sign_in(create_token(fleet.hq)).page.wait_for_timeout(SAMPLING_TIME_MS)
        tab.page.screenshot(path=ROOT / "docs" / "images" / name, full_page=True)
        tab.close()


if __name__ == "__main__":
    with launch_chromium() as browser:
        take_screenshot(browser, "console-small.png", 630, 3, offline=[2], failing=[3])
        take_screenshot(
            browser, "console.png", 1130, 300, offline=[17, 88, 142, 231], stopped=[64], failing=[9, 120, 205]
        )
