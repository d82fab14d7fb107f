"""The services of a daemon. A new protocol or bridge is added here."""

from qmgr.bridges.files.service import FileCommitService
from qmgr.bridges.kafka.service import KafkaStateService
from qmgr.bridges.service import BridgeService
from qmgr.bridges.sql.service import SqlService
from qmgr.fleet.service import FleetService
from qmgr.maintenance.last_backup import BackupMetrics
from qmgr.maintenance.recovery_service import RecoveryService
from qmgr.metrics.node import NodeMetrics
from qmgr.protocols.http.service import HttpService
from qmgr.protocols.local.service import LocalService
from qmgr.protocols.network.service import ClientListenerService
from qmgr.server.authentication import TokenService
from qmgr.server.runtime import Runtime


async def start_services(runtime: Runtime) -> None:
    """Create and start every service. Call `Runtime.start` next, with no await between."""
    # It marks restored messages as replayed, which must precede every delivery.
    await runtime.start_service(RecoveryService(runtime))
    # It may replace the network file with a pushed one, which the later services must see.
    await runtime.start_service(FleetService(runtime))
    tokens = TokenService(runtime.broker)
    for service in NodeMetrics(runtime.broker.context), tokens, HttpService(runtime, tokens):
        await runtime.start_service(service)
    await runtime.start_service(KafkaStateService(runtime.broker.context))
    await runtime.start_service(FileCommitService())
    await runtime.start_service(SqlService())
    await runtime.start_service(BridgeService(runtime))
    await runtime.start_service(runtime.client_registry)
    await runtime.start_service(ClientListenerService(runtime, tokens))
    await runtime.start_service(BackupMetrics(runtime.broker.queues.config.data))
    await runtime.start_service(LocalService(runtime))
