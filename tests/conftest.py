import os
import shutil
from itertools import count

import pytest

from tests.harness import Network

# Hundreds of daemons start, and each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _manage_networks(directory):
    networks, numbers = [], count()

    def create_network(text, addresses=None):
        """Pass another network's `addresses` to create a second file for the same nodes."""
        networks.append(Network(directory / f"net{next(numbers)}", text, addresses))
        return networks[-1]

    yield create_network
    for test_network in networks:
        test_network.close()
        shutil.rmtree(test_network.directory / "var", ignore_errors=True)
    for log in directory.glob("net*/*.log"):
        text = log.read_text(errors="replace")
        assert "Traceback" not in text, text


@pytest.fixture
def network(tmp_path):
    """A function that creates a `Network` from a network file's text. Its daemons are killed after the test."""
    yield from _manage_networks(tmp_path)


@pytest.fixture(scope="module")
def module_network(tmp_path_factory):
    """The module-scoped version of `network`, for daemons that a module's tests share."""
    yield from _manage_networks(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def require_postgres():
    """Skip the test if PostgreSQL is not installed, or fail it if `QMGR_REQUIRE_POSTGRES` is set, as it is in CI."""
    from qmgr.demo.postgres import find_postgres_programs

    if find_postgres_programs() is None:
        report = pytest.fail if os.environ.get("QMGR_REQUIRE_POSTGRES") else pytest.skip
        report("PostgreSQL's server programs are not installed. On Debian, run: apt install postgresql")
