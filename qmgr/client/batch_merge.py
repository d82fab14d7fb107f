"""Merges the small puts of one atomic request into shared batches, which are far cheaper to store and transfer."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, cast

from msgspec.structs import astuple

from qmgr.api import headers, segment
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED
from qmgr.api.messaging import Target
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import PreparedPut
from qmgr.client.targets import convert_expiry, replace_expiry


def merge_puts(puts: Sequence[PreparedPut], *, may_mix: bool) -> list[PreparedPut]:
    """Return puts with the same messages in the same order, in which adjacent small puts are merged.

    Without `may_mix`, only those with the same target are. Merged messages get new ids. `puts` are not modified, and
    can still be sent.
    """

    def get_group_key(put: PreparedPut) -> Target | bool:
        target = put.request.target
        if target is None or target.answers or target.awaits or put.size > MAX_BATCHED:
            return False
        return may_mix or target

    merged_puts: list[PreparedPut] = []
    for is_mergeable, group in groupby(puts, get_group_key):
        adjacent_puts = list(group)
        merged_puts += _rebuild_puts(adjacent_puts) if is_mergeable and len(adjacent_puts) > 1 else adjacent_puts
    return merged_puts


def _rebuild_puts(puts: Sequence[PreparedPut]) -> Iterator[PreparedPut]:
    builder = MixedBatchBuilder()
    for put in puts:
        target = put.request.target
        assert target
        target_options = replace_expiry(astuple(target), None)
        ttl = None if target.expiry is None else convert_expiry(target.expiry)
        for body, fields in _iter_messages(put):
            if not builder.has_space_for(target_options):
                yield builder.seal_put()
                builder = MixedBatchBuilder()
            builder.add_targeted_message(target_options, ttl, body, fields)
    if builder.bodies:
        yield builder.seal_put()


def _iter_messages(put: PreparedPut) -> Iterator[tuple[bytes, Fields]]:
    for batch in put.request.batches:
        decoded_segment = segment.decode(batch.content[0], batch.count)
        columns = {
            "headers": decoded_segment.headers,
            "properties": decoded_segment.properties,
            "key": decoded_segment.keys,
            "correlation_id": decoded_segment.correlation_ids,
            "reply_to": decoded_segment.reply_to,
            "dedupe_key": decoded_segment.dedupe_keys,
            "delay": _to_seconds(decoded_segment.delays),
            "deliver_at": _to_seconds(decoded_segment.delivery_times),
        }
        for index, body in enumerate(decoded_segment.bodies):
            fields: dict[str, Any] = {name: column[index] for name, column in columns.items() if column}
            if fields.get("headers"):
                fields["headers"] = headers.decode(fields["headers"])
            yield body, cast(Fields, fields)


def _to_seconds(column: list[int | None] | None) -> list[float | None] | None:
    return [milliseconds and milliseconds / 1000 for milliseconds in column] if column else None
