"""The endpoints /metrics, /healthz and /readyz."""

from typing import Final

import msgspec
import trio

from qmgr.errors import NodeNotRunning
from qmgr.metrics.exposition import CONTENT_TYPE, render_metrics
from qmgr.protocols.http.endpoint import NoParams
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.response import Response

#: The node is unhealthy while a commit has been pending for this many seconds. A checkpoint takes two syncs.
MAX_COMMIT_DURATION: Final = 30.0
#: A highly available node is not ready once a commit takes this many seconds.
MAX_LEASE_CHECK_DURATION: Final = 2.0


class Health(msgspec.Struct):
    status: str
    node: str


async def check_health(context: RequestContext, params: NoParams) -> Health:
    """Raise `NodeNotRunning` if a commit has been pending for `MAX_COMMIT_DURATION` seconds."""
    broker = context.broker
    if broker.store.db.failure:
        raise NodeNotRunning(f"The store of {broker.name} has failed. Check its disk and its log.")
    duration = broker.commits.get_pending_duration()
    if duration >= MAX_COMMIT_DURATION:
        raise NodeNotRunning(f"{broker.name} has waited {duration:.0f}s for a commit. Check its disk and its log.")
    return Health("ok", broker.name)


async def check_readiness(context: RequestContext, params: NoParams) -> Health:
    """As `check_health`, but also raise `NodeNotRunning` if this instance cannot confirm that it holds the lease."""
    if context.broker.store.db.commit_log:
        with trio.move_on_after(MAX_LEASE_CHECK_DURATION) as scope:
            await context.runtime.driver.wait_for_commit()
        if scope.cancelled_caught:
            raise NodeNotRunning(f"{context.broker.name} is waiting for PostgreSQL. Run: qmgr ha status")
    return await check_health(context, params)


class ScrapeHandler:
    """Serves one node's metrics. Scrapes need no token, so all that arrive during one rendering share the next."""

    def __init__(self) -> None:
        self._lock = trio.Lock()
        self._started_count = 0
        self._finished_count = 0
        self._body = b""

    async def serve_metrics(self, context: RequestContext, params: NoParams) -> Response:
        """Return metrics that were collected after this request arrived."""
        count_at_arrival = self._started_count
        async with self._lock:
            if self._finished_count <= count_at_arrival:
                self._started_count += 1
                status = context.broker.status
                families = await context.runtime.driver.call_when_ready(lambda: list(status.get_metrics()))
                self._body = await trio.to_thread.run_sync(render_metrics, families)
                self._finished_count = self._started_count
        return Response(self._body, CONTENT_TYPE)
