"""The HTTP server's limits. Times are in seconds, and sizes are in bytes."""

from typing import Final

from qmgr.api import limits as api_limits

#: At this limit, a new connection evicts one that is idle or unauthenticated.
MAX_CONNECTIONS: Final = 2048
#: Connections that authenticated requests cannot occupy, so that /healthz and new clients always get one.
UNAUTHENTICATED_CONNECTIONS: Final = 128
#: The total size of the request bodies that are held in memory.
MAX_BUFFERED_BYTES: Final = 256 << 20
#: The request line and the headers.
MAX_HEADER_BYTES: Final = 32 << 10
MAX_JSON_BYTES: Final = 4 << 20
MAX_BATCH_SIZE: Final = 10_000
#: A request needs a permit to transfer a larger body, and a larger message shares no batch with other requests.
LARGE_BODY_THRESHOLD: Final = api_limits.MAX_BATCHED
#: The permits that all tokens share. The same number again is reserved for tokens that hold none.
LARGE_BODY_PERMITS: Final = 16
#: Bounds each token, so that one system's stalled transfers do not block another's.
LARGE_BODY_PERMITS_PER_TOKEN: Final = 8
#: The maximum `wait` of a long poll, and the maximum `timeout` of a request that awaits a reply.
MAX_WAIT: Final = 300.0

#: Covers the TLS handshake and the first request's headers together, and later headers from their first byte.
HEADER_TIMEOUT: Final = 20.0
#: The maximum time between requests. It exceeds Prometheus's usual scrape interval.
IDLE_TIMEOUT: Final = 75.0
#: The maximum time for which a body may stall. Each `MIN_BYTES_PER_SECOND` bytes received restore one second of it.
STALL_TIMEOUT: Final = 60.0
MIN_BYTES_PER_SECOND: Final = 1024
#: How long a rejected client may continue to send, so that it reads the error response and not a TCP reset.
LINGER_TIMEOUT: Final = 2.0
#: Once requests have used this much of one event loop iteration, the others wait for the next iteration.
TIME_SLICE: Final = 0.02
#: How many waiting requests each iteration resumes: about as many as one time slice can serve.
WAKEUPS_PER_ITERATION: Final = 64
