"""Exports the peers' health and `qmgr node list` as metrics, so that one scrape of the manager covers the fleet."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

from qmgr.api.fleet import Backlog, FileState, NodeInfo
from qmgr.api.health import HealthFact, PeerHealth
from qmgr.api.metrics import MetricFamily, build_metric_family, to_unix_time
from qmgr.api.reports import ChannelInfo


def _get_backlog_count(backlog: Backlog | None) -> int | None:
    return backlog.count if backlog else None


def _get_backlog_age(backlog: Backlog | None) -> float | None:
    return backlog.oldest_age or 0 if backlog else None


def _get_space_low_flag(node: NodeInfo) -> int | None:
    return int(any(problem.subject == "space" for problem in node.problems)) if node.reported_at else None


_GAUGES: Final[dict[str, tuple[str, Callable[[NodeInfo], float | None]]]] = {
    "connected": ("Whether the node has a connection now.", lambda node: int(node.connected)),
    "last_seen_timestamp_seconds": (
        "When the node was last connected, or 0 for never.",
        lambda node: to_unix_time(node.last_seen) or 0,
    ),
    "last_report_timestamp_seconds": (
        "When its last report was received.",
        lambda node: to_unix_time(node.reported_at),
    ),
    "behind_seconds": ("The maximum of its time offline and the ages of its backlogs.", lambda node: node.behind),
    "inbound_messages": ("Messages queued for the node.", lambda node: _get_backlog_count(node.to_node)),
    "inbound_oldest_age_seconds": (
        "Age of the oldest inbound message, or 0.",
        lambda node: _get_backlog_age(node.to_node),
    ),
    "outbound_messages": (
        "Messages queued on the node for other nodes. Absent while that is unknown.",
        lambda node: _get_backlog_count(node.from_node),
    ),
    "outbound_oldest_age_seconds": (
        "Age of the oldest outbound message, or 0.",
        lambda node: _get_backlog_age(node.from_node),
    ),
    "local_oldest_age_seconds": ("Age of its oldest local message, or 0.", lambda node: node.local_oldest_age),
    "failed_messages": ("Messages on it that wait for an operator.", lambda node: node.failed),
    "dead_messages": ("Messages in its DEAD queue.", lambda node: node.dead),
    "gap_messages": ("Messages to or from it that a restore may have lost.", lambda node: node.gaps),
    "free_bytes": ("Free capacity of its store.", lambda node: node.free_bytes),
    "space_low": ("Whether less than a quarter of its store is left.", _get_space_low_flag),
    "problems": (
        "Problems that its status lists, up to ten.",
        lambda node: len(node.problems) if node.reported_at else None,
    ),
    "config_current": ("Whether it runs the manager's file.", lambda node: int(node.config_state is FileState.CURRENT)),
    "certificate_expiry_timestamp_seconds": (
        "When its certificate expires.",
        lambda node: to_unix_time(node.certificate_expires),
    ),
}


def build_health_families(peers: list[PeerHealth], channels: list[ChannelInfo]) -> list[MetricFamily]:
    """Return the metric families of the severity of `peers`, and of the facts of `peers` and `channels`."""
    return [
        build_metric_family(
            "qmgr_peer_healthy",
            "1 if no fact holds for the peer.",
            (({"peer": peer.name}, int(not peer.severity.needs_attention)) for peer in peers),
        ),
        build_metric_family(
            "qmgr_peer_fact_since_timestamp_seconds",
            "When a fact about the peer began to hold.",
            (sample for peer in peers for sample in _iter_fact_samples({"peer": peer.name}, peer.facts)),
        ),
        build_metric_family(
            "qmgr_channel_fact_since_timestamp_seconds",
            "When a fact about the channel began to hold.",
            (sample for channel in channels for sample in _iter_fact_samples({"channel": channel.name}, channel.facts)),
        ),
    ]


def _iter_fact_samples(labels: dict[str, str], facts: Iterable[HealthFact]) -> Iterator[tuple[dict[str, str], float]]:
    """Yield one sample for each distinct set of labels. Of several gaps on one channel, that is the oldest."""
    start_times: dict[tuple[str, str, str], float] = {}
    for fact in sorted(facts, key=lambda fact: fact.since):
        start_times.setdefault((str(fact.code), fact.node, fact.subject), fact.since.timestamp())
    for (code, node, subject), start_time in start_times.items():
        yield labels | {"code": code, "location": node, "subject": subject}, start_time


def build_families(nodes: list[NodeInfo]) -> list[MetricFamily]:
    """Return the `qmgr_peer_*` metric families, with a sample for each of `nodes`."""
    info_samples = [
        (
            {
                "peer": node.name,
                "version": node.version or "",
                "digest": node.config_digest or "",
                "state": node.config_state,
            },
            1,
        )
        for node in nodes
    ]
    return [
        build_metric_family(
            "qmgr_peer_info", "The node's version, and the digest and state of its file.", info_samples
        ),
        *(
            build_metric_family(
                f"qmgr_peer_{name}", help_text, (({"peer": node.name}, get_value(node)) for node in nodes)
            )
            for name, (help_text, get_value) in _GAUGES.items()
        ),
    ]
