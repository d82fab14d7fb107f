"""A seeded property test: real consumers of every kind share a few hot ordering keys, and settle them at random.

No two messages of one key may be visible at once, and each may be seen only after the earlier ones were settled.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import pytest

import qmgr
from qmgr.api.limits import DEFAULT_LEASE, MAX_DURATION
from qmgr.api.messaging import Verdict
from qmgr.api.operating import ChangeMessages
from qmgr.client.local_connection import LocalConnection
from qmgr.worker.prefetcher import TICK_INTERVAL, Prefetcher
from qmgr.worker.runners import Runners
from tests.harness import wait_until
from tests.harness.waiting import repeat_in_background

CONFIG = """insecure = true
routes = [
    { class = "job", source = "till", destination = "erp" },
    { class = "answer", source = "erp", destination = "till" },
]
classes = { job = {}, answer = {} }
systems = { erp = { node = "HQ" }, till = { node = "HQ" } }
[nodes.HQ.queues.erp]
max_attempts = 1000
"""
KEYS = ["a", "a", "a", "b", "b", "c", None]
ROUND_COUNT = 12
IDLE_SECONDS = 0.05


class KeyOrderChecker:
    """Records what applications see and settle. A message's body is its index in `messages`."""

    def __init__(self, has_crashes):
        self._has_crashes = has_crashes
        self._lock = threading.Lock()
        #: The key and the priority of each message.
        self.messages = []
        #: The indexes of the messages that may expire or be cancelled.
        self.optional_indexes = set()
        self._seen_indexes, self._retried_indexes, self._final_indexes = set(), set(), set()
        self._visible_messages = {}
        self._last_seen_indexes = {}
        self.successor_count = 0
        self.errors = []

    def begin_message(self, message):
        index = int(message.body)
        stream = self.messages[index]
        with self._lock:
            self.successor_count += message.received.run_deadline > 0
            is_repeat = index in self._seen_indexes
            self._seen_indexes.add(index)
            self._check_condition(message.attempt > 1 or not is_repeat, index, "was repeated as attempt 1")
            if not self._has_crashes:
                self._check_condition(index not in self._final_indexes, index, "was repeated after its settlement")
                self._check_condition(
                    message.attempt == 1 or index in self._retried_indexes, index, "has an extra attempt"
                )
            if message.key is None:
                return
            visible_message = self._visible_messages.setdefault(message.key, message)
            self._check_condition(visible_message is message, index, f"is visible together with {visible_message.body}")
            last_index = self._last_seen_indexes.get(stream, -1)
            self._check_condition(
                index >= last_index or (is_repeat and self._has_crashes), index, f"follows {last_index}"
            )
            for earlier_index in range(max(last_index, 0), index):
                is_finished = earlier_index in self._final_indexes or earlier_index in self.optional_indexes
                self._check_condition(
                    is_finished or self.messages[earlier_index] != stream,
                    index,
                    f"was delivered before {earlier_index}",
                )
            self._last_seen_indexes[stream] = max(index, last_index)

    def end_message(self, message, verdict):
        """Record that `message` is about to be settled with `verdict`, or abandoned if `verdict` is None."""
        with self._lock:
            if self._visible_messages.get(message.key) is message:
                del self._visible_messages[message.key]
            if verdict is Verdict.RETRY:
                self._retried_indexes.add(int(message.body))
            elif verdict in (Verdict.ACK, Verdict.FAIL, Verdict.CANCEL):
                self._final_indexes.add(int(message.body))

    def list_missing_indexes(self):
        return sorted(set(range(len(self.messages))) - self._final_indexes - self.optional_indexes)

    def _check_condition(self, condition, index, text):
        if not condition:
            self.errors.append(f"Message {index} {self.messages[index]} {text}.")


