"""Builds the copy of a message that goes to a dead-letter exchange, with RabbitMQ's header `x-death`."""

from typing import Any, Final, Literal

import msgspec
from msgspec.structs import replace

from qmgr.api import headers
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_ENCODED_PROPERTIES
from qmgr.api.properties import AMQP091_TAG, AMQP10_TAG, encode_properties
from qmgr.api.segment import Segment
from qmgr.codecs import amqp091_properties, amqp10_sections
from qmgr.codecs.conversion import DEATH_HEADER, convert_to_native
from qmgr.codecs.metadata import DEDUPE_KEY_HEADER, Metadata, convert_to_datetime
from qmgr.codecs.stored import read_metadata
from qmgr.errors import TooLarge

DeathReason = Literal["rejected", "expired", "maxlen", "delivery_limit"]
#: `x-death` has an entry for each pair of a queue and a reason. It keeps this many of the most recent.
MAX_DEATH_ENTRIES: Final = 32

_STORED_UPDATERS: Final = {AMQP091_TAG: amqp091_properties.update_stored, AMQP10_TAG: amqp10_sections.update_stored}


class DeadLetter(msgspec.Struct):
    """What the put of a dead-lettered copy needs besides the body and the priority."""

    #: They have no dedupe key and no delay, and the properties have no expiration.
    fields: Fields
    #: The routing key of the copy, and then those in the header `CC` unless the queue overrides the key.
    routing_keys: list[str]
    #: The headers of the copy, with the types that Python puts.
    headers: dict[str, Any]
    #: The queues that the message has left since it was last rejected. A copy to one of them would cycle forever.
    cycle_queues: frozenset[str]


def build_dead_letter(
    segment: Segment,
    index: int,
    *,
    queue: str,
    reason: DeathReason,
    unix_time: float,
    exchange: str,
    routing_key: str | None,
) -> DeadLetter:
    """Return the copy for the dead-letter exchange `exchange` of the message at `index`, which leaves `queue`.

    With `routing_key` None, the copy keeps the message's routing key, or gets `queue` if it has none. Raises `Corrupt`
    if the headers cannot be decoded, and `TooLarge` if they have no space for `x-death`.
    """
    metadata = read_metadata(segment, index)
    old_headers = convert_to_native(metadata.headers)
    old_exchange = metadata.properties.exchange or ""
    old_key = queue if metadata.properties.routing_key is None else metadata.properties.routing_key
    cc_header = old_headers.get("CC")
    old_keys = [old_key, *(key for key in (cc_header if isinstance(cc_header, list) else ()) if isinstance(key, str))]
    entry: dict[str, Any] = {
        "count": 1,
        "reason": reason,
        "queue": queue,
        "time": convert_to_datetime(1000 * int(unix_time)),
        "exchange": old_exchange,
        "routing-keys": old_keys,
    }
    if metadata.ttl is not None:
        entry["original-expiration"] = str(int(metadata.ttl))
    deaths = _add_death_entry(old_headers.get(DEATH_HEADER), entry)
    changes: dict[str, Any] = {DEATH_HEADER: deaths, DEDUPE_KEY_HEADER: None}
    for name, value in ("reason", reason), ("queue", queue), ("exchange", old_exchange):
        if f"x-first-death-{name}" not in old_headers:
            changes[f"x-first-death-{name}"] = value
        changes[f"x-last-death-{name}"] = value
    if routing_key is not None:
        changes["CC"] = None
    routing_keys = old_keys if routing_key is None else [routing_key]
    new_headers = {
        name: value for name, value in (old_headers | changes).items() if value is not None or name not in changes
    }
    fields = _build_fields(segment, index, metadata, changes, new_headers, (exchange, routing_keys[0]))
    return DeadLetter(fields, routing_keys, new_headers, _find_cycle_queues(deaths))


def _add_death_entry(old_deaths: object, entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `entry`, with the count of an earlier one for its queue and reason added, and then the other entries."""
    deaths = [entry]
    for death in old_deaths if isinstance(old_deaths, list) else ():
        if not isinstance(death, dict):
            continue
        if death.get("queue") != entry["queue"] or death.get("reason") != entry["reason"]:
            deaths.append(death)
        elif type(death.get("count")) is int and 0 < death["count"] < 1 << 62:
            entry["count"] = death["count"] + 1
    return deaths[:MAX_DEATH_ENTRIES]


def _find_cycle_queues(deaths: list[dict[str, Any]]) -> frozenset[str]:
    queues = set()
    for death in deaths:
        if death.get("reason") == "rejected":
            break
        if isinstance(death.get("queue"), str):
            queues.add(death["queue"])
    return frozenset(queues)


def _build_fields(
    segment: Segment,
    index: int,
    metadata: Metadata,
    changes: dict[str, Any],
    new_headers: dict[str, Any],
    route: tuple[str, str],
) -> Fields:
    fields: Fields = {
        "key": segment.keys[index] if segment.keys else None,
        "correlation_id": segment.correlation_ids[index] if segment.correlation_ids else None,
        "reply_to": segment.reply_to[index] if segment.reply_to else None,
    }
    stored_properties = segment.properties[index] if segment.properties else None
    if stored_properties and stored_properties[0] in _STORED_UPDATERS:
        data = _STORED_UPDATERS[stored_properties[0]](stored_properties, changes, route=route, clear_ttl=True)
        if len(data) > MAX_ENCODED_PROPERTIES:
            raise TooLarge(
                f"With {DEATH_HEADER}, the headers and properties have {len(data):,} bytes, "
                f"and the limit is {MAX_ENCODED_PROPERTIES:,}."
            )
        fields["properties"] = data
    else:
        # It raises now, so that the put of the copy cannot.
        headers.encode(new_headers)
        fields["headers"] = new_headers
        fields["properties"] = encode_properties(replace(metadata.properties, exchange=route[0], routing_key=route[1]))
    return fields
