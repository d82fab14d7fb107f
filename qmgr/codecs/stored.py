"""Reads the headers and properties of a stored message, whichever protocol put it."""

from typing import Any

from msgspec.structs import replace

from qmgr.api import headers
from qmgr.api.properties import AMQP091_TAG, AMQP10_TAG, NATIVE_TAG, NO_PROPERTIES, Properties, decode_properties
from qmgr.api.segment import Segment
from qmgr.codecs import amqp091_properties, amqp10_sections
from qmgr.codecs.conversion import convert_to_native
from qmgr.codecs.metadata import (
    ERROR_HEADER,
    SOURCE_HEADER,
    DeliveredMessage,
    Metadata,
    build_source_headers,
    convert_to_datetime,
)
from qmgr.codecs.values import DecodeError
from qmgr.errors import Corrupt, QmgrError


def read_metadata(segment: Segment, index: int) -> Metadata:
    """Decode the headers and properties of the message at `index`. Raises `Corrupt`."""
    data = segment.properties[index] if segment.properties else None
    if not data or data[0] == NATIVE_TAG:
        properties = decode_properties(data) if data else NO_PROPERTIES
        return Metadata(properties, headers.decode(segment.headers[index] if segment.headers else None))
    try:
        if data[0] == AMQP091_TAG:
            return amqp091_properties.decode_metadata(data)
        if data[0] == AMQP10_TAG:
            return amqp10_sections.decode_metadata(data)
    except DecodeError as error:
        raise Corrupt(f"The message's properties cannot be decoded. {error}") from None
    raise Corrupt(f"The message's properties have the unknown format tag {data[0]}.")


def read_headers_and_properties(segment: Segment, index: int) -> tuple[dict[str, Any], Properties]:
    """Return the headers, with the types that Python puts, and the properties at `index`. Raises `Corrupt`."""
    metadata = read_metadata(segment, index)
    data = segment.properties[index] if segment.properties else None
    is_native = not data or data[0] == NATIVE_TAG
    return metadata.headers if is_native else convert_to_native(metadata.headers), metadata.properties


def convert_to_native_format(segment: Segment, index: int) -> tuple[bytes | None, Properties]:
    """Return the headers at `index` as a value of `Segment.headers`, and the properties. It never raises.

    If they cannot be converted, the only header is `ERROR_HEADER`.
    """
    data = segment.properties[index] if segment.properties else None
    try:
        if not data or data[0] == NATIVE_TAG:
            properties = decode_properties(data) if data else NO_PROPERTIES
            return segment.headers[index] if segment.headers else None, properties
        decoded_headers, properties = read_headers_and_properties(segment, index)
        return headers.encode(decoded_headers) if decoded_headers else None, properties
    except QmgrError as error:
        return headers.encode({ERROR_HEADER: str(error)}), NO_PROPERTIES


def read_published_headers(encoded_properties: bytes) -> dict[str, Any]:
    """Return the headers of a `ParsedMessage` with this `fields["properties"]`, with the types that Python puts."""
    return read_headers_and_properties(Segment([b""], properties=[encoded_properties]), 0)[0]


def read_metadata_or_error(segment: Segment, index: int) -> Metadata:
    """As `read_metadata`, but return the reason in the header `ERROR_HEADER` instead of raising."""
    try:
        return read_metadata(segment, index)
    except Corrupt as error:
        return Metadata(headers={ERROR_HEADER: str(error)})


def add_default_properties(properties: Properties, message_id: str) -> Properties:
    """Return `properties` with the id `message_id` and its time of the put, where it has no id or timestamp."""
    if properties.message_id is None:
        properties = replace(properties, message_id=message_id)
    if properties.timestamp is None:
        # A client chooses the id, so its time may be out of range.
        put_time = convert_to_datetime(int(message_id[:8] + message_id[9:13], 16)) or convert_to_datetime(0)
        properties = replace(properties, timestamp=put_time)
    return properties


def read_delivered_metadata(message: DeliveredMessage) -> Metadata:
    """Return the metadata with which `message` is converted to another format. It never raises."""
    metadata = read_metadata_or_error(message.received.segment, message.index)
    metadata.properties = add_default_properties(metadata.properties, message.id)
    metadata.headers.pop(SOURCE_HEADER, None)
    metadata.headers |= build_source_headers(message)
    return metadata
