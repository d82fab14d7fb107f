"""Limits on what a client may send. The limits of channels are in `qmgr_channels`."""

from typing import Final

#: The client seals a batch once it holds this many bytes.
SEGMENT_TARGET: Final = 512 << 10
#: A larger body gets a batch of its own, and is transferred in chunks.
MAX_BATCHED: Final = 256 << 10
MAX_HEADERS: Final = 64 << 10
MAX_HEADER_DEPTH: Final = 32
#: For each standard property that is text, in bytes of UTF-8.
MAX_PROPERTY: Final = 255
#: For a value of `Segment.properties`. An AMQP message's includes its headers, to which dead-lettering adds.
MAX_ENCODED_PROPERTIES: Final = MAX_HEADERS + (4 << 10)
#: For a key, a dedupe key, a correlation id and a reply-to name, in bytes of UTF-8.
MAX_LABEL: Final = 400
#: A longer reason is truncated.
MAX_REASON: Final = 2000
#: Larger content is sent in separate requests, so that neither side holds a whole large message in memory.
MAX_INLINE: Final = 2 << 20
MAX_REQUEST: Final = 16 << 20
#: Connections to the local socket.
MAX_CLIENTS: Final = 4096
MAX_GET_COUNT: Final = 100_000
#: A get stops adding messages once its reply has this many bytes.
MAX_GET_BYTES: Final = 8 << 20
#: A get also stops once it has messages of this many batches, each of which costs a read and a lease.
MAX_GET_BATCHES: Final = 1000
#: In characters.
MAX_SELECTOR_LENGTH: Final = 4096
MAX_SEARCH_TEXT: Final = 1024
MAX_SELECTOR_DEPTH: Final = 32
#: The comparisons that the LIKE patterns of one selector may need for each character of a value.
MAX_LIKE_SEARCH_WIDTH: Final = 256
#: For an expiry, a delay, a wait and a lease: a hundred years, in seconds.
MAX_DURATION: Final = 100 * 365 * 86400.0
DEFAULT_LEASE: Final = 60.0
DEFAULT_PRIORITY: Final = 4
#: The latest `deliver_at`, in Unix milliseconds: the start of the year 3000.
LATEST_DELIVERY_TIME: Final = 32_503_680_000_000
