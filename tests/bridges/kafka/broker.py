"""Runs a real Apache Kafka broker, and provides a plain client for it."""

import math
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import pytest

from tests.harness import reserve_port, wait_until

CHECKOUT = Path(__file__).parents[3]


class KafkaBroker:
    """A single Kafka broker on a free local port, with its data in `directory`."""

    def __init__(self, directory, settings=()):
        self.directory = directory
        self.settings = settings
        self.port = reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self._topic_numbers = count()

    def run_action(self, action):
        script = CHECKOUT / "scripts" / "kafka-broker"
        command = [sys.executable, script, action, "--port", str(self.port), "--data", self.directory]
        subprocess.run([*command, *(f"--set={item}" for item in self.settings)], check=True, capture_output=True)

    def create_unique_topic(self, partitions=1, **config):
        name = f"topic-{next(self._topic_numbers)}"
        self.create_topic(name, partitions, **config)
        return name

    @cached_property
    def admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient({"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 500})

    def create_topic(self, name, partitions=1, **config):
        from confluent_kafka.admin import NewTopic

        self.admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result()
        self._wait_for_partitions(name, partitions)

    def recreate_topic(self, name, partitions=1):
        self.admin.delete_topics([name])[name].result()
        self._wait_for_partitions(name, 0)
        self.create_topic(name, partitions)

    def add_partitions(self, name, total_count):
        from confluent_kafka.admin import NewPartitions

        self.admin.create_partitions([NewPartitions(name, total_count)])[name].result()
        self._wait_for_partitions(name, total_count)

    def _wait_for_partitions(self, name, expected_count):
        def count_partitions():
            topic = self.admin.list_topics(timeout=30).topics.get(name)
            return len(topic.partitions) if topic else 0

        wait_until(lambda: count_partitions() == expected_count)

    def delete_records(self, topic, partition, before_offset):
        """Advance the log's start offset, as retention does."""
        from confluent_kafka import TopicPartition

        for future in self.admin.delete_records([TopicPartition(topic, partition, before_offset)]).values():
            assert future.result().low_watermark == before_offset

    def get_group_offsets(self, group_id):
        from confluent_kafka import ConsumerGroupTopicPartitions

        group = self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group_id)])[group_id].result()
        return {item.partition: item.offset for item in group.topic_partitions}

    def set_group_offset(self, group_id, topic, offset):
        """Commit `offset` for partition 0, with no metadata."""
        from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

        request = ConsumerGroupTopicPartitions(group_id, [TopicPartition(topic, 0, offset)])
        wait_until(
            lambda: not self.admin.alter_consumer_group_offsets([request])[group_id].result().topic_partitions[0].error
        )

    def produce_records(self, topic, records, transaction=False, is_aborted=False):
        """Write `records`, each of which is a dict of keyword arguments for `Producer.produce`."""
        from confluent_kafka import Producer

        errors = []
        settings = {"bootstrap.servers": self.address, "enable.idempotence": True, "log_level": 0}
        producer = Producer(settings | ({"transactional.id": topic} if transaction else {}))
        if transaction:
            producer.init_transactions(60)
            producer.begin_transaction()
        for record in records:
            producer.produce(topic, **record, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(60) == 0
        assert not any(errors)
        if transaction:
            (producer.abort_transaction if is_aborted else producer.commit_transaction)(60)

    def read_records(self, topic):
        """Return the committed records that `topic` currently contains."""
        from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

        settings = {"group.id": "test", "enable.auto.commit": False, "enable.partition.eof": True, "log_level": 0}
        consumer = Consumer({"bootstrap.servers": self.address, "fetch.wait.max.ms": 20, **settings})
        partition_numbers = consumer.list_topics(topic, 30).topics[topic].partitions
        # These end offsets include open transactions, so the loop below waits for those to end.
        with closing(
            Consumer({"bootstrap.servers": self.address, "isolation.level": "read_uncommitted", **settings})
        ) as probe:
            end_offsets = {
                number: probe.get_watermark_offsets(TopicPartition(topic, number), 30)[1]
                for number in partition_numbers
            }
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partition_numbers])
        records = []

        def has_read_all():
            for record in consumer.consume(10_000, 0.05):
                if not record.error():
                    records.append(record)
                elif record.offset() >= end_offsets.get(record.partition(), math.inf):
                    del end_offsets[record.partition()]
            return not end_offsets

        wait_until(has_read_all, lambda: end_offsets, 120)
        consumer.close()
        return records


@contextmanager
def run_kafka_broker(directory, settings=()):
    pytest.importorskip("confluent_kafka")
    if not any(CHECKOUT.glob(".cache/kafka/*/*.jar")) or not shutil.which("java"):
        pytest.skip("there is no Kafka broker: fetch one with scripts/kafka-broker fetch")
    broker = KafkaBroker(directory, settings)
    broker.run_action("start")
    try:
        yield broker
    finally:
        broker.run_action("kill")
        shutil.rmtree(broker.directory)
