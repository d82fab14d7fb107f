"""The entry point of a file bridge's process."""

from typing import Any

from qmgr.bridges.context import BridgeContext
from qmgr.bridges.files.destination import Destination
from qmgr.bridges.files.source import Source
from qmgr.bridges.process import run_bridge_process
from qmgr.config.files import FileDestination, FileSource


def _run_bridge(context: BridgeContext[Any]) -> None:
    bridge_type = Source if isinstance(context.assignment.endpoint, FileSource) else Destination
    bridge_type(context, context.connect_to_node()).run()


if __name__ == "__main__":
    run_bridge_process(FileSource | FileDestination, BridgeContext, _run_bridge)
