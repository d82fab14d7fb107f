"""The state that a Kafka bridge's threads share: settings, translator, statistics and problems."""

import importlib
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from confluent_kafka import KafkaError

from qmgr.bridges.assignment import Assignment
from qmgr.bridges.context import BridgeContext, format_error
from qmgr.bridges.kafka.identifiers import compute_group_id
from qmgr.bridges.kafka.offsets import Position
from qmgr.bridges.report import BridgeReport
from qmgr.config.model import KafkaBridge, KafkaSource
from qmgr.config.secrets import resolve_secret
from qmgr.errors import ConfigError

Translator = Callable[[dict[str, Any]], dict[str, Any] | None]


class KafkaContext(BridgeContext[KafkaBridge]):
    """Derives the bridge's reports from librdkafka's statistics, and from the problems that its threads set."""

    def __init__(self, assignment: Assignment[KafkaBridge], report_stream: BinaryIO) -> None:
        super().__init__(assignment, report_stream)
        #: The consumer group's id, which is also the key of a source's offsets in the store.
        self.group_id = compute_group_id(assignment.endpoint, assignment.system)
        self._lock = threading.Lock()
        self._is_connected = False
        self._kafka_error: str | None = None
        self._lags: dict[object, int] = {}
        self._stored_positions: dict[int, Position] = {}
        self._thread_problems: dict[object, BridgeReport] = {}
        self._translator: Translator | None = None

    @property
    def source(self) -> KafkaSource:
        """The endpoint of a bridge that is a source."""
        assert isinstance(self.assignment.endpoint, KafkaSource)
        return self.assignment.endpoint

    def load_translator(self) -> None:
        """Import the endpoint's translator, if it has one. Raises `ConfigError` if that fails or it is not callable."""
        name = self.assignment.endpoint.translator
        if name:
            module, _, function = name.partition(":")
            try:
                self._translator = getattr(importlib.import_module(module), function)
            except Exception as error:
                raise ConfigError(f"its translator {name} cannot be loaded ({format_error(error)})") from None
            if not callable(self._translator):
                raise ConfigError(f"its translator {name} is not a function")

    def translate_headers(self, headers: dict[str, Any]) -> dict[str, Any]:
        """Return the translated headers. The translator receives a copy, which it modifies or replaces."""
        if self._translator is None:
            return headers
        headers_copy = dict(headers)
        translated_headers = self._translator(headers_copy)
        return headers_copy if translated_headers is None else dict(translated_headers)

    def build_settings(self, defaults: dict[str, Any], fixed_settings: dict[str, Any]) -> dict[str, Any]:
        """Return librdkafka's settings. The endpoint's override `defaults`, and `fixed_settings` overrides both."""
        endpoint = self.assignment.endpoint
        return {
            "reconnect.backoff.max.ms": 5000,
            "socket.keepalive.enable": True,
            # librdkafka's log would flood the node's log during an outage. `_on_error` receives the same errors.
            "log_level": 0,
            **defaults,
            **{
                name: value if isinstance(value, str) else resolve_secret(name, value)
                for name, value in endpoint.settings.items()
            },
            "bootstrap.servers": ",".join(endpoint.brokers),
            "client.id": endpoint.client_id or f"qmgr-{self.assignment.node}-{self.assignment.name}",
            "statistics.interval.ms": 500,
            "stats_cb": self._on_statistics,
            "error_cb": self._on_error,
            **fixed_settings,
        }

    def set_thread_problem(self, report: BridgeReport | None) -> None:
        """Report the problem that blocks the calling thread. None clears it."""
        thread_id = threading.get_ident()
        with self._lock:
            if self._thread_problems.get(thread_id) == report:
                return
            if report:
                self._thread_problems[thread_id] = report
            else:
                del self._thread_problems[thread_id]
        self._report_state()

    def set_stored_offsets(self, positions: Mapping[int, Position]) -> None:
        """Record the stored positions of these partitions, from which the lag is computed."""
        self._stored_positions.update(positions)

    def clear_statistics(self) -> None:
        """Discard the lags of consumers that have been closed."""
        with self._lock:
            self._lags.clear()

    def _on_error(self, error: KafkaError) -> None:
        # This error only summarizes the errors of the individual brokers.
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._kafka_error = error.str()

    def _on_statistics(self, text: str) -> None:
        statistics = json.loads(text)
        partitions = [
            partition for topic in statistics["topics"].values() for partition in topic["partitions"].values()
        ]
        fetched_partitions = [
            partition for partition in partitions if partition["desired"] and partition["ls_offset"] >= 0
        ]
        with self._lock:
            self._is_connected = any(broker["state"] == "UP" for broker in statistics["brokers"].values())
            self._lags[statistics["name"]] = sum(map(self._compute_lag, fetched_partitions))
            if self._is_connected:
                self._kafka_error = None
        self._report_state()

    def _compute_lag(self, partition: dict[str, int]) -> int:
        stored_offset = self._stored_positions.get(partition["partition"], Position()).offset
        return max(partition["ls_offset"] - max(stored_offset, partition["lo_offset"]), 0)

    def _report_state(self) -> None:
        endpoint = self.assignment.endpoint
        with self._lock:
            if self._kafka_error and not self._is_connected:
                report = BridgeReport("retrying", self._kafka_error)
            elif self._thread_problems:
                report = next(iter(self._thread_problems.values()))
            elif self._is_connected:
                group = f" as the group {self.group_id}" if endpoint.direction == "source" else ""
                report = BridgeReport("running", f"connected to the topic {endpoint.topic}{group}")
            else:
                report = BridgeReport("starting", f"connecting to {', '.join(endpoint.brokers)}")
            # A blocked consumer does not fetch, so its end offsets are stale and the lag is unknown.
            lag = sum(self._lags.values()) if report.state == "running" else None
            self.send_report(BridgeReport(report.state, report.reason, lag))
