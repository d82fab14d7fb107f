"""The manager's reply to renewal requests that a hop or another shop could send in a node's name."""

import pytest
import trio

from qmgr import config
from qmgr.errors import Conflict, Forbidden
from qmgr.fleet import wire
from qmgr.fleet.certificates.signer import MAX_RECORDS, CertificateSigner
from qmgr.server.runtime import open_runtime
from qmgr.tls import signing
from qmgr.tls.credentials import Credentials
from tests.certificates.test_signatures import sign_request


@pytest.mark.slow
def test_shop_gets_certificates_only_for_its_own_name_and_at_bounded_rate(create_fleet):
    fleet = create_fleet()
    shop = Credentials.load(fleet.ca_dir / "SHOP1", "SHOP1")

    def create_request():
        chain, public_key, signature = sign_request(shop, signing.encode_public_key(signing.generate_key()))
        return wire.RenewalRequest(public_key, chain, signature)

    async def send_requests():
        async with open_runtime(config.load_network(fleet.network.path), "HQ") as runtime:
            signer = CertificateSigner(runtime)
            signer.load_issuer()
            for name in "SHOP2", "HQ":
                with pytest.raises(Forbidden, match="signed with the certificate of SHOP1"):
                    signer.serve_request(name, create_request())
            requests = [create_request() for _ in range(MAX_RECORDS)]
            chains = [signer.serve_request("SHOP1", request) for request in requests]
            assert [signer.serve_request("SHOP1", request) for request in requests] == chains
            with pytest.raises(Conflict, match="must wait"):
                signer.serve_request("SHOP1", create_request())
            assert [certificate.node for certificate in signer.list_certificates()] == ["SHOP1"] * MAX_RECORDS

    trio.run(send_requests)
