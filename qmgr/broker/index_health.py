"""Reports the size of the id index, as a problem and as metrics."""

from collections.abc import Iterator
from typing import Final

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.config.units import format_duration, format_size
from qmgr.queues.registry import QueueRegistry
from qmgr.store.batch_index import ARCHIVE_TREES, INDEX_TREES

#: `status` warns once the archived ids and dedupe keys exceed this fraction of the store's limit.
WARNING_FRACTION: Final = 0.4


def get_index_problems(queues: QueueRegistry) -> Iterator[Problem]:
    """Yield a problem if the archived ids and dedupe keys exceed `WARNING_FRACTION` of the store's limit."""
    store = queues.store
    size_bytes = store.db.get_tree_bytes(*ARCHIVE_TREES)
    if size_bytes <= WARNING_FRACTION * store.capacity.limit_bytes:
        return
    sizes = store.index.archive.get_usage_by_contributor()
    hint = f" The largest part is that of {max(sizes, key=sizes.__getitem__)}." if sizes else ""
    yield Problem(
        "id index",
        f"The ids and dedupe keys of history={format_duration(queues.config.history)} take {format_size(size_bytes)} "
        f"of the store's {format_size(store.capacity.limit_bytes)}.{hint} They are never discarded early, so a "
        "full store refuses puts. Lower history, which frees the space at once, or raise max_bytes or enlarge the "
        "disk.",
    )


def get_index_metrics(queues: QueueRegistry) -> list[MetricFamily]:
    """Return the metrics of the index's size and window."""
    store = queues.store
    window_seconds = store.index.get_dedupe_window(int(queues.config.history * 1000)) / 1000
    archive_ratio = store.db.get_tree_bytes(*ARCHIVE_TREES) / max(store.capacity.limit_bytes, 1)
    return [
        build_scalar_metric(
            "qmgr_index_bytes", "Disk space of ids, outcomes and dedupe keys.", store.db.get_tree_bytes(*INDEX_TREES)
        ),
        build_scalar_metric(
            "qmgr_index_archive_ratio", "The fraction of the store's limit that archived ids use.", archive_ratio
        ),
        build_scalar_metric(
            "qmgr_dedupe_window_seconds", "The period for which every id and dedupe key is retained.", window_seconds
        ),
    ]
