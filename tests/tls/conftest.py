"""A CA, and the credentials of two nodes."""

import pytest

from qmgr.tls import authority
from tests.tls.loopback import issue_credentials


@pytest.fixture
def ca_dir(tmp_path):
    authority.create_ca(tmp_path / "tls")
    return tmp_path / "tls"


@pytest.fixture
def hq(ca_dir):
    return issue_credentials(ca_dir, "HQ")


@pytest.fixture
def shop(ca_dir):
    return issue_credentials(ca_dir, "SHOP1")
