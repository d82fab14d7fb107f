"""Builds prometheus-client's metric families from rows of labels and values.

The builders import prometheus-client when they are first called, so only a node that is scraped loads it.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from prometheus_client import Metric

#: For annotations only: it is a forward reference, so that naming the type imports nothing.
MetricFamily: TypeAlias = "Metric"


def build_metric_family(
    name: str, description: str, rows: Iterable[tuple[dict[str, str], float | None]]
) -> MetricFamily:
    """Return a counter family if `name` ends in `_total`, and otherwise a gauge family.

    Each row is a sample's labels and value. A row whose value is None is omitted. The labels are not copied, so the
    caller must not modify them afterwards.
    """
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Sample

    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = family_type(name, description)
    # `add_metric` would build a new dict for each of a large fleet's many thousand samples, on the event loop.
    metric.samples = [Sample(name, labels, value) for labels, value in rows if value is not None]
    return metric


def build_scalar_metric(name: str, description: str, value: float | None) -> MetricFamily:
    """Return a family with one unlabelled sample, or with no sample if `value` is None."""
    return build_metric_family(name, description, [({}, value)])


def to_unix_time(timestamp: datetime | None) -> float | None:
    """Return `timestamp` as Unix time, or None if it is None."""
    return None if timestamp is None else timestamp.timestamp()
