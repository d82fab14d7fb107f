"""Handlers that list and clear the store's incidents."""

from qmgr.api.incidents import ClearIncident, IncidentInfo, ListIncidents
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call


def list_incidents(context: HandlerContext, request: ListIncidents, call: Call) -> list[IncidentInfo]:
    """Return the incidents that have not been cleared."""
    return context.store_monitor.list_incidents()


def clear_incident(context: HandlerContext, request: ClearIncident, call: Call) -> None:
    """Delete the incident `request.number`. Raises `NotFound` if there is none."""
    context.store_monitor.clear_incident(request.number)
