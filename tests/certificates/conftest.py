"""Provides the `create_fleet` fixture."""

from functools import partial

import pytest

from tests.certificates.fixtures import RenewingFleet


@pytest.fixture
def create_fleet(network):
    """Return a function that creates a `RenewingFleet`, with no node running."""
    return partial(RenewingFleet, network)
