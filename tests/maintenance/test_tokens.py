"""The effect of a restore on the HTTP API's tokens."""

import os
import shutil

import pytest

from qmgr.api.tokens import CreateToken, ListTokens, RevokeToken, Scope
from qmgr.maintenance.backup import create_backup
from qmgr.store.files import DATA_FILE
from tests.harness.files import ONE_NODE
from tests.protocols.http.fixtures import create_http_client

pytestmark = pytest.mark.slow


@pytest.fixture
def hq(network):
    return network(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nhttp = "<http>"')).start("HQ")[0]


def create_token(hq, name):
    return hq.client.call(CreateToken(name, Scope.READ)).token


def is_token_accepted(hq, token):
    with create_http_client(f"http://{hq.network.get_address('http')}", token) as client:
        return {200: True, 401: False}[client.get("/v1/queues").status_code]


def test_restore_preserves_current_tokens(hq, tmp_path):
    valid_token, revoked_token = create_token(hq, "grafana"), create_token(hq, "erp")
    create_backup("HQ", hq.data, tmp_path / "monday")
    hq.client.call(RevokeToken("erp"))
    renewed_token = create_token(hq, "erp")
    hq.kill()
    assert "revoked since: erp." in hq.run_cli("restore", tmp_path / "monday").stdout
    hq.start()
    assert [is_token_accepted(hq, token) for token in (valid_token, revoked_token, renewed_token)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "destroy_store",
    [shutil.rmtree, lambda data_directory: os.truncate(data_directory / DATA_FILE, 9000)],
    ids=["deleted", "truncated"],
)
def test_without_old_store_backup_tokens_are_restored_only_on_request(hq, tmp_path, destroy_store):
    token = create_token(hq, "erp")
    create_backup("HQ", hq.data, tmp_path / "monday")
    hq.stop()
    destroy_store(hq.data)
    assert "revoked since: erp." in hq.run_cli("restore", tmp_path / "monday").stdout
    assert hq.start().connect().call(ListTokens()) == []
    hq.stop()
    hq.run_cli("restore", tmp_path / "monday", "--backup-tokens")
    assert is_token_accepted(hq.start(), token)
