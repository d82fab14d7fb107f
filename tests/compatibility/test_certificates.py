"""A hop of release 0.1.0, under a CA of that release, accepts renewed certificates and their revocation."""

import pytest

from qmgr.tls import files
from tests.certificates.fixtures import (
    NETWORK_FILE,
    RenewingFleet,
    add_settings,
    assert_messages_flow,
    create_released_ca,
    wait_for_problem,
    wait_for_renewals,
)
from tests.compatibility.fleet import MixedVersionFleet
from tests.harness import reserve_port, wait_until
from tests.harness.terminal import bind_cli


@pytest.mark.slow
def test_released_hop_accepts_renewals_until_they_are_revoked(network, release_directory):
    fleet = RenewingFleet(network, NETWORK_FILE.replace("REGION", "OLD"), create_released_ca)
    hop = fleet["OLD"]
    bind_cli(fleet.hq)("tls", "issuer")
    MixedVersionFleet(hop.network, release_directory).start("OLD")
    hq, shop = fleet.start("HQ", "SHOP2")
    # The hop would refuse a push of tls_hosts, so other addresses make the certificates outdated.
    text = add_settings(fleet.text, "HQ", f'http = "localhost:{reserve_port()}"')
    fleet.network.write(add_settings(text, "SHOP2", 'http = "<shopHttp>"'))
    hq.reload()
    wait_for_renewals(hq)
    wait_for_renewals(shop)
    assert_messages_flow(hq, shop)
    assert "OLD" in wait_for_problem(hq, "certificate renewal", "Release 0.1.0")

    bind_cli(hq)("tls", "revoke", "SHOP2")
    bind_cli(hq)("config", "push")
    wait_until(lambda: "revoked" in shop.get_channel("SHOP2.TO.OLD").reason)
    assert (hop.network.directory / "tls/OLD" / files.REVOCATIONS).exists()
    assert fleet.get_row("OLD").dead == 0
