"""The entry point of a SQL bridge's process."""

import logging
import signal
from typing import Any

from qmgr.bridges.context import BridgeContext
from qmgr.bridges.process import run_bridge_process
from qmgr.bridges.sql.destination import Destination
from qmgr.bridges.sql.sessions import run_sessions
from qmgr.bridges.sql.source import Source
from qmgr.config.sql import SqlDestination, SqlSource


def _run_bridge(context: BridgeContext[Any]) -> None:
    # A write to a database that has closed the connection must raise, so that the bridge releases its messages.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    # The libraries log tracebacks when they close a lost connection. The bridge reports that error itself.
    logging.disable()
    client = context.connect_to_node()
    if isinstance(context.assignment.endpoint, SqlSource):
        run_sessions(context, lambda database: Source(context, client, database).run())
    else:
        run_sessions(context, lambda database: Destination(context, client, database).run())


if __name__ == "__main__":
    run_bridge_process(SqlSource | SqlDestination, BridgeContext, _run_bridge)
