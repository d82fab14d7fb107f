"""Builds a batch from messages, and seals it: encodes its segment and computes its checksum."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from xxhash import xxh3_64, xxh3_64_digest

from qmgr.api import headers, ids
from qmgr.api.fields import Fields, validate_label
from qmgr.api.limits import MAX_BATCHED, MAX_INLINE, MAX_LABEL, SEGMENT_TARGET
from qmgr.api.messaging import Batch
from qmgr.api.properties import encode_properties
from qmgr.api.schedule import convert_delay, convert_delivery_time
from qmgr.api.segment import Segment
from qmgr.errors import BadRequest
from qmgr_channels.envelope import MAX_BATCH_COUNT


def _create_column(name: str) -> list[Any]:
    if name not in Fields.__annotations__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    return [None] * MAX_BATCH_COUNT


@dataclass(slots=True)
class SealedBatch:
    """An encoded batch, with the size of its content in bytes."""

    batch: Batch
    size: int
    #: Each call iterates over the content from its start.
    iter_chunks: Callable[[], Iterator[memoryview]]
    #: Each `Feature` that one of its messages requires.
    features: int = 0


class BatchBuilder:
    """A batch to which messages can still be added."""

    __slots__ = ("bodies", "columns", "id", "size")

    def __init__(self) -> None:
        self.id = ids.generate_batch_id()
        self.bodies: list[bytes] = []
        self.columns: dict[str, list[Any]] = {}
        self.size = 0

    @property
    def is_full(self) -> bool:
        """Whether the batch has reached its target size or its maximum message count."""
        return self.size >= SEGMENT_TARGET or len(self.bodies) == MAX_BATCH_COUNT

    def add_message(self, body: bytes, fields: Fields) -> int:
        """Add a message and return its index. If a field is invalid, it raises and leaves the batch unchanged."""
        index = len(self.bodies)
        if fields:
            try:
                self.size += self._add_fields(index, fields)
            except BaseException:
                for column in self.columns.values():
                    column[index] = None
                raise
        self.bodies.append(body)
        self.size += len(body)
        return index

    def _add_fields(self, index: int, fields: Mapping[str, Any]) -> int:
        size = 0
        for name, value in fields.items():
            if value is None:
                continue
            column = self.columns.get(name)
            if column is None:
                column = self.columns[name] = _create_column(name)
            if name == "headers":
                column[index] = encoded_headers = headers.encode(value)
                size += len(encoded_headers)
                continue
            if name == "properties":
                column[index] = encoded_properties = value if type(value) is bytes else encode_properties(value)
                size += len(encoded_properties or b"")
                continue
            if name == "delay":
                column[index] = convert_delay(value)
                continue
            if name == "deliver_at":
                if fields.get("delay") is not None:
                    raise BadRequest("A message cannot have both delay and deliver_at. Give one of them.")
                column[index] = convert_delivery_time(value)
                continue
            is_plain = type(value) is str and value.isascii() and 0 < len(value) <= MAX_LABEL
            size += len(value) if is_plain else validate_label(name, value)
            column[index] = value
        return size

    def seal_single_message(self, body: bytes, fields: Fields) -> SealedBatch:
        """Add one message of any size to an empty builder, and seal the batch."""
        large_body = body if len(body) > MAX_BATCHED else b""
        self.add_message(b"" if large_body else body, fields)
        return self.seal_batch(large_body, len(large_body))

    def seal_batch(
        self, large_body: bytes | BinaryIO | None = None, large_size: int = 0, *, ttls: list[int | None] | None = None
    ) -> SealedBatch:
        """Encode the batch, and empty the builder.

        `large_body` is the body, of `large_size` bytes, of the batch's only message if that is too large for a segment.
        `ttls` becomes `Segment.ttls`.
        """
        count = len(self.bodies)
        columns = {name: values[:count] for name, values in self.columns.items()}
        dedupe_keys = columns.get("dedupe_key")
        unencoded_segment = Segment(
            self.bodies,
            headers=columns.get("headers"),
            keys=columns.get("key"),
            correlation_ids=columns.get("correlation_id"),
            reply_to=columns.get("reply_to"),
            dedupe_keys=dedupe_keys,
            ttls=ttls,
            delays=columns.get("delay"),
            delivery_times=columns.get("deliver_at"),
            properties=columns.get("properties"),
        )
        segment = memoryview(unencoded_segment.encode())
        self.bodies, self.columns = [], {}
        start_offset = 0 if large_body is None or isinstance(large_body, bytes) else large_body.tell()

        def iter_chunks() -> Iterator[memoryview]:
            yield segment
            for offset in range(0, large_size, MAX_INLINE):
                if isinstance(large_body, bytes):
                    yield memoryview(large_body)[offset : offset + MAX_INLINE]
                elif large_body is not None:
                    large_body.seek(start_offset + offset)
                    yield memoryview(large_body.read(min(MAX_INLINE, large_size - offset)))

        if large_size:
            hasher = xxh3_64()
            for chunk in iter_chunks():
                hasher.update(chunk)
            checksum = hasher.digest()
        else:
            checksum = xxh3_64_digest(segment)
        batch = Batch(self.id, count, checksum, segment_size=len(segment), content=[], dedupe_keys=dedupe_keys)
        return SealedBatch(batch, len(segment) + large_size, iter_chunks, unencoded_segment.get_features())
