"""The resources that the connections to `client_listen` share, and each token's share of them."""

from enum import StrEnum

from qmgr.server.quotas import Quota


class Resource(StrEnum):
    """A resource with a quota for each token. The value names its unit in messages and metrics."""

    CONNECTIONS = "client connections"
    #: The channels of AMQP 0-9-1, and the sessions and links of AMQP 1.0.
    CHANNELS = "AMQP channels"
    CONSUMERS = "AMQP consumers"
    TRANSACTIONS = "open transactions"
    #: Partly received messages, and the content of open transactions.
    BUFFERED_BYTES = "buffered bytes"


def create_quotas() -> dict[Resource, Quota]:
    """Return an unused quota for each resource."""
    quotas = (
        Quota(Resource.CONNECTIONS, 4096, reserved=1024, guaranteed=8),
        Quota(Resource.CHANNELS, 65_536, reserved=16_384, guaranteed=64),
        Quota(Resource.CONSUMERS, 16_384, reserved=4096, guaranteed=16),
        Quota(Resource.TRANSACTIONS, 16_384, reserved=4096, guaranteed=16),
        # One token's share holds two bodies of the maximum size.
        Quota(Resource.BUFFERED_BYTES, 512 << 20, reserved=64 << 20, guaranteed=1 << 20),
    )
    return {Resource(quota.resource): quota for quota in quotas}
