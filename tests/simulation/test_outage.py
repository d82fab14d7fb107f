"""The cost of a long outage of a peer."""

from unittest.mock import patch

import pytest

from tests.simulation.configs import RETRY_MAX, ConfigOptions
from tests.simulation.simulation import Simulation

OUTAGE_SECONDS = 1800


@pytest.mark.slow
def test_node_with_unreachable_peer_wakes_only_to_retry():
    with Simulation(ConfigOptions()) as simulation:
        broker = simulation.machines["A"].broker
        simulation.machines["B"].kill()
        simulation.put("A", "B")
        with patch.object(broker, broker.run_iteration.__name__, wraps=broker.run_iteration) as run_iteration:
            simulation.scheduler.run_for(OUTAGE_SECONDS)
        # An attempt takes two iterations and follows at least half of `retry_max`. The retention task adds a few.
        assert OUTAGE_SECONDS / RETRY_MAX < run_iteration.call_count < 5 * OUTAGE_SECONDS / RETRY_MAX
        simulation.machines["B"].boot()
        simulation.drain()
        simulation.check_guarantees()
