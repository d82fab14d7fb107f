"""Provides one Kafka broker for the whole test session."""

import pytest

from tests.bridges.kafka.broker import run_kafka_broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with run_kafka_broker(tmp_path_factory.mktemp("kafka") / "data", ["log.cleaner.backoff.ms=500"]) as kafka_broker:
        yield kafka_broker
