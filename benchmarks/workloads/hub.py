"""W7: hundreds of shops, each with a backlog, reconnect to one hub at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.cluster import Cluster, format_address
from benchmarks.servers import find_free_port, raise_open_file_limit, wait_until
from benchmarks.systems.qmgr import QUEUE, QmgrClient
from benchmarks.transfer import consume_load
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace
from qmgr.api.operating import ListChannels, StartChannels, StopChannels

_HUB = "B"
_SHOPS_PER_PROCESS = 75


def measure_hub(
    workspace: Workspace, shops: int = 300, backlog_size: int = 1000, idle_seconds: float = 10.0
) -> Measurement:
    """Measure the hub's drain time, peak memory and idle CPU with `backlog_size` messages on each shop.

    `idle_seconds` defaults to one heartbeat interval, so that the sample includes every channel's heartbeat.
    """
    raise_open_file_limit()
    names = [f"SHOP{number}" for number in range(1, shops + 1)]
    nodes: dict[str, Any] = {name: {"queues": {"OUT": {"target": f"{QUEUE}@{_HUB}"}}} for name in names}
    nodes[_HUB] = {"address": format_address(find_free_port()), "queues": {QUEUE: {}}}
    cluster = Cluster(workspace, {"nodes": nodes}, tls=True)
    cluster.start(_HUB)
    cluster.start_shared(names, processes=-(-shops // _SHOPS_PER_PROCESS))
    clients = [cluster.get_client(name) for name in names]

    load = Load(shops * backlog_size, partition_count=shops)
    generator = BodyGenerator(load)
    for client in clients:
        client.call(StopChannels(pattern="*", force=True))
    wait_until(
        lambda: all(channel.state != "running" for channel in cluster.get_client(_HUB).call(ListChannels())),
        "the shops to disconnect",
    )
    for partition, client in enumerate(clients):
        client.put_many("OUT", list(generator.iter_bodies(load.get_partition_indexes(partition))))

    memory_samples = [cluster.get_anonymous_mib(_HUB)]

    def is_all_stored() -> bool:
        memory_samples.append(cluster.get_anonymous_mib(_HUB))
        return cluster.get_depth(_HUB, QUEUE) >= load.count

    start_time = time.monotonic()
    with ThreadPoolExecutor(shops) as pool:
        start_replies = pool.map(lambda client: client.call(StartChannels(pattern="*")), clients)
        wait_until(is_all_stored, "the shops' backlogs to reach the hub", interval=0.05)
        seconds = time.monotonic() - start_time
        list(start_replies)

    consume_load(QmgrClient(cluster.config_file), load, lambda: cluster.get_depth(_HUB, QUEUE))
    idle_cpu_percent = psutil.Process(cluster.get_pid(_HUB)).cpu_percent(idle_seconds)
    return Measurement(
        {metrics.HUB_TIME: seconds, metrics.HUB_MEMORY: max(memory_samples), metrics.HUB_IDLE: idle_cpu_percent},
        load.count,
    )
