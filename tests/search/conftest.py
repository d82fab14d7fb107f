import pytest

from tests.queues.dedupe.network import Network


@pytest.fixture
def pair(tmp_path):
    """HQ and SHOP, in process."""
    network = Network(tmp_path, {})
    yield network
    network.close()
