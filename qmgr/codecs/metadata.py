"""The types that the codecs of both AMQP versions produce and consume."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final, Protocol

import msgspec

from qmgr.api.fields import Fields, validate_label
from qmgr.api.limits import MAX_DURATION, MAX_HEADERS
from qmgr.api.properties import NO_PROPERTIES, Properties
from qmgr.api.segment import Segment
from qmgr.errors import BadRequest, TooLarge

#: The headers that carry the fields for which an AMQP version has no property.
DEDUPE_KEY_HEADER: Final = "qmgr_dedupe_key"
KEY_HEADER: Final = "qmgr_key"
CLASS_HEADER: Final = "qmgr_class"
SOURCE_HEADER: Final = "qmgr_source"
ENCODED_SOURCE_HEADER: Final = SOURCE_HEADER.encode()
#: In place of headers and properties that cannot be decoded: the reason.
ERROR_HEADER: Final = "qmgr_error"

MAX_PRIORITY: Final = 9
MAX_DURATION_MS: Final = int(MAX_DURATION * 1000)
#: Publishers repeat their properties, so the codecs cache this many results, for inputs of up to this many bytes.
CACHE_ENTRY_COUNT: Final = 256
MAX_CACHED_SIZE: Final = 1024

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND: Final = timedelta(milliseconds=1)


class ParsedMessage(msgspec.Struct, gc=False):
    """A message that an AMQP client has published, in the form that a put takes."""

    body: bytes
    #: The encoded `properties`, and the keys, correlation id, reply-to name and delay in them. All are valid.
    fields: Fields
    #: From 0 to 9, or None if the publisher set none.
    priority: int | None = None
    #: In milliseconds and at least 1, or None for no expiry.
    ttl: int | None = None
    #: AMQP 0-9-1: the routing keys in the headers `CC` and `BCC`, with which the message must also be routed.
    extra_routing_keys: tuple[str, ...] = ()
    #: AMQP 1.0: the properties `to` and `subject`, and the annotation `x-opt-jms-dest`.
    address: str | None = None
    subject: str | None = None
    jms_destination_type: int | None = None


class Metadata(msgspec.Struct, gc=False):
    """The decoded properties and headers of a stored message. Header values have the types of their own format."""

    properties: Properties = NO_PROPERTIES
    headers: dict[str, Any] = {}
    is_persistent: bool = True
    #: The priority and the TTL in milliseconds that an AMQP publisher set.
    priority: int | None = None
    ttl: int | None = None
    group_sequence: int | None = None


class _SegmentOwner(Protocol):
    @property
    def segment(self) -> Segment: ...


class DeliveredMessage(Protocol):
    """The attributes of `qmgr.Message` that the codecs read."""

    @property
    def received(self) -> _SegmentOwner: ...
    @property
    def index(self) -> int: ...
    @property
    def body(self) -> bytes: ...
    @property
    def id(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def priority(self) -> int: ...
    @property
    def attempt(self) -> int: ...
    @property
    def key(self) -> str | None: ...
    @property
    def dedupe_key(self) -> str | None: ...
    @property
    def correlation_id(self) -> str | None: ...
    @property
    def reply_to(self) -> str | None: ...
    @property
    def message_class(self) -> str | None: ...
    @property
    def source(self) -> str | None: ...


def build_source_headers(message: DeliveredMessage) -> dict[str, Any]:
    """Return the headers that name the class and the source of a published message, or an empty dict for a put."""
    source = message.source
    return {} if source is None else {CLASS_HEADER: message.message_class, SOURCE_HEADER: source}


def convert_key_header(name: str, value: object) -> str:
    """Return the value of the header `name` as a key. Raises `BadRequest` or `TooLarge`."""
    text = str(int(value)) if isinstance(value, int) and not isinstance(value, bool) else value
    if not isinstance(text, str):
        raise BadRequest(f"The header {name} must be text or an integer, not {type(value).__name__}.")
    validate_label(f"header {name}", text)
    return str(text)


def convert_delay_header(name: str, value: object) -> float | None:
    """Return the header `name`, in milliseconds, as seconds, or None if it is not positive. Raises `BadRequest`."""
    if isinstance(value, str) and len(value) < 20 and value.isascii() and value.removeprefix("-").isdigit():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value <= MAX_DURATION_MS:
        raise BadRequest(f"Invalid {name}={value!r:.100}: it must be milliseconds, up to a hundred years.")
    return value / 1000 if value > 0 else None


def check_properties_size(size: int) -> None:
    """Raise `TooLarge` if a publisher's encoded headers and properties, of `size` bytes, exceed `MAX_HEADERS`."""
    if size > MAX_HEADERS:
        raise TooLarge(
            f"The headers and properties have {size:,} bytes, and the limit is {MAX_HEADERS:,}. Use the body."
        )


def convert_to_datetime(unix_ms: int) -> datetime | None:
    """Return the time `unix_ms` in UTC, or None if it is outside the years 1 to 9999."""
    try:
        return _EPOCH + unix_ms * _MILLISECOND
    except OverflowError:
        return None


def convert_to_unix_ms(time: datetime) -> int:
    """Return `time` in milliseconds since the Unix epoch. A time without a time zone is taken as UTC."""
    return ((time if time.utcoffset() is not None else time.replace(tzinfo=UTC)) - _EPOCH) // _MILLISECOND
