"""Runs a soak test: starts its network, injects the scheduled faults, and checks the results."""

import time
from collections import Counter
from contextlib import ExitStack
from random import Random

from tests.harness import Network
from tests.harness.fault_proxy import FaultProxy
from tests.harness.files import FAST_RETRIES
from tests.harness.stores import assert_store_valid
from tests.soak.gauges import ResourceMonitor
from tests.soak.traffic import Traffic

# The history limits are small, so that history is being trimmed during most of the run.
NETWORK_FILE = f"""{FAST_RETRIES}compression = "off"

[defaults.node]
history = "20s"
history_bytes = "16MiB"

[nodes.HQ]
address = "<PROXY>"
listen = "<HQ>"
[nodes.HQ.queues.ORDERS]

[nodes.SHOP1]
"""
#: The maximum time without progress, in seconds.
STALL_TIMEOUT = 60
#: After this fraction of the messages, no daemon is killed, so that a memory leak becomes measurable.
KILL_PHASE_FRACTION = 0.7


class Soak:
    def __init__(self, directory, options):
        self._options = options
        self._random = Random(options.seed)
        self._deadline = time.monotonic() + options.time_limit
        self._network = Network(directory, NETWORK_FILE)
        self._nodes = [self._network["SHOP1"], self._network["HQ"]]
        self._traffic = Traffic(self._network.path, options.messages, options.size, STALL_TIMEOUT, options.seed)
        self.fault_counts = Counter()

    def run(self):
        """Run the soak. Raises `AssertionError` if a guarantee is violated."""
        network, traffic, message_count = self._network, self._traffic, self._options.messages
        network.issue_certificates()
        with ExitStack() as exit_stack:
            exit_stack.callback(network.close)
            # The clients are forked before this process has threads.
            exit_stack.enter_context(traffic)
            proxy = exit_stack.enter_context(FaultProxy(network.get_address("PROXY"), network.get_address("HQ")))
            network.start("SHOP1", "HQ")
            monitor = ResourceMonitor(self._nodes, message_count)
            faults = self._build_schedule()
            for number, (message_number, fault) in enumerate(faults, 1):
                # The producer stops before the next fault, so that each fault occurs with new messages in flight.
                traffic.produce_limit.value = (
                    message_number + (faults[number][0] if number < len(faults) else message_count)
                ) // 2
                self._inject_fault(fault, message_number, proxy, monitor)
            traffic.produce_limit.value = message_count
            self._wait_for_counter(traffic.consumed_count, message_count)
            monitor.record_sample(message_count, self.fault_counts["kill"], self.fault_counts["cut"])
            traffic.assert_ids_match()
            self._assert_clean_final_state()
            monitor.assert_usage_stable(
                max((message_number for message_number, fault in faults if fault == "kill"), default=0)
            )

    def _build_schedule(self):
        """Return each fault, with the number of the message at which it is injected."""
        options, early_cut_count = self._options, int(self._options.cuts * KILL_PHASE_FRACTION)
        early_faults, late_faults = (
            ["kill"] * options.kills + ["cut"] * early_cut_count,
            ["cut"] * (options.cuts - early_cut_count),
        )
        self._random.shuffle(early_faults)
        last_kill_number = int(options.messages * KILL_PHASE_FRACTION)
        return [
            (start + (end - start) * number // (len(faults) + 1), fault)
            for faults, start, end in (
                (early_faults, 0, last_kill_number),
                (late_faults, last_kill_number, options.messages),
            )
            for number, fault in enumerate(faults, 1)
        ]

    def _inject_fault(self, fault, message_number, proxy, monitor):
        traffic, random = self._traffic, self._random
        target_node = random.choice(self._nodes) if fault == "kill" else None
        is_during_puts = target_node is self._nodes[0] and random.random() < 0.5
        self._wait_for_counter(traffic.produced_count if is_during_puts else traffic.consumed_count, message_number)
        self.fault_counts["during traffic"] += traffic.consumed_count.value < traffic.produce_limit.value
        if not is_during_puts:
            monitor.record_sample(traffic.consumed_count.value, self.fault_counts["kill"], self.fault_counts["cut"])
        self.fault_counts[fault] += 1
        if target_node is None:
            proxy.cut_connections()
            return
        target_node.kill()
        target_node.launch()
        if random.random() < 0.05:
            # Kill it again at a random point of its recovery.
            time.sleep(random.uniform(0.1, 0.5))
            target_node.kill()
            target_node.launch()

    def _wait_for_counter(self, counter, message_number):
        last_value, progressed_at = counter.value, time.monotonic()
        while counter.value < message_number:
            now = time.monotonic()
            if counter.value != last_value:
                last_value, progressed_at = counter.value, now
            self._traffic.assert_clients_running()
            for node in self._nodes:
                assert node.process.poll() is None, (
                    f"{node.name} exited unexpectedly with status {node.process.returncode}"
                )
            assert now < progressed_at + STALL_TIMEOUT, f"traffic has stalled at message {last_value:,}"
            assert now < self._deadline, f"the run exceeded --time-limit={self._options.time_limit}"
            time.sleep(0.002)

    def _assert_clean_final_state(self):
        shop, hq = self._nodes
        shop.wait_for_depth("HQ", 0)
        assert hq.client.get("ORDERS") == [], "more messages were delivered than were put"
        for node in self._nodes:
            status = node.get_status()
            assert (status.gaps, status.dead, status.failed) == (0, 0, 0), status.problems
            node.stop()
            assert "Traceback" not in node.log_path.read_text(), f"{node.name} logged a traceback"
        assert_store_valid(shop, hq)
