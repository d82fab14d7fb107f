"""A revocation survives the replacement of the data directory with an older copy."""

import shutil
from contextlib import closing

import pytest

from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from qmgr.errors import Conflict, Unauthorized
from qmgr.server.authentication import TokenService
from qmgr.server.revocations import FILE_NAME
from tests.harness.in_process import InProcessNode


class TokenNode(InProcessNode):
    def _start(self):
        super()._start()
        self.tokens = TokenService(self.broker)
        self.broker.register_handlers(self.tokens.get_handlers())
        self.tokens.reconfigure(self.network)()

    def create_token(self, name):
        return self.create_client().call(CreateToken(name, Scope.READ)).token

    def is_token_accepted(self, secret):
        try:
            return bool(self.tokens.authenticate(secret.encode()))
        except Unauthorized:
            return False

    def copy_directory(self, source, target):
        """Stop the node, replace `target` with a copy of `source`, and start it."""
        self.close()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        self._start()

    def get_problems(self):
        return [problem for problem in self.tokens.get_problems() if problem.subject == "tokens"]


@pytest.fixture
def node(tmp_path):
    with closing(TokenNode(tmp_path, "insecure = true\n[nodes.HQ]\n")) as token_node:
        yield token_node


@pytest.mark.parametrize("state", ["missing", "torn", "unwritable"])
def test_old_data_directory_does_not_undo_revocation(node, tmp_path, state):
    if state == "torn":
        (tmp_path / FILE_NAME).write_bytes(b"\n0123abc\xff")
    elif state == "unwritable":
        (tmp_path / FILE_NAME).mkdir()
    valid_token, revoked_token = node.create_token("grafana"), node.create_token("касса")
    node.copy_directory(tmp_path / "var/HQ", tmp_path / "monday")
    node.create_client().call(RevokeToken("касса"))
    node.copy_directory(tmp_path / "monday", tmp_path / "var/HQ")
    renewed_token = node.create_token("касса")
    node.restart()
    assert [node.is_token_accepted(secret) for secret in (valid_token, revoked_token, renewed_token)] == [
        True,
        False,
        True,
    ]
    assert node.get_problems() == []


def test_revoke_reports_unwritable_file_and_reload_records_it(node, tmp_path):
    for directory in tmp_path, tmp_path / "var":
        (directory / FILE_NAME).mkdir()
    secret = node.create_token("erp")
    with pytest.raises(Conflict, match=r"The token erp is revoked\. Cannot record"):
        node.create_client().call(RevokeToken("erp"))
    node.restart()
    assert not node.is_token_accepted(secret) and len(node.get_problems()) == 1

    (tmp_path / FILE_NAME).rmdir()
    node.tokens.reconfigure(node.network)()
    assert node.get_problems() == [] and (tmp_path / FILE_NAME).read_text().endswith(" erp")
