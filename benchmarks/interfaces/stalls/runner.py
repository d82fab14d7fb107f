"""Builds the stores, and runs one operation on a copy of them. Call each function in a new process."""

import gc
import logging
import shutil
import time
from pathlib import Path

from benchmarks.interfaces.stalls.nodes import Network
from benchmarks.interfaces.stalls.operations import DAY, OPERATIONS, put_backlog, send_backlog
from benchmarks.workspaces import open_workspace
from qmgr.daemon.lifecycle import GC_THRESHOLDS

MAX_ITERATION_SECONDS = 0.1
MAX_MEMORY_BYTES = 100 << 20

logging.getLogger("qmgr").addHandler(logging.NullHandler())


def format_measurements(name: str, network: Network) -> str:
    """Return the report line of the operation `name`, which `network` has just run."""
    exceeds_limit = network.longest_iteration > MAX_ITERATION_SECONDS or network.peak_memory > MAX_MEMORY_BYTES
    measurements = f"{network.longest_iteration * 1000:>17,.0f} ms{network.peak_memory >> 20:>9,} MiB"
    return f"{name:<18}{measurements}{time.process_time():>10,.0f} s{'   MISS' if exceeds_limit else ''}"


def build_snapshots(directory: Path, count: int) -> str:
    """Create the snapshots "before" and "after" in `directory`, and return the report line of the transfer."""
    network = Network(directory / "before", start_time=DAY)
    network.start_node("HQ")
    network.stop_nodes()
    network.start_node("SHOP")
    put_backlog(network, count)
    network.stop_nodes()
    shutil.copytree(directory / "before", directory / "after")
    network = Network(directory / "after", start_time=2 * DAY)
    network.start_node("HQ")
    network.start_node("SHOP")
    send_backlog(network, count)
    network.stop_nodes()
    return format_measurements("send", network)


def run_operation(directory: Path, count: int, name: str) -> str:
    """Run the operation `name` on copies of the snapshots in `directory`, and return its report line."""
    operation = OPERATIONS[name]
    with open_workspace(directory) as workspace:
        network = Network(workspace.directory, start_time=3 * DAY)
        for node, snapshot in operation.snapshots.items():
            shutil.copytree(directory / snapshot / "var" / node, workspace.directory / "var" / node)
            network.start_node(node)
        # The daemon does this once it has started.
        thresholds = gc.get_threshold()
        gc.freeze()
        gc.set_threshold(*GC_THRESHOLDS)
        try:
            operation.run(network, count)
        finally:
            gc.unfreeze()
            gc.set_threshold(*thresholds)
        return format_measurements(name, network)
