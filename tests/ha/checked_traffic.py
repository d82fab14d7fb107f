"""Clients that keep sending through a `FailoverCluster`, with a delivery checker for each stream."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from random import Random
from threading import Event

import qmgr
from qmgr.api.incidents import ListIncidents
from qmgr.api.tokens import CreateToken, Scope
from qmgr.ha.service import MIN_LOG_BYTES
from tests.harness.delivery_checker import DeliveryChecker
from tests.harness.ha_faults import HA_NETWORK, build_client_url
from tests.harness.waiting import wait_until

INSECURE_NETWORK = "insecure = true\n" + HA_NETWORK
#: The origin, the destination and the queue of each stream.
STREAMS = ("SHOP1", "HQ", "ORDERS"), ("HQ", "SHOP1", "PRICES"), ("HQ", "HQ", "LOCAL")
CLIENT_TIMEOUT = 60
_token_numbers = count(1)


def create_token(active):
    return active.client.call(CreateToken(f"clients{next(_token_numbers)}", Scope.OPERATE)).token


def connect_to_cluster(network, token):
    """Return a network client that tries each instance."""
    return qmgr.connect(build_client_url(network), token=token, timeout=CLIENT_TIMEOUT, wait=CLIENT_TIMEOUT)


class CheckedTraffic:
    """A producer and a consumer for each of `STREAMS`. At HQ they are network clients."""

    def __init__(self, network, token):
        self._network, self._token = network, token
        self._stop_event = Event()
        self._checkers = [DeliveryChecker() for _ in STREAMS]
        self._futures = []

    def wait_for_progress(self):
        """Return once each stream has delivered a message that was put after the call."""
        put_counts = [len(checker.outcomes) for checker in self._checkers]

        def has_progressed():
            for future in self._futures:
                if future.done():
                    future.result()
            return all(
                len(checker.received) > put_count for checker, put_count in zip(self._checkers, put_counts, strict=True)
            )

        wait_until(has_progressed, self._describe_streams, CLIENT_TIMEOUT)

    @contextmanager
    def run_clients(self):
        """Send during the block. Then assert that every put succeeded, and arrived once, in order and intact."""
        with ThreadPoolExecutor(2 * len(STREAMS)) as pool:
            for checker, (origin, destination, queue) in zip(self._checkers, STREAMS, strict=True):
                self._futures.append(pool.submit(self._produce, checker, origin, f"{queue}@{destination}"))
                self._futures.append(pool.submit(self._consume, checker, destination, queue, self._futures[-1]))
            try:
                self.wait_for_progress()
                yield self
                self.wait_for_progress()
            finally:
                self._stop_event.set()
        for future in self._futures:
            future.result()
        for checker in self._checkers:
            assert set(checker.outcomes.values()) == {"accepted"}
            checker.assert_delivered()

    def _connect(self, node):
        if node == "HQ":
            return connect_to_cluster(self._network, self._token)
        return qmgr.connect(self._network.path, node, timeout=CLIENT_TIMEOUT, wait=CLIENT_TIMEOUT)

    def _produce(self, checker, node, target):
        random = Random(0)
        with self._connect(node) as client:
            while not self._stop_event.wait(0.005):
                checker.put_messages(client, target, random.choice((1, 1, 3, 20)), random.choice((0, 100, 3000)))

    def _consume(self, checker, node, queue, producer_future):
        with self._connect(node) as client:

            def receive_messages():
                messages = client.get(queue, 1000, wait=0.1)
                client.ack(messages)
                checker.record_received(messages)
                return messages

            while not producer_future.done():
                receive_messages()
            wait_until(lambda: not (receive_messages() or checker.find_missing()), f"the last messages of {queue}")

    def _describe_streams(self):
        return ", ".join(
            f"{queue}: {len(checker.received)} of {len(checker.outcomes)} messages were received"
            for checker, (_, _, queue) in zip(self._checkers, STREAMS, strict=True)
        )


def run_checked_traffic(cluster, active):
    """Return the context manager of `CheckedTraffic.run_clients`. SHOP1 must be launched."""
    return CheckedTraffic(cluster.network, create_token(active)).run_clients()


def assert_no_loss_reported(*nodes):
    """Assert that no running node of `nodes` has an incident, a gap or a dead letter."""
    for node in nodes:
        status = node.get_status()
        assert (status.gaps, status.dead, status.failed) == (0, 0, 0), status.problems
        assert node.client.call(ListIncidents()) == []


def fill_log(active):
    """Append enough to the log that a snapshot is due, and leave ORDERS empty."""
    for _ in range(MIN_LOG_BYTES // (8 << 20) + 1):
        active.client.put_many("ORDERS", [bytes(1 << 20)] * 8)
        active.consume_messages("ORDERS", 8)
