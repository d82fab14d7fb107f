"""Kills the processes of a soak at random."""

import time
from collections import Counter
from contextlib import suppress

import psutil


def kill_at_random(actions, is_done, rng, interval):
    """Call a random one of `actions` about every `interval` seconds until `is_done()`, and return the counts by name.

    `actions` has a function for each name, which kills a process and starts it again. One that returns False has
    found nothing to kill, and is not counted.
    """
    kill_counts = Counter()
    while True:
        time.sleep(rng.uniform(0, 2 * interval))
        if is_done():
            return kill_counts
        name = rng.choice(sorted(actions))
        if actions[name]() is not False:
            kill_counts[name] += 1


def list_bridge_processes(node):
    """Return the child processes of the daemon of `node`."""
    return psutil.Process(node.process.pid).children()


def kill_bridge_processes(node):
    """Kill the bridges of `node`, whose supervisor restarts them. Returns False if none was running."""
    processes = list_bridge_processes(node)
    _kill_processes(processes)
    return bool(processes)


def restart_node(node, *, with_bridges=False):
    """Kill the daemon of `node` and start it again. Its bridges overlap with their successors unless `with_bridges`."""
    processes = list_bridge_processes(node) if with_bridges else []
    node.kill()
    _kill_processes(processes)
    node.start()


def _kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
