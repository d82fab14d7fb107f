"""Provides the `start_fleet` fixture."""

import pytest

from tests.fleet.fixtures import FleetCluster


@pytest.fixture
def start_fleet(network):
    """Return a function that starts the manager and the named nodes, each with its own copy of the network file."""
    return lambda *names, **options: FleetCluster(network, *names, **options)
