"""A segment holds a batch's messages, with one column for each field. A column that no message uses is omitted."""

from collections.abc import Callable
from typing import Annotated, Any, Final, TypeVar

import msgspec
from msgspec import Meta

from qmgr.api.limits import LATEST_DELIVERY_TIME, MAX_DURATION, MAX_ENCODED_PROPERTIES, MAX_HEADERS, MAX_LABEL
from qmgr.errors import Corrupt
from qmgr_channels import bitmap, framing
from qmgr_channels.envelope import Feature

T = TypeVar("T")
Label = Annotated[str, Meta(max_length=MAX_LABEL)]
TtlMilliseconds = Annotated[int, Meta(ge=1, le=int(MAX_DURATION * 1000))]
UnixMilliseconds = Annotated[int, Meta(ge=1, le=LATEST_DELIVERY_TIME)]


class Segment(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The bodies and fields of the messages of a batch, as columns of equal length."""

    #: A large message's body is empty here: it follows the segment.
    bodies: list[bytes]
    headers: list[Annotated[bytes, Meta(max_length=MAX_HEADERS)] | None] | None = None
    keys: list[Label | None] | None = None
    correlation_ids: list[Label | None] | None = None
    reply_to: list[Label | None] | None = None
    #: Set only in the encoded form: the columns hold just the message with this index, and all others are blank.
    single_index: Annotated[int, Meta(ge=0)] | None = None
    dedupe_keys: list[Label | None] | None = None
    #: The time from the put until each message expires, or None for never. See `Envelope.has_ttls`.
    ttls: list[TtlMilliseconds | None] | None = None
    #: The time from the put until each message may be delivered, and the Unix time from which it may be. A message has
    #: at most one of them. See `qmgr.store.schedule`.
    delays: list[TtlMilliseconds | None] | None = None
    delivery_times: list[UnixMilliseconds | None] | None = None
    #: The standard properties, in a format of `qmgr.api.properties`. The AMQP formats hold the headers too.
    properties: list[Annotated[bytes, Meta(max_length=MAX_ENCODED_PROPERTIES)] | None] | None = None

    def get_features(self, mask: int = -1) -> int:
        """Return each `Feature` that one of the messages `mask` requires. The default is all messages."""
        features = 0
        for feature, column in (
            (Feature.SCHEDULE, self.delays),
            (Feature.SCHEDULE, self.delivery_times),
            (Feature.PROPERTIES, self.properties),
        ):
            if column and any(bitmap.select_values(column, mask & bitmap.full_mask(len(column)))):
                features |= feature.value
        return features

    def encode(self) -> bytes:
        """Return the segment as msgpack."""
        return _ENCODER.encode(self)

    def select_messages(self, mask: int) -> "Segment":
        """Return a copy for encoding in which the messages outside `mask` are blank, so that each keeps its index."""
        indexes = bitmap.to_indexes(mask)
        if len(indexes) == 1:
            return self._map_columns(lambda column, blank: [column[indexes[0]]], single_index=indexes[0])

        def blank_unselected(column: list[T], blank: T) -> list[T]:
            selected_values = [blank] * len(column)
            for index in indexes:
                selected_values[index] = column[index]
            return selected_values

        return self._map_columns(blank_unselected)

    def _map_columns(
        self, transform: Callable[[list[Any], Any], list[Any]], single_index: int | None = None
    ) -> "Segment":
        """Return a segment with `transform(column, blank_value)` in place of each column that is present."""
        return Segment(
            transform(self.bodies, b""),
            self.headers and transform(self.headers, None),
            self.keys and transform(self.keys, None),
            self.correlation_ids and transform(self.correlation_ids, None),
            self.reply_to and transform(self.reply_to, None),
            single_index,
            self.dedupe_keys and transform(self.dedupe_keys, None),
            self.ttls and transform(self.ttls, None),
            self.delays and transform(self.delays, None),
            self.delivery_times and transform(self.delivery_times, None),
            self.properties and transform(self.properties, None),
        )


class _TtlView(msgspec.Struct, array_like=True, gc=False):
    """The fields of `Segment` in the same order, of which only those that `decode_ttls` needs are decoded."""

    bodies: msgspec.Raw
    headers: msgspec.Raw = msgspec.Raw()
    keys: msgspec.Raw = msgspec.Raw()
    correlation_ids: msgspec.Raw = msgspec.Raw()
    reply_to: msgspec.Raw = msgspec.Raw()
    single_index: Annotated[int, Meta(ge=0)] | None = None
    dedupe_keys: msgspec.Raw = msgspec.Raw()
    ttls: list[TtlMilliseconds | None] | None = None


class _ScheduleView(_TtlView, array_like=True, gc=False):
    """As `_TtlView`, for `decode_schedule`."""

    delays: list[TtlMilliseconds | None] | None = None
    delivery_times: list[UnixMilliseconds | None] | None = None


class DedupeColumns(msgspec.Struct, array_like=True, gc=False):
    """The fields of `Segment` in the same order, of which only those that `decode_dedupe_columns` needs are decoded."""

    bodies: list[memoryview]
    headers: msgspec.Raw = msgspec.Raw()
    keys: msgspec.Raw = msgspec.Raw()
    correlation_ids: msgspec.Raw = msgspec.Raw()
    reply_to: msgspec.Raw = msgspec.Raw()
    single_index: int | None = None
    dedupe_keys: list[Label | None] | None = None


class HeaderColumns(msgspec.Struct, array_like=True, gc=False):
    """The fields of `Segment` in the same order, of which only those that a selector can test are decoded."""

    bodies: msgspec.Raw
    headers: list[bytes | None] | None = None
    keys: list[str | None] | None = None
    correlation_ids: list[str | None] | None = None
    reply_to: msgspec.Raw = msgspec.Raw()
    single_index: int | None = None
    dedupe_keys: list[str | None] | None = None
    ttls: msgspec.Raw = msgspec.Raw()
    delays: msgspec.Raw = msgspec.Raw()
    delivery_times: msgspec.Raw = msgspec.Raw()
    properties: list[bytes | None] | None = None


_ENCODER: Final = msgspec.msgpack.Encoder()
_DECODER: Final = msgspec.msgpack.Decoder(Segment)
_DEDUPE_DECODER: Final = msgspec.msgpack.Decoder(DedupeColumns)
_TTL_DECODER: Final = msgspec.msgpack.Decoder(_TtlView)
_SCHEDULE_DECODER: Final = msgspec.msgpack.Decoder(_ScheduleView)


def decode(data: bytes | memoryview, count: int) -> Segment:
    """Decode a segment of `count` messages. Raises `Corrupt` if it is malformed or has another count."""
    try:
        segment = framing.decode(_DECODER, data)
    except framing.ProtocolError as error:
        raise Corrupt(f"The batch's segment is {error}.") from None
    single_index = segment.single_index
    if single_index is not None:
        if single_index >= count:
            raise Corrupt(f"The batch's segment has single_index={single_index}, but its envelope has count={count}.")
        segment = segment._map_columns(
            lambda column, blank: [blank] * single_index + column + [blank] * (count - single_index - 1)
        )
    labels = segment.keys, segment.correlation_ids, segment.reply_to, segment.dedupe_keys
    times = segment.ttls, segment.delays, segment.delivery_times
    for column in (segment.bodies, segment.headers, segment.properties, *times, *labels):
        if column is not None and len(column) != count:
            raise Corrupt(f"The batch's segment holds {len(column)} messages, but its envelope has count={count}.")
    return segment


def decode_dedupe_columns(data: memoryview, count: int) -> Segment | DedupeColumns:
    """Return the `bodies` and `dedupe_keys` of a segment of `count` messages, without copying. Raises `Corrupt`."""
    try:
        view = framing.decode(_DEDUPE_DECODER, data)
    except framing.ProtocolError as error:
        raise Corrupt(f"The batch's segment is {error}.") from None
    if view.dedupe_keys and view.single_index is None and len(view.dedupe_keys) == len(view.bodies) == count:
        return view
    return decode(data, count)


def decode_ttls(data: bytes | memoryview, count: int) -> list[int | None]:
    """Return the TTL of each of the `count` messages of a segment, without copying its bodies. Raises `Corrupt`."""
    try:
        view = framing.decode(_TTL_DECODER, data)
    except framing.ProtocolError as error:
        raise Corrupt(f"The batch's segment is {error}.") from None
    if view.ttls is not None and view.single_index is None and len(view.ttls) == count:
        return view.ttls
    return decode(data, count).ttls or [None] * count


def decode_schedule(data: bytes | memoryview, count: int) -> tuple[list[int | None] | None, list[int | None] | None]:
    """Return the `delays` and `delivery_times` of a segment of `count` messages, as `decode_ttls` does its TTLs."""
    try:
        view: _ScheduleView | Segment = framing.decode(_SCHEDULE_DECODER, data)
    except framing.ProtocolError as error:
        raise Corrupt(f"The batch's segment is {error}.") from None
    columns = view.delays, view.delivery_times
    if view.single_index is not None or any(column is not None and len(column) != count for column in columns):
        view = decode(data, count)
    return view.delays, view.delivery_times
