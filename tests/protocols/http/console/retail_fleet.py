"""A fleet with offline shops, stopped channels and failed messages. The shops share one process."""

import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from itertools import count
from math import sin

from qmgr.api.fleet import ListNodes
from qmgr.api.operating import StopChannels
from tests.harness import wait_until
from tests.harness.pages import ROOT

BASE_CONFIG = """insecure = true
managed_by = "HQ"
[nodes.HQ]
address = "<HQ>"
http = "<http>"
[systems.erp]
node = "HQ"
[classes.order]
priority = 7
[classes.price]
[[routes]]
class = "order"
source = "tills"
destination = "erp"
[[routes]]
class = "price"
source = "erp"
destination = "tills"
"""
SHOP_TEMPLATE = '[nodes.SHOP{0}]\n[systems.till{0}]\nnode = "SHOP{0}"\ngroups = ["tills"]\n'


class RetailFleet(ExitStack):
    """`network` creates a `Network`. `offline`, `stopped` and `failing` list the shops in those states, by number."""

    def __init__(self, network, shop_count, offline=(), stopped=(), failing=()):
        super().__init__()
        numbers = range(1, shop_count + 1)
        self.network = network(BASE_CONFIG + "".join(map(SHOP_TEMPLATE.format, numbers)))
        (self.hq,) = self.network.start("HQ")
        self.address = self.network.get_address("http")
        self._online_numbers = [number for number in numbers if number not in offline]
        self._offline_numbers, self._stopped_numbers, self._failing_numbers = offline, stopped, failing

    def start(self):
        offline_process = self._start_shops(self._offline_numbers)
        self._start_shops(self._online_numbers)
        self._wait_for_reports(lambda rows: all(row.connected and row.reported_at for row in rows))
        offline_process.kill()
        for number in self._stopped_numbers:
            self.hq.client.call(StopChannels(f"HQ.TO.SHOP{number}"))
        self.price_ids = self.hq.client.publish_many("price", [b'{"tea": 2.40}'] * 12, source="erp")
        for index, number in enumerate(self._failing_numbers):
            shop = self.network[f"SHOP{number}"].connect()
            shop.fail(shop.get(f"till{number}", 3 + index, wait=40), "KeyError: no article 4711 in the catalogue")
        self._wait_for_reports(lambda rows: sum(bool(row.failed) for row in rows) == len(self._failing_numbers))
        return self

    def start_traffic(self):
        """Send orders and stock messages until the fleet is closed."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._generate_traffic, args=[stop_event])
        thread.start()
        self.callback(thread.join)
        self.callback(stop_event.set)

    def _generate_traffic(self, stop_event):
        number, hq = self._online_numbers[0], self.hq.connect()
        shop, till = self.network[f"SHOP{number}"].connect(), f"till{number}"
        for step in count():
            if stop_event.wait(0.25):
                return
            now = time.monotonic()
            shop.publish_many("order", [b"%d teas" % step] * round(90 + 40 * sin(now / 5)), source=till)
            for _ in range(2):
                hq.put_many(f"{till}@SHOP{number}", [b"stock"] * round(15 + 8 * sin(now / 3)))
            hq.ack(hq.get("erp", 10_000))

    def _start_shops(self, numbers):
        command = [sys.executable, "-m", "benchmarks.many_nodes", self.network.path, *(f"SHOP{n}" for n in numbers)]
        log = self.enter_context((self.network.directory / "shops.log").open("ab"))
        process = self.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
        self.callback(process.kill)
        return process

    def _wait_for_reports(self, condition):
        def is_satisfied():
            time.sleep(0.3)
            return condition(self.hq.client.call(ListNodes()).nodes)

        wait_until(is_satisfied, "the shops' reports", 600)
