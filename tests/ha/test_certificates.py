"""A renewed certificate and an invitation follow a failover, as does signing for a node behind a hop."""

import pytest

from qmgr.api.certificates import InviteNode
from qmgr.api.fleet import OnNode, PushFile
from qmgr.api.tokens import InstallToken, ListTokens, Scope
from qmgr.fleet.certificates.join_protocol import InvitationCode
from qmgr.fleet.certificates.joining import join_network
from qmgr.tls import files
from tests.certificates.fixtures import add_settings, fetch_server_serial, list_renewed_serials, wait_for_renewals
from tests.harness import reserve_port, wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.ha import HA_TABLES

NETWORK_FILE = f"""managed_by = "HQ"
[nodes.SHOP1]
[nodes.HQ]
address = ["<HQ>", "<HQb>"]
{HA_TABLES}"""


@pytest.mark.slow
def test_renewal_and_invitation_follow_failover_with_unwritable_directory(ha_cluster, tmp_path):
    ports, text = {"a": reserve_port(), "b": reserve_port()}, NETWORK_FILE
    for name, port in ports.items():
        text = add_settings(text, f"HQ.ha.instances.{name}", f'http = "0.0.0.0:{port}"')
    cluster = ha_cluster(add_settings(text, "HQ", 'tls_hosts = ["localhost"]'))
    cluster.network.issue_certificates()
    tls_dir = cluster.network.directory / "tls/HQ"
    (tls_dir / f".{files.RENEWAL}.new").mkdir()
    active, standby = cluster.start("a", "b")
    cluster.network.write(add_settings(text, "HQ", 'tls_hosts = ["localhost", "hq.example.com"]'))
    active.reload()
    serial = wait_for_renewals(active)
    code = active.client.call(InviteNode("SHOP1")).code

    def fetch_standby_serial():
        return fetch_server_serial(ports[standby.instance_name], tls_dir / files.CA_CERTIFICATE)

    wait_until(lambda: fetch_standby_serial() == serial)
    active.kill()
    assert cluster.wait_for_active(excluded=active) is standby
    assert (fetch_standby_serial(), list_renewed_serials(standby)) == (serial, [])
    assert join_network(InvitationCode.decode_text(code), tmp_path / "shop" / "qmgr.toml").is_file_new


@pytest.mark.slow
def test_node_behind_hop_accepts_commands_and_pushes_after_renewal_and_failover(ha_cluster):
    hop_tables = f'{FAST_RETRIES}\n[nodes.REGION]\naddress = "<REGION>"\n[nodes.SHOP1]\nvia = "REGION"\n'
    text = NETWORK_FILE.replace("[nodes.SHOP1]\n", hop_tables)
    cluster = ha_cluster(text)
    cluster.network.issue_certificates()
    active, standby = cluster.start("a", "b")
    _, shop = cluster.network.start("REGION", "SHOP1")
    cluster.network.write(add_settings(text, "HQ", 'tls_hosts = ["hq.example.com"]'))
    active.reload()
    wait_for_renewals(active)
    active.kill()
    assert cluster.wait_for_active(excluded=active) is standby
    standby.client.call(PushFile())
    wait_until(lambda: shop.read_log_events("push received"), shop.log_path.read_text)
    request = InstallToken("admin", Scope.READ, secret_hash="0" * 64)
    standby.connect(timeout=90).call(OnNode.from_request("SHOP1", request, timeout=60))
    assert [token.name for token in shop.client.call(ListTokens())] == ["admin"]
