"""Runs a source: divides the topic's partitions among readers, and starts them again when the topic changes.

The readers do not join the consumer group. The offsets are in the node's store, so no other process could take a
partition over, and assigning partitions directly needs no rebalance.
"""

import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Final

from qmgr.bridges.context import RETRY_DELAY
from qmgr.bridges.kafka.checkpoints import load_checkpoint
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.offsets import Checkpoint
from qmgr.bridges.kafka.reader import Reader
from qmgr.bridges.kafka.topic import POLL_TIMEOUT, Interrupted, TopicClient, TopicInfo
from qmgr.bridges.report import BridgeReport
from qmgr.client.sync import Client

#: Seconds between checks for a new partition or a new topic id.
TOPIC_CHECK_INTERVAL: Final = 3.0


class Source:
    """Publishes the records of one topic as messages of a system."""

    def __init__(self, context: KafkaContext, client: Client) -> None:
        self._context = context
        self._client = client
        self._source = context.source
        self._topic_client = TopicClient(context)

    def run(self) -> None:
        """Read the topic until the bridge is stopped."""
        context = self._context
        while not context.stopping.is_set():
            with suppress(Interrupted):
                topic = self._topic_client.fetch_info()
                checkpoint = load_checkpoint(context, self._client, topic)
                if topic.partition_count:
                    context.clear_statistics()
                    context.set_thread_problem(None)
                    self._run_readers(topic, checkpoint)
                else:
                    context.set_thread_problem(
                        BridgeReport("retrying", f"Unknown topic {self._source.topic}: Kafka does not have it")
                    )
                    context.stopping.wait(RETRY_DELAY)

    def _run_readers(self, topic: TopicInfo, checkpoint: Checkpoint) -> None:
        """Returns when the topic has changed or the bridge is stopped. Raises the exception that ended a reader."""
        reader_count = min(self._source.consumers, topic.partition_count)
        interrupt_event = threading.Event()
        futures = []
        with ThreadPoolExecutor(reader_count) as pool:
            try:
                for index in range(reader_count):
                    partitions = range(index, topic.partition_count, reader_count)
                    reader = Reader(self._context, self._client, self._topic_client, checkpoint, partitions)
                    futures.append(pool.submit(reader.run, topic, interrupt_event))
                check_at = time.monotonic() + TOPIC_CHECK_INTERVAL
                while not (self._context.stopping.is_set() or wait(futures, POLL_TIMEOUT, FIRST_COMPLETED).done):
                    if time.monotonic() >= check_at:
                        if self._topic_client.fetch_info() != topic:
                            break
                        self._context.set_thread_problem(None)
                        check_at = time.monotonic() + TOPIC_CHECK_INTERVAL
            finally:
                interrupt_event.set()
        for future in futures:
            with suppress(Interrupted):
                future.result()
