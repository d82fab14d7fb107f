"""What W16's workloads for files and for rows share."""

from benchmarks.cluster import Cluster
from benchmarks.servers import wait_until
from qmgr.api.bridges import ListBridges


def start_bridges(cluster: Cluster) -> None:
    """Start the nodes A and B, and wait until the bridge of each is running."""
    cluster.start("A", "B")
    for node in "AB":
        client = cluster.get_client(node)
        wait_until(lambda: client.call(ListBridges())[0].state == "running", f"the bridge of {node}")  # noqa: B023
