"""Computes the health of this node's neighbours from its own channels. The manager adds what the nodes report."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Final

from qmgr.api.health import FactCode, HealthFact, PeerHealth, Severity
from qmgr.api.reports import ChannelInfo
from qmgr.broker.context import HandlerContext
from qmgr.config.units import format_duration
from qmgr.handlers.channel_health import format_time_since

#: The age in seconds from which a backlog is a fact, whatever its cause.
BEHIND_SECONDS: Final = 60.0
#: The facts that mean that a peer has no connection at all. They imply `disconnected` for each of its channels.
OUTAGE_CODES: Final = frozenset({FactCode.NEVER_SEEN, FactCode.OFFLINE})
#: The facts that mean that messages cannot pass in at least one direction.
LINK_CODES: Final = OUTAGE_CODES | {FactCode.UNREACHABLE, FactCode.DISCONNECTED, FactCode.STOPPED}
#: The labels of the other facts are counts, which a duration would obscure.
_TIMED_CODES: Final = (LINK_CODES - {FactCode.NEVER_SEEN}) | {
    FactCode.BLOCKED,
    FactCode.BEHIND,
    FactCode.BRIDGE,
    FactCode.UNPROCESSED,
}
_FACT_RANKS: Final[dict[str, int]] = {code: rank for rank, code in enumerate(FactCode)}
_STATE_LABELS: Final = {Severity.OK: "running", Severity.IDLE: "idle"}


def assess_neighbours(context: HandlerContext, channels: Iterable[ChannelInfo]) -> list[PeerHealth]:
    """Return the health of the peer of each of `channels`, most severe first."""
    channels_by_peer = defaultdict(list)
    for channel in channels:
        channels_by_peer[channel.peer].append(channel)
    peers = [_assess_neighbour(context, peer, peer_channels) for peer, peer_channels in channels_by_peer.items()]
    return sorted(peers, key=get_sort_key)


def assess_peer(
    context: HandlerContext,
    name: str,
    facts: Iterable[HealthFact],
    *,
    connected: bool,
    last_seen: datetime | None,
    waiting: int,
) -> PeerHealth:
    """Return the health of the peer `name`, for which `facts` hold and `waiting` messages wait."""
    facts = sorted(facts, key=lambda fact: (_FACT_RANKS[fact.code], fact.since))
    if any(fact.code in OUTAGE_CODES for fact in facts):
        facts = [fact for fact in facts if fact.code != FactCode.DISCONNECTED]
    severity = FactCode(facts[0].code).severity if facts else Severity.OK if connected else Severity.IDLE
    summaries: dict[str, str] = {}
    for fact in facts:
        duration = f" for {format_time_since(context, fact.since)}" if fact.code in _TIMED_CODES else ""
        summaries.setdefault(fact.label, fact.label + duration)
    is_reachable = not any(fact.code in LINK_CODES or fact.code == FactCode.BACKLOG_UNKNOWN for fact in facts)
    return PeerHealth(
        name=name,
        severity=severity,
        summary=list(summaries.values()) or [_STATE_LABELS[severity]],
        facts=facts,
        connected=connected,
        last_seen=last_seen,
        waiting=waiting,
        accepts_commands=is_reachable and context.network.managed_by == context.name,
    )


def create_outage_fact(context: HandlerContext, peer: str, since: datetime, *, was_seen: bool) -> HealthFact:
    """Return the fact that `peer` has had no connection from `since` on, and unless `was_seen`, none before."""
    duration = format_time_since(context, since)
    if was_seen:
        code, label, cause = FactCode.OFFLINE, "offline", f"offline for {duration}."
    else:
        code, label, cause = FactCode.NEVER_SEEN, "never seen", f"not seen since it was added, {duration} ago."
    text = f"{cause} Check its machine and its link. At {peer}, run: qmgr status"
    return HealthFact(code=code, node=peer, subject=peer, since=since, label=label, text=text)


def find_behind_fact(context: HandlerContext, peer: str, oldest_age: float | None) -> HealthFact | None:
    """Return the fact that a message to or from `peer` has waited for `oldest_age` seconds, if that is too long."""
    if oldest_age is None or oldest_age < BEHIND_SECONDS:
        return None
    clock = context.store.clock
    since = clock.monotonic_to_datetime(context.timers.now() - oldest_age)
    text = f"A message to or from it has waited for {format_duration(round(oldest_age))}."
    return HealthFact(code=FactCode.BEHIND, node=peer, subject=peer, since=since, label="behind", text=text)


def get_sort_key(peer: PeerHealth) -> tuple[int, float, list[str | int]]:
    """Order by severity, then by the beginning of the most severe fact, and then by name, with SHOP2 before SHOP10."""
    name_parts = [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", peer.name))]
    return peer.severity.rank, peer.facts[0].since.timestamp() if peer.facts else 0, name_parts


def _assess_neighbour(context: HandlerContext, peer: str, channels: list[ChannelInfo]) -> PeerHealth:
    history, clock = context.channels.history, context.store.clock
    record = history.get_peer_record(peer)
    is_connected = any(channel.peer_bind for channel in history.list_channels(peer))
    last_contact = clock.get_elapsed_time() if is_connected else record.last_contact
    last_seen = None if last_contact is None else clock.elapsed_to_datetime(last_contact)
    facts = [fact for channel in channels for fact in channel.facts]
    if last_seen is None:
        is_managed = context.network.managed_by == context.name
        if is_managed or record.is_lost or any(fact.code == FactCode.DISCONNECTED for fact in facts):
            facts.append(create_outage_fact(context, peer, clock.elapsed_to_datetime(record.added_at), was_seen=False))
    elif record.is_lost and not is_connected:
        facts.append(create_outage_fact(context, peer, last_seen, was_seen=True))
    if behind_fact := find_behind_fact(context, peer, max(channel.oldest_age or 0 for channel in channels)):
        facts.append(behind_fact)
    waiting = sum(channel.pending for channel in channels)
    return assess_peer(context, peer, facts, connected=is_connected, last_seen=last_seen, waiting=waiting)
