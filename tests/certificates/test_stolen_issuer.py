"""Replacing a stolen issuer ends the revocations that it has signed. Any other replacement keeps them."""

import shutil

import msgspec
import pytest
import trio

from qmgr import config
from qmgr.api.certificates import ListCertificates, RevokeNode
from qmgr.errors import Forbidden
from qmgr.fleet import wire
from qmgr.fleet.certificates.revocations import RevocationLedger
from qmgr.fleet.certificates.signer import CertificateSigner
from qmgr.server.runtime import open_runtime
from qmgr.tls import authority, files, serials, signing
from qmgr.tls.credentials import Credentials
from qmgr.tls.issuer import load_issuer
from qmgr.tls.signatures import sign_data
from tests.certificates.fixtures import assert_messages_flow, wait_for_problem
from tests.harness import wait_until

pytestmark = pytest.mark.slow
FAR_FUTURE = 1 << 61


def read_issuer(fleet):
    return load_issuer(fleet.ca_dir / "HQ", Credentials.load(fleet.ca_dir / "HQ", "HQ"))


def replace_issuer(fleet):
    authority.create_issuer(fleet.ca_dir, fleet.ca_dir / "HQ", is_previous_stolen=True)


def sign_notice(issuer, cutoffs):
    data = msgspec.msgpack.encode(cutoffs)
    return wire.RevocationNotice(data, issuer.certificate_pem, sign_data(issuer.key, "revocation notice", data))


def run_with_ledger(node, function):
    """Return `function(ledger, runtime)` for the stopped `node`, and commit its changes."""

    async def run_function():
        async with open_runtime(config.load_network(node.network.path), node.name) as runtime:
            runtime.start()
            result = await runtime.driver.call_when_ready(lambda: function(RevocationLedger(runtime), runtime))
            await runtime.driver.wait_for_commit()
        return result

    return trio.run(run_function)


def test_new_issuer_ends_forged_revocations_and_keeps_genuine_ones(create_fleet):
    fleet = create_fleet()
    # SHOP2 refuses its hop, and the hop refuses SHOP2. The revocation of HQ would cut off both.
    cutoffs = {"HQ": FAR_FUTURE, "REGION": FAR_FUTURE, "SHOP2": FAR_FUTURE}
    notice = sign_notice(read_issuer(fleet), cutoffs)
    for name in "REGION", "SHOP2":
        run_with_ledger(fleet[name], lambda ledger, _: ledger.receive_notice(notice))
    hq, region = fleet.start("HQ", "REGION")
    shop = fleet["SHOP2"].start()
    hq.client.call(RevokeNode("SHOP1"))
    wait_until(lambda: "revoked" in shop.get_channel("SHOP2.TO.REGION").reason)

    replace_issuer(fleet)
    hq.reload()
    wait_until(lambda: fleet.get_row("SHOP2").version, lambda: shop.get_channel("SHOP2.TO.REGION"))
    assert_messages_flow(hq, shop)
    assert list(hq.client.call(ListCertificates()).cutoffs) == ["SHOP1"]
    region.kill()
    assert run_with_ledger(region, lambda _, runtime: list(runtime.certificate_store.cutoffs)) == ["SHOP1"]


def test_manager_carries_only_its_own_revocations_over_to_new_issuer(create_fleet):
    fleet = create_fleet()
    now = serials.read_time_after()
    notice = sign_notice(read_issuer(fleet), {"SHOP1": now + 1, "SHOP2": now, "REGION": FAR_FUTURE})

    def recover_notice(ledger, runtime):
        ledger.recover_notice(notice)
        ledger.add_own_cutoffs({"SHOP1": now})
        return dict(runtime.certificate_store.cutoffs)

    assert run_with_ledger(fleet.hq, recover_notice) == {"SHOP1": now + 1, "SHOP2": now}
    issuer_path = fleet.ca_dir / "HQ" / files.ISSUER
    previous_pem = issuer_path.read_bytes()
    replace_issuer(fleet)
    wait_for_problem(fleet.hq.start(), "revocations", "SHOP2")
    issuer_path.write_bytes(previous_pem)
    fleet.hq.reload()
    wait_for_problem(fleet.hq, "issuer", "has been replaced")
    fleet.hq.kill()
    assert run_with_ledger(fleet.hq, recover_notice) == {"SHOP1": now}


@pytest.mark.parametrize("had_stolen_issuer", [False, True])
def test_revocation_survives_loss_of_managers_store_and_issuer(create_fleet, had_stolen_issuer):
    fleet = create_fleet()
    if had_stolen_issuer:
        replace_issuer(fleet)
    hq, _ = fleet.start("HQ", "REGION")
    hq.client.call(RevokeNode("SHOP2"))
    wait_until(lambda: fleet["REGION"].read_log_events("certificates revoked"))
    hq.kill()
    shutil.rmtree(config.load_network(fleet.network.path).nodes["HQ"].data)
    shutil.rmtree(fleet.ca_dir / "HQ")
    fleet.issue_certificate("HQ")
    fleet.start("HQ")
    # The restart makes REGION send a report immediately.
    fleet["REGION"].kill()
    fleet.start("REGION")
    wait_until(lambda: list(hq.client.call(ListCertificates()).cutoffs) == ["SHOP2"])
    shop = fleet["SHOP2"].start()
    wait_until(lambda: "revoked" in shop.get_channel("SHOP2.TO.REGION").reason)


def test_new_issuer_keeps_revocations_that_manager_did_not_make(create_fleet):
    fleet = create_fleet()
    notice = sign_notice(read_issuer(fleet), {"SHOP1": serials.read_time_after()})
    assert run_with_ledger(fleet.hq, lambda ledger, _: ledger.recover_notice(notice))
    for options, expected_nodes in ((), ["SHOP1"]), (("--stolen",), []):
        fleet.hq.run_cli("tls", "issuer", *options)
        assert list(fleet.hq.start().client.call(ListCertificates()).cutoffs) == expected_nodes
        fleet.hq.kill()


def test_certificate_with_future_enrolment_time_is_not_renewed(create_fleet):
    fleet = create_fleet()
    issuer, key = read_issuer(fleet), signing.generate_key()
    key_pair = signing.KeyPair(issuer.certify_key(key.public_key(), "SHOP1", [], 3600, FAR_FUTURE), key)
    public_key = signing.encode_public_key(signing.generate_key())
    chain, signature = key_pair.certificate_pem + issuer.certificate_pem, sign_data(key, "renewal request", public_key)

    def request_renewal(_, runtime):
        signer = CertificateSigner(runtime)
        signer.load_issuer()
        with pytest.raises(Forbidden, match="enrolment time in the future"):
            signer.serve_request("SHOP1", wire.RenewalRequest(public_key, chain, signature))
        return signer.list_certificates()

    assert run_with_ledger(fleet.hq, request_renewal) == []
