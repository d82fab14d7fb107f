"""The limits of an AMQP connection. The quotas of a token are in `qmgr.server.client_quotas`."""

from typing import Final

from qmgr.server.client_quotas import Resource as Resource

#: Deliveries pause at this many unsettled messages, whatever prefetch the client has set.
MAX_UNSETTLED_PER_CONNECTION: Final = 65_535
MAX_UNSETTLED_PER_TOKEN: Final = 250_000
#: Deliveries pause while this many bytes wait for a commit or for the socket, and resume at half of it.
MAX_UNSENT_BYTES: Final = 4 << 20
#: One get leases at most this many messages for a consumer, so that encoding them is a short step.
MAX_DELIVERY_COUNT: Final = 1024
#: While this many publishes of all connections have no result, a connection that adds one waits for its results.
MAX_PENDING_PUBLISHES: Final = 8192
MAX_PENDING_PUBLISH_BYTES: Final = 16 << 20
#: The publishes of one transaction, and the batches that they need.
MAX_TRANSACTION_MESSAGES: Final = 100_000
MAX_TRANSACTION_BATCHES: Final = 1000
