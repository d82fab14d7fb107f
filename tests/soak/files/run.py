"""Sends files from shops to a head office while the applications, the nodes and the bridges are killed at random."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from qmgr.api.bridges import StartBridges
from tests.harness.nodes import Network
from tests.harness.waiting import wait_until
from tests.soak import kills
from tests.soak.files import application

SHOPS = ("SHOP1", "SHOP2")
#: One file in this many is written in place, slowly. No bridge could tell a killed writer's file from a complete one.
SLOW_FILE_INTERVAL = 100
NETWORK = f"""
insecure = true
[defaults.channel]
retry_min = "100ms"
retry_max = "500ms"
[nodes.HQ]
address = "<hq>"
[systems.erp]
node = "HQ"
[classes.sale]
[[routes]]
class = "sale"
source = "tills"
destination = "erp"
[files.sources.sales]
system = "tills"
class = "sale"
directory = "out/{{node}}"
settle_time = "{application.SETTLE_TIME}s"
[files.destinations.import]
system = "erp"
directory = "in"
""" + "".join(f'[nodes.{shop}]\n[systems.till-{shop}]\nnode = "{shop}"\ngroups = ["tills"]\n' for shop in SHOPS)


class Application:
    def __init__(self, *arguments):
        self._command = [sys.executable, application.__file__, *map(str, arguments)]
        self.process = subprocess.Popen(self._command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        if self.process.poll() is not None:
            return False
        self.kill()
        self.process = subprocess.Popen(self._command)
        return True


def run_soak(directory, file_count, seconds, seed):
    """Send `file_count` files over about `seconds`, and check them. Returns the number of kills by victim."""
    indexes = {shop: range(number, file_count, len(SHOPS)) for number, shop in enumerate(SHOPS)}
    archive_directory = directory / "archive"
    for path in (archive_directory, directory / "in", *(directory / "out" / shop for shop in SHOPS)):
        path.mkdir(parents=True)
    with ExitStack() as stack:
        network = Network(directory, NETWORK)
        stack.callback(network.close)
        nodes = network.start("HQ", *SHOPS)
        applications = [Application("importer", directory / "in", archive_directory)]
        stack.callback(lambda: [program.kill() for program in applications])
        pool = stack.enter_context(ThreadPoolExecutor(len(SHOPS)))
        slow_writers = []
        for shop in SHOPS:
            slow_indexes = indexes[shop][1::SLOW_FILE_INTERVAL]
            spool_directory = _fill_spool(directory / f"spool-{shop}", shop, set(indexes[shop]) - set(slow_indexes))
            source_directory = directory / "out" / shop
            interval = seconds / len(indexes[shop])
            applications.append(Application("till", shop, spool_directory, source_directory, interval))
            slow_writers.append(pool.submit(_write_slowly, source_directory, shop, slow_indexes))
        actions = {f"application {number}": program.restart for number, program in enumerate(applications)}
        for node in nodes:
            actions[f"node {node.name}"] = partial(kills.restart_node, node)
            actions[f"node and bridge {node.name}"] = partial(kills.restart_node, node, with_bridges=True)
            actions[f"bridge {node.name}"] = partial(_restart_bridge, node)
        deadline = time.monotonic() + 60 + 20 * seconds

        def is_written():
            assert time.monotonic() < deadline, "the tills have not finished, because a source does not take files"
            return all(program.process.poll() is not None for program in applications[1:])

        kill_counts = kills.kill_at_random(actions, is_written, random.Random(seed), 0.3)
        for writer in slow_writers:
            writer.result()
        wait_until(partial(_is_drained, directory, nodes), lambda: [node.get_status() for node in nodes], timeout=300)
        _check_archive(archive_directory, indexes)
    return kill_counts


def _fill_spool(spool_directory, shop, indexes):
    spool_directory.mkdir()
    for index in indexes:
        (spool_directory / str(index)).write_bytes(application.build_body(shop, index))
    return spool_directory


def _write_slowly(directory, shop, indexes):
    for index in indexes:
        application.write_in_place(directory / application.build_name(shop, index), application.build_body(shop, index))


def _restart_bridge(node):
    processes = kills.list_bridge_processes(node)
    was_running = kills.kill_bridge_processes(node)
    wait_until(lambda: not any(process.is_running() for process in processes))
    # The supervisor's backoff would otherwise grow until the bridge hardly runs.
    node.client.call(StartBridges("*"))
    return was_running


def _is_drained(directory, nodes):
    """Check the stages in the order in which files pass them. No claim or temporary file may remain either."""
    head_office, *shops = nodes
    return (
        not any(os.listdir(directory / "out" / shop) for shop in SHOPS)
        and not any(shop.get_queue("HQ").depth for shop in shops)
        and not head_office.get_queue("erp").depth
        and not os.listdir(directory / "in")
    )


def _check_archive(archive_directory, indexes):
    counts = Counter()
    for path in archive_directory.glob("*/*"):
        body = path.read_bytes()
        shop, _, index = body.partition(b"\n")[0].decode(errors="replace").partition("-")
        assert index.isdigit() and body == application.build_body(shop, int(index)), f"{path} has the wrong content"
        name = application.build_name(shop, int(index))
        has_suffix = name == "sales.xml" and path.match("sales-*.xml")
        assert path.name == name or has_suffix, f"{path} should be named {name!r}"
        counts[shop, int(index)] += 1
    wrong_counts = {(shop, index): counts[shop, index] for shop in SHOPS for index in indexes[shop]}
    wrong_counts = {file: count for file, count in wrong_counts.items() if count != 1}
    assert not wrong_counts, f"{len(wrong_counts):,} files did not arrive once: {list(wrong_counts.items())[:10]}"
