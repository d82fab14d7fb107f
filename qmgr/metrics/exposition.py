"""Renders metric families in Prometheus's text exposition format."""

from dataclasses import dataclass
from typing import Final

from prometheus_client import Metric, generate_latest

CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _SnapshotCollector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def render_metrics(families: list[Metric]) -> bytes:
    """Return the body of a scrape. It reads only `families`, so it may run in any thread."""
    return generate_latest(_SnapshotCollector(families))
