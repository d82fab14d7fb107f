"""The handler that reads a range of a stored message's body."""

from qmgr.api.message_body import BodyRange, ReadMessageBody
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.codecs.stored import read_metadata_or_error
from qmgr.errors import BadRequest, Corrupt
from qmgr.handlers import selection
from qmgr.store.records import Entry


def read_message_body(context: HandlerContext, request: ReadMessageBody, call: Call) -> BodyRange:
    """Return the requested range from the first copy of the message that is intact."""
    corruption = None
    for stored_copy in selection.find_readable_copies(context, request.id):
        try:
            return _read_range(context, stored_copy.entry, stored_copy.mask.bit_length() - 1, request)
        except Corrupt as error:
            corruption = error
    raise Corrupt(f"The body of {request.id} on {context.name} cannot be read. {corruption}")


def _read_range(context: HandlerContext, entry: Entry, index: int, request: ReadMessageBody) -> BodyRange:
    envelope, offset = entry.envelope, request.offset
    segment = context.store.read_segment(entry)
    size = envelope.large_size or len(segment.bodies[index])
    if offset > size:
        raise BadRequest(f"offset={offset:,} exceeds the size of the body of {request.id}, which is {size:,} bytes.")
    length = min(request.length, size - offset)
    if envelope.large_size:
        data = bytes(context.store.blobs.read(entry.blob, envelope.segment_size + offset, length))
    else:
        data = segment.bodies[index][offset : offset + length]
    properties = read_metadata_or_error(segment, index).properties
    return BodyRange(data, size, properties.content_type, properties.content_encoding)
