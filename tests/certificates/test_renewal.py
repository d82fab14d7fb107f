"""Real daemons renew their certificates through crashes, restores and unwritable directories."""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

from qmgr.api.fleet import PushFile
from qmgr.tls import files
from qmgr.tls.credentials import Credentials
from tests.certificates.fixtures import (
    NETWORK_FILE,
    add_settings,
    assert_messages_flow,
    create_released_ca,
    fetch_server_serial,
    find_problem,
    list_renewed_serials,
    wait_for_problem,
    wait_for_renewals,
)
from tests.harness import reserve_port, wait_until
from tests.harness.terminal import bind_cli

pytestmark = pytest.mark.slow


def get_tls_dir(node):
    return node.network.directory / "tls" / node.name


def read_metric(node, name):
    with urlopen(f"http://{node.network.get_address('http' + node.name)}/metrics", timeout=40) as response:
        lines = response.read().decode().splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(name)]


@pytest.mark.timeout(600)
def test_short_soak_passes():
    options = ["--lifetime", "10", "--duration", "10", "--grace", "40", "--kills", "0"]
    command = [sys.executable, "-m", "tests.soak.certificates", *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "Passed: " in result.stdout, result.stdout + result.stderr


def test_node_behind_hop_renews_with_names_from_managers_file(create_fleet):
    fleet = create_fleet()
    (fleet.ca_dir / files.CA_KEY).unlink()
    fleet["SHOP2"].network.write(add_settings(fleet.text, "SHOP2", 'tls_hosts = ["hq.example.com"]'))
    hq, _, shop = fleet.start("HQ", "REGION", "SHOP2")
    fleet.request_renewal("SHOP2", "shop2.example.com")
    serial = wait_for_renewals(shop)
    wait_until((get_tls_dir(shop) / files.RENEWAL).exists)
    credentials = Credentials.load(get_tls_dir(shop), "SHOP2")
    assert (credentials.identity.names, credentials.identity.server_names) == (("SHOP2",), {"shop2.example.com"})
    assert [f"{credentials.identity.serial:x}"] == fleet.list_signed_serials("SHOP2") == [serial]
    assert_messages_flow(hq, shop)

    # The running manager revokes the renewal without the CA's key, and the hop learns of it without a push.
    assert f"certificate {serial} is revoked" in bind_cli(hq)("tls", "revoke", "SHOP2").out
    wait_until(lambda: "revoked" in shop.get_channel("SHOP2.TO.REGION").reason)
    rows = bind_cli(hq)("tls", "list", "--json").json
    assert {row["status"] for row in rows if row["node"] == "SHOP2"} == {"revoked"}


def test_request_is_repeated_with_same_key_after_lost_reply_and_crash(create_fleet):
    fleet = create_fleet()
    issuer_path = get_tls_dir(fleet.hq) / files.ISSUER
    hq, shop = fleet.start("HQ", "SHOP1")
    issuer_pem = issuer_path.read_bytes()
    issuer_path.unlink()
    hq.reload()
    # The certificate was issued for 820 days, so a shorter lifetime makes it due.
    shop.network.write(add_settings(fleet.text, "SHOP1", 'certificate_lifetime = "10s"'))
    shop.reload()
    assert "qmgr tls issuer" in wait_for_problem(shop, "certificate renewal", "HQ has no issuer")
    assert "SHOP1" in wait_for_problem(hq, "certificate renewal")
    shop.kill()
    shutil.copytree(shop.data, shop.data.with_name("before-reply"), ignore=shutil.ignore_patterns("*.sock"))

    issuer_path.touch(0o600)
    issuer_path.write_bytes(issuer_pem)
    hq.reload()
    (serial,) = wait_until(lambda: fleet.list_signed_serials("SHOP1"))
    # The directory is not writable, so the store alone has the renewal.
    (get_tls_dir(shop) / f".{files.RENEWAL}.new").mkdir()
    shop.start()
    wait_for_renewals(shop)
    wait_until(lambda: shop.read_log_events("renewed certificate kept only in the store"))
    shop.kill()
    renewal_count = len(list_renewed_serials(shop))

    # The manager's reply is confirmed, and the store from before it has only the pending key.
    shutil.rmtree(shop.data)
    shop.data.with_name("before-reply").rename(shop.data)
    shop.start()
    wait_for_renewals(shop, renewal_count + 1)
    assert list_renewed_serials(shop)[0] == list_renewed_serials(shop)[renewal_count] == serial
    assert_messages_flow(hq, shop)


def test_renewal_outlasts_loss_of_store_or_of_its_copy(create_fleet):
    fleet = create_fleet()
    fleet.issue_certificate("SHOP1", days=100)
    hq, shop = fleet.start("HQ", "SHOP1")
    original_expiry = shop.get_status().certificate_expires
    fleet.request_renewal("SHOP1", "shop1.example.com")
    wait_for_renewals(shop)
    renewed_expiry, copy_path = shop.get_status().certificate_expires, get_tls_dir(shop) / files.RENEWAL
    assert renewed_expiry > original_expiry
    for lose_state in copy_path.unlink, lambda: shutil.rmtree(shop.data):
        wait_until(copy_path.exists)
        shop.kill()
        lose_state()
        assert shop.start().get_status().certificate_expires == renewed_expiry
    assert_messages_flow(hq, shop)
    assert len(fleet.list_signed_serials("SHOP1")) == 1


def test_failing_renewal_has_metrics_until_upgrade_step(create_fleet):
    text = add_settings(add_settings(NETWORK_FILE, "HQ", 'http = "<httpHQ>"'), "SHOP1", 'http = "<httpSHOP1>"')
    fleet = create_fleet(text, create_released_ca)
    hq, shop = fleet.start("HQ", "SHOP1")
    shop.network.write(add_settings(text, "SHOP1", 'certificate_lifetime = "10s"'))
    assert read_metric(shop, "qmgr_certificate_renewal_failing") == [0]
    shop.reload()
    wait_until(lambda: read_metric(shop, "qmgr_certificate_renewal_failing") == [1])
    wait_until(lambda: read_metric(hq, "qmgr_peer_certificate_renewal_failing") == [1])
    bind_cli(hq)("tls", "issuer")
    hq.reload()
    wait_for_renewals(shop)
    shop.network.write(text)
    shop.reload()
    wait_until(lambda: read_metric(hq, "qmgr_peer_certificate_renewal_failing") == [0])
    wait_until(lambda: not find_problem(shop, "certificate renewal"))


def test_fleet_moves_to_new_issuer_before_previous_one_is_revoked(create_fleet):
    fleet = create_fleet()
    hq, shop = fleet.start("HQ", "SHOP1")
    fleet.request_renewal("SHOP1", "shop1.example.com")
    wait_for_renewals(shop)
    bind_cli(hq)("tls", "issuer")
    hq.reload()
    wait_for_renewals(shop, 2)
    assert "is revoked" in bind_cli(hq)("tls", "issuer", "--revoke-previous").out
    bind_cli(hq)("config", "push")
    assert_messages_flow(hq, shop)


@pytest.mark.parametrize("is_released_ca", [False, True])
def test_clients_that_trust_only_the_root_keep_working(create_fleet, is_released_ca):
    ports = reserve_port(), reserve_port()
    text = add_settings(NETWORK_FILE, "HQ", f'http = "0.0.0.0:{ports[0]}"\nclient_listen = "0.0.0.0:{ports[1]}"')
    fleet = create_fleet(text, **({"create_ca": create_released_ca} if is_released_ca else {}))
    hq, ca_file = fleet.hq, fleet.ca_dir / files.CA_CERTIFICATE
    bind_cli(hq)("tls", "issuer")

    def fetch_serials(host="localhost"):
        return {fetch_server_serial(port, ca_file, host) for port in ports}

    original_serial = fleet.issue_certificate("HQ").serial
    hq.start()
    fleet.request_renewal("HQ", "hq.example.com")
    renewed_serial = wait_for_renewals(hq)
    # Some clients refuse a self-issued issuer, so they keep the directory's certificate while that is valid.
    assert fetch_serials() == {original_serial if is_released_ca else renewed_serial}

    fleet.network.write(text)
    original_serial = fleet.issue_certificate("HQ", more_hosts=["alias.example.com"]).serial
    fleet.request_renewal("HQ", "hq.example.com")
    wait_for_renewals(hq, 2)
    assert fetch_serials("alias.example.com") == {original_serial}

    # A manager whose certificate expired while it was stopped renews it without help.
    hq.kill()
    fleet.issue_certificate("HQ", days=-0.5)
    hq.start()
    renewed_serial = wait_for_renewals(hq, 3)
    assert fetch_serials("hq.example.com") == {renewed_serial}


def test_manager_signs_again_what_it_signed_with_certificate_that_has_expired(create_fleet):
    fleet = create_fleet()
    hq, region, shop = fleet.start("HQ", "REGION", "SHOP2")
    issuer_path = get_tls_dir(hq) / files.ISSUER
    hq.kill()
    fleet.issue_certificate("HQ", days=-0.5)
    issuer_path.rename(issuer_path.with_name("unused"))
    hq.start().client.call(PushFile())

    # With its issuer, a manager whose certificate expired while it was down renews it, and its peers accept it again.
    hq.kill()
    issuer_path.with_name("unused").rename(issuer_path)
    wait_for_renewals(hq.start())
    wait_until(lambda: shop.read_log_events("push received"), lambda: shop.log_path.read_text())
    assert "expired on" in shop.read_log_events("push ignored")[0]["reason"]
    wait_until(lambda: not find_problem(shop, "push signature"))
    assert_messages_flow(hq, shop)
    bind_cli(hq)("--on", "SHOP2", "token", "create", "reader", "--read", "--timeout", "2m")
    assert "reader" in bind_cli(hq)("--on", "SHOP2", "token", "list", "--timeout", "2m").out
    assert not region.get_status().dead
