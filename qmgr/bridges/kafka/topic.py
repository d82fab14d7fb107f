"""Queries about a source's topic, and the consumers that read it."""

from concurrent.futures import wait
from typing import Final, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from qmgr.bridges.context import RETRY_DELAY
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.report import BridgeReport

QUERY_TIMEOUT: Final = 5.0
POLL_TIMEOUT: Final = 0.2
#: The topic id that a broker without topic ids reports.
_NULL_TOPIC_ID: Final = "AAAAAAAAAAAAAAAAAAAAAA"


class Interrupted(Exception):
    """The bridge is stopping, or its checkpoint must be loaded again. What was fetched and not stored is discarded."""


class TopicInfo(NamedTuple):
    """A topic's identity and size."""

    #: None if the topic does not exist, or the broker has no topic ids.
    topic_id: str | None
    #: 0 if the topic does not exist.
    partition_count: int


class TopicClient:
    """Queries the metadata of the source's topic. It is thread-safe."""

    def __init__(self, context: KafkaContext) -> None:
        self._context = context
        # With statistics, the process would continue to report while a reader is blocked in its translator.
        self._admin = AdminClient(context.build_settings({}, {"statistics.interval.ms": 0}))

    def fetch_info(self) -> TopicInfo:
        """Query a broker, retrying until one replies. Raises `Interrupted` if the bridge is stopped first."""
        topic = self._context.assignment.endpoint.topic
        while True:
            future = self._admin.describe_topics(TopicCollection([topic]), request_timeout=QUERY_TIMEOUT)[topic]
            while not wait([future], POLL_TIMEOUT).done:
                if self._context.stopping.is_set():
                    raise Interrupted
            self._admin.poll(0)
            try:
                description = future.result()
            except KafkaException as error:
                if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    return TopicInfo(None, 0)
                self._context.set_thread_problem(BridgeReport("retrying", f"{topic}: {error.args[0].str()}"))
                if self._context.stopping.wait(RETRY_DELAY):
                    raise Interrupted from None
            else:
                topic_id = str(description.topic_id)
                return TopicInfo(None if topic_id == _NULL_TOPIC_ID else topic_id, len(description.partitions))


def create_consumer(context: KafkaContext, overrides: dict[str, object] | None = None) -> Consumer:
    """Create a consumer for assigned partitions. It commits to the source's group, but never joins it."""
    fixed_settings = {
        "group.id": context.group_id,
        "enable.auto.commit": False,
        "enable.partition.eof": False,
        # Any automatic reset would skip or repeat records without notice.
        "auto.offset.reset": "error",
        **(overrides or {}),
    }
    return Consumer(context.build_settings({"fetch.queue.backoff.ms": 10}, fixed_settings))
