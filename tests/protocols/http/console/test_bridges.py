"""The page of the bridges, for every family. tests/bridges/kafka/test_console.py has a running Kafka source."""

import pytest

from tests.protocols.http.console.files import BRIDGE, FLEET

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

#: Three bridges with one name, of which only the file destination can run.
BRIDGES = f"""{BRIDGE}
[files.destinations.web]
system = "erp"
directory = "in"
[sql.sources.web]
system = "erp"
url = "sqlite:///missing/erp.db"
"""


def test_bridges_of_every_family_show_their_state_and_are_operated_separately(network, open_console):
    pytest.importorskip("sqlalchemy")
    test_network = network(FLEET + BRIDGES)
    (test_network.directory / "in").mkdir()
    hq = test_network["HQ"].start()
    tab = open_console(hq)
    tab.navigate("kafka")
    kafka_row, file_row, sql_row = (
        tab.page.locator("tbody tr", has=tab.page.get_by_text(kind, exact=True))
        for kind in ("Kafka source", "file destination", "SQL source")
    )
    for row, state in [(kafka_row, "retrying"), (sql_row, "retrying"), (file_row, "running")]:
        expect(row.locator("[data-label=State]")).to_have_text(state)
        expect(row.locator("[data-label=Reason]")).not_to_be_empty()

    for stopped_count, row in enumerate([file_row, sql_row, kafka_row], 1):
        row.get_by_role("button", name="Stop").click()
        tab.confirm_dialog()
        expect(row.get_by_role("button", name="Start")).to_be_visible()
        expect(row).to_contain_text("stopped by")
        assert [part.state for part in hq.get_status().parts].count("stopped") == stopped_count

    hq.client.put_many("erp", [b"tea"] * 3)
    expect(file_row.locator("[data-label=Lag]")).to_have_text("3")
    file_row.get_by_role("button", name="Start").click()
    expect(file_row.locator("[data-label=Lag]")).to_have_text("0")
    expect(tab.main.get_by_role("button", name="Start")).to_have_count(2)
