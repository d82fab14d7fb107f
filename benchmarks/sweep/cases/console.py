"""Sweep cases for the web console, in Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from benchmarks.sweep.cases.http import HttpNode
from benchmarks.sweep.fixtures import build_retail_network, put_messages
from benchmarks.sweep.profiles import DEFAULT_PROFILE
from benchmarks.sweep.trial import Case, Trial

if TYPE_CHECKING:
    from playwright.sync_api import Page

FAILED_PER_SHOP = 10
#: Maps each page's path to a text that it shows once its data has loaded.
PAGES = {"": "SHOP", "channels": ".TO.", "queues": "SHOP", "failed": "erp", "routes": "till-SHOP"}
_NAVIGATE_SCRIPT = """(path) => new Promise((done) => {
    addEventListener("hashchange", () => done(), {once: true});
    location.hash = path;
})"""


def get_skip_reason() -> str | None:
    """Return the missing dependencies as text, or None if the browser is available."""
    return None if find_spec("playwright") and shutil.which("chromium") else "it needs playwright and chromium."


@contextmanager
def open_console(node: HttpNode) -> Iterator["Page"]:
    """Yield a browser page that is signed in to the console of `node`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page()
        page.goto(f"http://{node.address}/#/trace")
        page.get_by_label("Token").fill(node.token)
        page.keyboard.press("Enter")
        page.get_by_role("navigation").wait_for()
        yield page


def measure_pages(trial: Trial) -> None:
    """Time the loading of each page in `PAGES` with `trial.size` shops."""
    node = HttpNode(trial, build_retail_network(trial.size))
    node.client.publish("price", b"2.40", source="erp")
    put_messages(
        node.client,
        (spec._replace(queue="erp") for spec in DEFAULT_PROFILE.create_messages(trial.size * FAILED_PER_SHOP)),
    )
    while messages := node.client.get("erp", 1000):
        node.client.fail(messages, "no such product")
    with open_console(node) as page:
        for _ in trial.iter_runs():
            for path, text in PAGES.items():
                with trial.time_step(f"open {path or 'overview'}"):
                    page.evaluate(_NAVIGATE_SCRIPT, f"#/{path}")
                    page.locator("main[aria-busy=false]", has_text=text).wait_for()


CASES = [Case("console/many-shops", measure_pages, 30, "shops", get_skip_reason)]
