"""Determines whether a peer has the features that messages require. Sending them otherwise would lose fields."""

from typing import Final

from qmgr.errors import Corrupt
from qmgr.store.records import Entry
from qmgr.store.store import Store
from qmgr_channels.envelope import Feature

#: Seconds between checks of a subqueue that is blocked: its first message may have become due, or been removed.
RECHECK_INTERVAL: Final = 1.0

_REASON_TEMPLATES: Final = {
    Feature.PROPERTIES: (
        "the next message has properties, which the release on {peer} does not support. Upgrade {peer}, or cancel the "
        "message"
    ),
    Feature.SCHEDULE: (
        "the next message has a delay or a delivery time, which the release on {peer} does not support, so it is sent "
        "once it is due. Upgrade {peer}, or cancel the message"
    ),
}


def find_unsupported_reason(store: Store, entry: Entry, mask: int, peer: str, peer_features: int) -> str | None:
    """Return why the messages `mask` of `entry` cannot be sent to `peer`, which has `peer_features`, or None."""
    try:
        features = store.read_segment(entry).get_features(mask) & ~peer_features
    except Corrupt:
        # The transfer reports the damage.
        return None
    if features & Feature.SCHEDULE and not store.schedule.partition_messages(entry, mask)[1]:
        features &= ~Feature.SCHEDULE.value
    return next((text.format(peer=peer) for feature, text in _REASON_TEMPLATES.items() if features & feature), None)
