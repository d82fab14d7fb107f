"""Parses the messages of one AMQP 1.0 link without decoding the same leading sections each time.

Up to the end of the properties section, consecutive messages of a sender usually differ only in their id and their
timestamps, on which the node does not act. A *template* holds the result of parsing those sections once, and a mask of
the bits that must be equal in a later message for that result to apply. One comparison of integers checks them all.
"""

from typing import Final, NamedTuple

from qmgr.codecs import amqp10_sections as layout
from qmgr.codecs.amqp10_message import parse_message, parse_remaining_sections
from qmgr.codecs.amqp10_types import skip_value
from qmgr.codecs.metadata import ParsedMessage

MAX_TEMPLATE_SIZE: Final = 1024
#: The template is replaced after this many messages that do not match it, since building one costs several parses.
MISSES_PER_TEMPLATE: Final = 32

_STRING8: Final = 0xA1
_BINARY8: Final = 0xA0
_LIST8: Final = 0xC0
_LIST32: Final = 0xD0
#: The format codes for which any content is valid: uint, ulong and their short forms, timestamp and uuid.
_FIXED_WIDTH_CODES: Final = frozenset({0x52, 0x53, 0x70, 0x80, 0x83, 0x98})


class _Template(NamedTuple):
    size: int
    mask: int
    masked_value: int
    #: The arguments of `parse_remaining_sections`. The message is copied for each use.
    message: ParsedMessage
    header: bytes
    leading_start: int


class MessageParser:
    """Gives the same results and errors as `parse_message`, and is faster if consecutive messages are similar."""

    __slots__ = ("_miss_count", "_template")

    def __init__(self) -> None:
        self._template: _Template | None = None
        self._miss_count = 0

    def parse_message(self, payload: bytes) -> ParsedMessage:
        """See `amqp10_message.parse_message`."""
        if self._template:
            size, mask, masked_value, template_message, header, leading_start = self._template
            if len(payload) >= size and int.from_bytes(payload[:size]) & mask == masked_value:
                message = template_message.__copy__()  # type: ignore[attr-defined]
                message.fields = message.fields.copy()
                return parse_remaining_sections(payload, message, size, header, leading_start)
        message = parse_message(payload)
        self._miss_count += 1
        if self._miss_count == MISSES_PER_TEMPLATE:
            self._template, self._miss_count = _build_template(payload), 0
        return message


def _build_template(payload: bytes) -> _Template | None:
    """Return the template of the valid message `payload`, or None if it is not suitable for one."""
    code = value_offset = size = 0
    while code < layout.PROPERTIES and size < len(payload):
        code, value_offset, size = layout.locate_section(payload, size)
    if code != layout.PROPERTIES or size > MAX_TEMPLATE_SIZE or payload[value_offset] not in (_LIST8, _LIST32):
        return None
    message = parse_message(payload[:size])
    stored_properties = message.fields["properties"]
    assert isinstance(stored_properties, bytes)
    _, header, leading_sections, _ = layout.split_stored(stored_properties)
    ignored_fields = {layout.MESSAGE_ID, layout.CREATION_TIME, layout.GROUP_SEQUENCE}
    if message.ttl is not None:
        if (layout.decode_sections(header)[layout.HEADER][layout.TTL] or 0) <= 0:
            # The TTL was computed from the expiry time and the clock.
            return None
        ignored_fields.add(layout.ABSOLUTE_EXPIRY_TIME)
    mask_bytes = bytearray(b"\xff" * size)
    field_index, offset = 0, value_offset + (3 if payload[value_offset] == _LIST8 else 9)
    while offset < size:
        format_code, end = payload[offset], skip_value(payload, offset)
        if field_index in ignored_fields:
            if format_code in _FIXED_WIDTH_CODES:
                mask_bytes[offset + 1 : end] = bytes(end - offset - 1)
            elif format_code == _BINARY8:
                mask_bytes[offset + 2 : end] = bytes(end - offset - 2)
            elif format_code == _STRING8 and payload[offset + 2 : end].isascii():
                # The high bit of each byte must stay 0, so that the string is valid UTF-8.
                mask_bytes[offset + 2 : end] = b"\x80" * (end - offset - 2)
        field_index, offset = field_index + 1, end
    mask = int.from_bytes(mask_bytes)
    return _Template(size, mask, int.from_bytes(payload[:size]) & mask, message, header, size - len(leading_sections))
