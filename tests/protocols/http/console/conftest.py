import shutil

import pytest

from tests.protocols.http.console.browser import ConsoleTab, create_token, launch_chromium


@pytest.fixture(scope="module")
def browser():
    """The scope is one module, because Playwright owns this thread's event loop while it runs."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with launch_chromium() as launched_browser:
        yield launched_browser


@pytest.fixture
def open_console(browser):
    """Open a node's console, signed in unless `scope` is None. A browser error or external request fails the test."""
    tabs = []

    def open_tab(node, scope="operate", address="http", **context):
        tabs.append(tab := ConsoleTab(browser, node.network.get_address(address), **context))
        return tab.sign_in(create_token(node, scope)) if scope else tab

    yield open_tab
    for tab in tabs:
        tab.close()
