"""The settings of a topic by which Kafka rejects records.

Kafka's own rejection often identifies only one record, and each aborts a transaction. These identify many at once.
"""

from typing import NamedTuple

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType  # type: ignore[attr-defined]

from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.topic import QUERY_TIMEOUT


class TopicLimits(NamedTuple):
    """The defaults reject nothing."""

    is_compacted: bool = False
    #: None if it is unknown, or the producer compresses, since the limit applies after that.
    max_record_size: int | None = None

    def find_violation(self, key: bytes | None, value: bytes | None) -> str | None:
        """Return why Kafka is certain to reject a record, or None."""
        if self.is_compacted and key is None:
            return "it has no key, which a topic with cleanup.policy=compact requires"
        if self.max_record_size is not None and len(key or b"") + len(value or b"") > self.max_record_size:
            return f"it is too large for the topic's max.message.bytes={self.max_record_size}"
        return None


def fetch_topic_limits(context: KafkaContext) -> TopicLimits:
    """Return the limits of the bridge's topic, or the defaults if Kafka does not tell, as without `DescribeConfigs`."""
    endpoint = context.assignment.endpoint
    admin = AdminClient(context.build_settings({}, {"statistics.interval.ms": 0}))
    resource = ConfigResource(ResourceType.TOPIC, endpoint.topic)
    try:
        entries = admin.describe_configs([resource], request_timeout=QUERY_TIMEOUT)[resource].result()
    except KafkaException:
        return TopicLimits()
    values = {name: entry.value or "" for name, entry in entries.items()}
    max_size = values.get("max.message.bytes", "")
    is_compressed = any(
        name.endswith(("compression.type", "compression.codec")) and value != "none"
        for name, value in endpoint.settings.items()
    )
    return TopicLimits(
        is_compacted="compact" in values.get("cleanup.policy", ""),
        max_record_size=int(max_size) if max_size.isdecimal() and not is_compressed else None,
    )
