"""The console's static files."""

import re

from qmgr.cli.fleet_remote import REMOTE_COMMANDS
from tests.harness.pages import ROOT
from tests.protocols.http.console.files import FLEET
from tests.protocols.http.fixtures import create_http_client

CONSOLE_DIRECTORY = ROOT / "qmgr" / "protocols" / "http" / "console"


def test_node_serves_exactly_the_assets_that_page_references(network):
    test_network = network(FLEET)
    test_network.start("HQ")
    with create_http_client(f"http://{test_network.get_address('http')}") as anonymous_client:
        page = anonymous_client.get("/")
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        pending_urls, served_paths = (
            [page.url.join(path) for path in re.findall(r'(?:href|src)="(.*?)"', page.text)],
            set(),
        )
        while pending_urls:
            url = pending_urls.pop()
            if url.path not in served_paths:
                served_paths.add(url.path)
                text = anonymous_client.get(url).raise_for_status().text
                pending_urls += [url.join(path) for path in re.findall(r'from "(\..*?)";', text)]
        assert anonymous_client.get("/console/handlers.py").status_code == 404
    asset_files = {file for pattern in ("*.js", "*.css", "*.svg") for file in CONSOLE_DIRECTORY.rglob(pattern)}
    assert {CONSOLE_DIRECTORY / path.removeprefix("/console/") for path in served_paths} == asset_files


def test_advice_for_another_node_adds_on_to_every_remote_command():
    source = (CONSOLE_DIRECTORY / "components" / "problems.js").read_text(encoding="utf-8")
    pattern = re.search(r"NODE_COMMAND_PATTERN =\s+/(.*)/;", source)[1]
    assert [name for name in REMOTE_COMMANDS if not re.match(pattern, f"qmgr {name} list")] == []
    assert not re.match(pattern, "qmgr config push")
