"""The identifiers that a message selector can test."""

from datetime import datetime
from typing import Any, Final

from qmgr.api import ids
from qmgr.api.segment import Segment
from qmgr.codecs.conversion import convert_to_native
from qmgr.codecs.metadata import CLASS_HEADER, DEDUPE_KEY_HEADER, SOURCE_HEADER, Metadata, convert_to_unix_ms
from qmgr.codecs.stored import add_default_properties, read_metadata_or_error
from qmgr_channels.envelope import Envelope

_PROPERTY_IDENTIFIERS: Final = (
    "JMSMessageID",
    "JMSTimestamp",
    "JMSDeliveryMode",
    "JMSType",
    "JMSXGroupSeq",
    "JMSXUserID",
    "JMSXAppID",
)


def build_selector_variables(
    segment: Segment,
    index: int,
    envelope: Envelope,
    priority: int,
    attempt: int = 1,
    names: frozenset[str] | None = None,
) -> dict[str, Any]:
    """Return the headers of the message at `index`, and its JMS identifiers as a JMS consumer sees them.

    Values have the types that Python puts, except that a datetime becomes Unix milliseconds. An identifier that is not
    set is absent or None. With `names`, any other may be omitted, which is faster. It never raises: a message whose
    headers are corrupt has only the header `qmgr_error`.
    """
    part = envelope.get_part(index)
    identifiers: dict[str, Any] = {"JMSPriority": priority, "JMSXDeliveryCount": attempt}
    for name, value in (
        ("JMSCorrelationID", segment.correlation_ids and segment.correlation_ids[index]),
        ("JMSXGroupID", segment.keys and segment.keys[index]),
        (DEDUPE_KEY_HEADER, segment.dedupe_keys and segment.dedupe_keys[index]),
        (CLASS_HEADER, part.message_class),
        (SOURCE_HEADER, part.source),
    ):
        if value is not None:
            identifiers[name] = value
    if names is not None and identifiers.keys() >= names:
        return identifiers
    metadata = read_metadata_or_error(segment, index)
    headers = metadata.headers
    variables = convert_to_native(
        headers if names is None else {name: headers[name] for name in headers.keys() & names}
    )
    variables.pop(SOURCE_HEADER, None)
    for name, value in variables.items():
        if type(value) is datetime:
            variables[name] = convert_to_unix_ms(value)
    if names is None or not names.isdisjoint(_PROPERTY_IDENTIFIERS):
        variables |= _build_property_variables(metadata, ids.format_message_id(envelope.id, index))
    return variables | identifiers


def _build_property_variables(metadata: Metadata, default_id: str) -> dict[str, Any]:
    """Return those of `_PROPERTY_IDENTIFIERS` that are set."""
    properties = add_default_properties(metadata.properties, default_id)
    message_id = properties.message_id
    assert message_id is not None and properties.timestamp
    values = (
        message_id if message_id.startswith("ID:") else f"ID:AMQP_NO_PREFIX:{message_id}",
        convert_to_unix_ms(properties.timestamp),
        "PERSISTENT" if metadata.is_persistent else "NON_PERSISTENT",
        properties.type,
        metadata.group_sequence and int(metadata.group_sequence),
        properties.user_id,
        properties.app_id,
    )
    return {name: value for name, value in zip(_PROPERTY_IDENTIFIERS, values, strict=True) if value is not None}
