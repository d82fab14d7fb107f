"""The daemon's service for bridges of every family: it supervises their processes, and handles their commands."""

from typing import Final

from qmgr.api.bridges import FAMILY_LABELS, Family, ListBridges, StartBridges, StopBridges
from qmgr.api.reports import PartInfo
from qmgr.bridges.assignment import Assignment, list_assignments
from qmgr.bridges.supervisor import BridgeSpec, BridgeSupervisor, Dependency
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.session import Call
from qmgr.config import Network, names
from qmgr.config.model import Bridge
from qmgr.errors import NotFound
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, Service

_DEPENDENCIES: Final[dict[Family, Dependency]] = {
    "kafka": Dependency(module="confluent_kafka", distribution="confluent-kafka", extra="kafka"),
    "sql": Dependency(module="sqlalchemy", distribution="SQLAlchemy", extra="sql"),
}


class BridgeService(Service):
    """Runs the module `qmgr.bridges.FAMILY.process` for each of the node's sources and destinations."""

    def __init__(self, runtime: Runtime) -> None:
        self._context = runtime.broker.context
        self._supervisor = BridgeSupervisor(self._context, runtime.nursery)

    def reconfigure(self, network: Network) -> CommitStep:
        return self._apply_config

    async def stop(self) -> None:
        await self._supervisor.shut_down()

    def get_handlers(self) -> HandlerTable:
        return dict.fromkeys((ListBridges, StartBridges, StopBridges), self._handle_bridge_request)

    def get_states(self) -> list[PartInfo]:
        return self._supervisor.get_states()

    def _apply_config(self) -> None:
        self._supervisor.update_bridges(map(_build_spec, list_assignments(self._context.network, self._context.name)))

    def _handle_bridge_request(
        self, context: HandlerContext, request: ListBridges | StartBridges | StopBridges, call: Call
    ) -> list[PartInfo]:
        supervisor, pattern = self._supervisor, request.pattern
        kind_prefix = f"{FAMILY_LABELS[request.family]} " if request.family else ""
        if pattern != "*" and not supervisor.get_states(pattern, kind_prefix):
            known_names = [state.name for state in supervisor.get_states("*", kind_prefix)]
            raise NotFound(
                names.format_unknown_name(f"{kind_prefix}bridge", pattern, known_names, f" on {context.name}")
            )
        if isinstance(request, StopBridges):
            supervisor.stop_bridges(pattern, f"stopped by {call.session.principal}", kind_prefix)
        elif isinstance(request, StartBridges):
            supervisor.start_bridges(pattern, kind_prefix)
        return supervisor.get_states(pattern, kind_prefix)


def _build_spec(assignment: Assignment[Bridge]) -> BridgeSpec:
    endpoint = assignment.endpoint
    return BridgeSpec(
        name=assignment.name,
        kind=endpoint.kind,
        module=f"qmgr.bridges.{endpoint.family}.process",
        assignment=assignment,
        input_queue=assignment.system if endpoint.direction == "destination" else None,
        dependency=_DEPENDENCIES.get(endpoint.family),
    )
