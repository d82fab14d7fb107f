"""Runs several qmgr nodes in one process until it is killed: `python -m benchmarks.many_nodes FILE NODE...`.

It prints "up" once all have started.
"""

import gc
import sys

import trio

from benchmarks.servers import raise_open_file_limit
from qmgr.config import load_network
from qmgr.daemon.lifecycle import GC_THRESHOLDS, serve_node
from qmgr.platform.process_setup import suspend_garbage_collection


async def _serve_all(config_file: str, names: list[str]) -> None:
    network, stop_event = load_network(config_file), trio.Event()
    async with trio.open_nursery() as nursery:
        # The garbage collector is set up as in a daemon.
        with suspend_garbage_collection():
            async with trio.open_nursery() as starters:
                for name in names:
                    starters.start_soon(nursery.start, serve_node, network, name, stop_event)
        gc.set_threshold(*GC_THRESHOLDS)
        print("up", flush=True)


if __name__ == "__main__":
    raise_open_file_limit()
    trio.run(_serve_all, sys.argv[1], sys.argv[2:])
