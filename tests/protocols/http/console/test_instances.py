"""The console's panel for the instances of a highly available node, on a real PostgreSQL."""

from contextlib import closing

import pytest

from qmgr.demo.postgres import TemporaryPostgres
from tests.harness.files import FAST_RETRIES
from tests.harness.ha import HA_TABLES, HaCluster
from tests.harness.nodes import reserve_port
from tests.protocols.http.console.browser import PHONE

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

NETWORK = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.SHOP1]
[nodes.HQ]
address = ["<HQ>", "<HQb>"]
""" + HA_TABLES.replace('-a"\n', '-a"\nhttp = "<a>"\n').replace('-b"\n', '-b"\nhttp = "<b>"\n')


@pytest.fixture
def cluster(require_postgres, network):
    with (
        TemporaryPostgres(reserve_port()) as postgres,
        closing(HaCluster(network(NETWORK), postgres.get_connection_string())) as ha_cluster,
    ):
        yield ha_cluster


def test_overview_shows_the_roles_and_a_missing_standby(cluster, open_console):
    active, standby = cluster.start("a", "b")
    cluster.network.start("SHOP1")
    tab = open_console(active, "read", active.instance_name, **PHONE)
    rows = tab.get_card("Instances").locator("tbody tr")
    expect(rows.locator("[data-label=Instance]")).to_have_text(["a", "b"])
    active_role, standby_role = (
        rows.nth("ab".index(instance.instance_name)).locator("[data-label=Role]") for instance in (active, standby)
    )
    expect(active_role).to_have_text("active")
    expect(standby_role).to_have_text("standby")

    standby.stop()
    expect(standby_role).to_have_text("missing")
    expect(tab.get_card("Instances")).to_contain_text("It was stopped")
    expect(tab.get_card("Problems")).to_contain_text(f"qmgr ha forget {standby.instance_name}")
    assert tab.fits_viewport()

    tab.navigate("?on=SHOP1")
    expect(tab.main.get_by_role("heading", level=1)).to_have_text("SHOP1")
    expect(tab.get_card("Instances")).to_have_count(0)
