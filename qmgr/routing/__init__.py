"""Routing: the route table selects a message's destination queues, and the topology selects its channels."""

from qmgr.routing.routes import RouteRow, RouteTable, RoutingResult
from qmgr.routing.topology import Topology

__all__ = ["RouteRow", "RouteTable", "RoutingResult", "Topology"]
