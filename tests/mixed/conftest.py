from contextlib import closing

import pytest

from tests.mixed.network import Network


@pytest.fixture
def fleet(tmp_path):
    with closing(Network(tmp_path)) as network:
        yield network