class Applications:
    """Consumers that each run until `stop_requested` is set."""

    def __init__(self, node, checker, has_crashes):
        self._node = node
        self._checker = checker
        self._has_crashes = has_crashes
        self.stop_requested = threading.Event()

    def choose_verdict(self, random):
        return random.choices([Verdict.ACK, Verdict.RETRY, Verdict.FAIL, Verdict.CANCEL], [300, 3, 1, 1])[0]

    def settle_message(self, client, message, verdict, *, is_blocking=False):
        self._checker.end_message(message, verdict)
        if verdict is Verdict.ACK and not is_blocking:
            message.ack()
        else:
            client.settle(message, verdict, delay=0.002)

    def consume_inline(self, random):
        """Settle each message in the loop. Sometimes leave the loop, or disconnect as a crashed process does."""
        client = self._node.connect()
        while not self.stop_requested.is_set():
            for message in client.consume("erp", idle=IDLE_SECONDS):
                self._checker.begin_message(message)
                if self._has_crashes and random.random() < 0.01:
                    self._checker.end_message(message, None)
                    client.disconnect()
                    client = self._node.connect()
                    break
                self.settle_message(client, message, self.choose_verdict(random), is_blocking=random.random() < 0.05)
                if random.random() < 0.01:
                    break
        client.close()

    def consume_with_threads(self, random):
        with self._node.connect() as client, ThreadPoolExecutor(3) as pool:
            futures = []
            while not self.stop_requested.is_set():
                for message in client.consume("erp", idle=IDLE_SECONDS):
                    self._checker.begin_message(message)
                    futures.append(pool.submit(self.settle_message, client, message, self.choose_verdict(random)))
            for future in futures:
                future.result()

    def consume_in_batches(self, random):
        """Ack only when a batch is full or the iteration has ended."""
        with self._node.connect() as client:
            batch = []

            def ack_batch():
                for message in batch:
                    self._checker.end_message(message, Verdict.ACK)
                client.ack(batch)
                batch.clear()

            while not self.stop_requested.is_set():
                for message in client.consume("erp", idle=random.choice([0.005, IDLE_SECONDS])):
                    self._checker.begin_message(message)
                    batch.append(message)
                    if len(batch) >= random.randint(1, 3):
                        ack_batch()
                ack_batch()

    def get_messages(self, random):
        with self._node.connect() as client:
            while not self.stop_requested.wait(0.02):
                messages = client.get("erp", 10)
                for message in messages:
                    self._checker.begin_message(message)
                for message in messages:
                    self.settle_message(client, message, self.choose_verdict(random), is_blocking=True)

    def consume_with_tasks(self, random):
        async def settle_message(client, message, verdict):
            self._checker.end_message(message, verdict)
            if verdict is Verdict.ACK:
                message.ack()
            else:
                await client.settle(message, verdict)

        async def consume_messages():
            async with qmgr.connect_async(self._node.network.path, "HQ") as client, asyncio.TaskGroup() as tasks:
                while not self.stop_requested.is_set():
                    async for message in client.consume("erp", idle=IDLE_SECONDS):
                        self._checker.begin_message(message)
                        tasks.create_task(settle_message(client, message, self.choose_verdict(random)))

        asyncio.run(consume_messages())

    def run_handlers(self, random):
        """Run a worker's three handler threads. `Worker.run` itself needs the main thread, for its signals."""
        app = qmgr.App("erp")

        @app.incoming("job")
        def handle_job(message):
            self._checker.begin_message(message)
            verdict = Verdict.RETRY if random.random() < 0.01 else Verdict.ACK
            # This lets the other threads run while the message is visible.
            self.stop_requested.wait(1e-6)
            self._checker.end_message(message, verdict)
            if verdict is Verdict.RETRY:
                raise qmgr.Retry(delay=0.002)
            return qmgr.Publication("answer", b"") if random.random() < 0.05 else None

        def run_tick():
            prefetcher.is_stopping = self.stop_requested.is_set()
            prefetcher.run_tick()

        connection = LocalConnection(self._node.data, "HQ", MAX_DURATION)
        prefetcher = Prefetcher(connection, ["erp"], 3, DEFAULT_LEASE)
        with qmgr.Client(connection, 0) as client, repeat_in_background(run_tick, TICK_INTERVAL):
            Runners(app, prefetcher, client, 3).run_in_threads()
            wait_until(lambda: prefetcher.is_settled)


def publish_round(client, checker, random):
    """Publish a few batches and single messages, and cancel some of them."""
    for count in random.choices([1, 1, 1, 30, 100], k=6):
        priority, expiry = random.choice([4, 4, 4, 7]), random.choice([None] * 5 + [0.02])
        indexes = range(len(checker.messages), len(checker.messages) + count)
        checker.messages += [(random.choice(KEYS), priority) for _ in indexes]
        cancelled_index = random.choice(indexes)
        checker.optional_indexes.update(indexes if expiry else [cancelled_index])
        outgoing_messages = [qmgr.Outgoing(b"%d" % index, {"key": checker.messages[index][0]}) for index in indexes]
        message_ids = client.publish_many("job", outgoing_messages, source="till", priority=priority, expiry=expiry)
        with suppress(qmgr.Conflict):
            client.call(ChangeMessages("cancel", ids=[message_ids[cancelled_index - indexes[0]]]))


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(CONFIG)["HQ"].start()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_each_key_is_visible_once_at_a_time_and_in_order(hq, seed):
    random, has_crashes = Random(seed), bool(seed % 2)
    checker = KeyOrderChecker(has_crashes)
    applications = Applications(hq, checker, has_crashes)
    consumers = [
        applications.consume_inline,
        applications.consume_inline,
        applications.consume_with_threads,
        applications.consume_in_batches,
        applications.consume_with_tasks,
        applications.get_messages,
        applications.run_handlers,
    ]
    with ThreadPoolExecutor(len(consumers)) as pool:
        futures = [pool.submit(consumer, Random(random.random())) for consumer in consumers]
        try:
            for _ in range(ROUND_COUNT):
                publish_round(hq.client, checker, random)
                wait_until(lambda: hq.get_queue("erp").depth < 200)
            hq.wait_for_depth("erp", 0)
        finally:
            applications.stop_requested.set()
        for future in futures:
            future.result()
    assert checker.errors == []
    assert checker.list_missing_indexes() == []
    assert checker.successor_count > 0
