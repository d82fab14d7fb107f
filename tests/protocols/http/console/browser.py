"""Launches Chromium, and drives the console in one of its tabs."""

import shutil
from contextlib import contextmanager
from itertools import count

from qmgr.api.tokens import CreateToken, Scope

DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
_token_numbers = count(1)


@contextmanager
def launch_chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=40_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


def create_token(node, scope=Scope.OPERATE, system=None, **options):
    return node.client.call(CreateToken(f"{scope}{next(_token_numbers)}", scope, system, **options)).token


class ConsoleTab:
    """One browser tab. It records each request that the page makes, and each error that the browser reports."""

    def __init__(self, browser, address, scheme="http", **context):
        self.url = f"{scheme}://{address}/"
        self.page = browser.new_context(**DESKTOP | context).new_page()
        self.page.set_default_timeout(60_000)
        self._has_touch = context.get("has_touch", False)
        self.requests, self.errors = [], []
        #: The load errors that the test provokes: HTTP statuses, or "net::" for a node that is not running.
        self.expected_errors = []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))
        self.page.goto(self.url)
        self.main = self.page.get_by_role("main")
        self.notification = self.page.locator("#notifications")

    def sign_in(self, token):
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        return self

    def navigate(self, location):
        """Open `location`, and wait until the page has its data or its error."""
        self.page.get_by_role("navigation").wait_for()
        self.page.evaluate(
            """(hash) => location.hash === hash || new Promise((resolve) => {
                addEventListener("hashchange", () => resolve(), {once: true});
                location.hash = hash;
            })""",
            f"#/{location}",
        )
        self.page.locator("main[aria-busy=false]").wait_for()

    def wait_for_polls(self, count):
        """Wait until the page has polled the node `count` more times."""
        for _ in range(count):
            self.page.wait_for_event("response", lambda response: "/v1/status" in response.url)

    def get_link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def get_card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def get_row(self, text):
        return self.page.locator("tbody tr").filter(has_text=text)

    def confirm_dialog(self):
        """Accept the open dialog. Chromium counts two taps as a double tap even if a mouse click lies between them."""
        button = self.page.get_by_role("dialog").get_by_role("button").last
        if self._has_touch:
            button.tap()
        else:
            button.click()

    def download_body(self):
        """Download the body on a message's page, and return the file's name and content."""
        with self.page.expect_download(timeout=120_000) as download_info:
            self.get_button("Download").click()
        return download_info.value.suggested_filename, download_info.value.path().read_bytes()

    def list_change_requests(self):
        return [request.url for request in self.requests if request.method != "GET"]

    def fits_viewport(self):
        return self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]

    def close(self):
        """Close the tab, and assert that it made no external request and had no unexpected error."""
        self.page.context.close()
        assert [item.url for item in self.requests if not item.url.startswith(self.url)] == []
        load_error_text = "Failed to load resource"
        expected_errors = [
            item
            for item in self.errors
            if load_error_text in item and any(str(code) in item for code in self.expected_errors)
        ]
        assert self.errors == expected_errors
