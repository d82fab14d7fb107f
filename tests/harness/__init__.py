"""Real daemons for tests. The `network` fixture starts them."""

from tests.harness.delivery_checker import DeliveryChecker
from tests.harness.nodes import Network, Node, reserve_port
from tests.harness.waiting import wait_until

__all__ = ["DeliveryChecker", "Network", "Node", "reserve_port", "wait_until"]
