import shutil

import pytest

from tests.queues.dedupe.network import Network
from tests.simulation.simulation import create_temporary_directory


@pytest.fixture
def create_network():
    directory, networks = create_temporary_directory(), []

    def create_tracked_network(**hq_settings):
        networks.append(Network(directory, hq_settings))
        return networks[-1]

    yield create_tracked_network
    for network in networks:
        network.close()
    shutil.rmtree(directory)


@pytest.fixture
def network(create_network):
    return create_network()
