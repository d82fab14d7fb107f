"""The temporary queues and topics that a link creates with a dynamic terminus, and that end with that link."""

import secrets
from typing import Final, NamedTuple

from qmgr.api.objects import DeclareQueue, DeleteQueue
from qmgr.broker.objects.access import TEMPORARY_TOPIC_PREFIX
from qmgr.codecs.values import Described
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.performatives import Terminus

_DELETE_ON_CLOSE_DESCRIPTORS: Final = (0x2B, "amqp:delete-on-close:list")


class DynamicNode(NamedTuple):
    """A temporary queue or topic."""

    gateway_session: GatewaySession
    name: str
    is_topic: bool

    def delete(self) -> None:
        """Delete the queue with its messages. A topic is only a name, so there is nothing to delete."""
        if not self.is_topic:
            self.gateway_session.call_handler(DeleteQueue(self.name), lambda result: None)


def create_dynamic_node(context: ConnectionContext, terminus: Terminus, *, is_topic: bool) -> Operation[DynamicNode]:
    """Create the node that `terminus` requests. Raises `LinkFailure` or `QmgrError`."""
    if terminus.address:
        raise LinkFailure(Condition.INVALID_FIELD, "A dynamic terminus must have no address.")
    policy = (terminus.dynamic_node_properties or {}).get("lifetime-policy")
    if policy is not None and not (isinstance(policy, Described) and policy.descriptor in _DELETE_ON_CLOSE_DESCRIPTORS):
        raise LinkFailure(Condition.NOT_IMPLEMENTED, "The only lifetime-policy of a dynamic node is delete-on-close.")
    if is_topic:
        return DynamicNode(context.gateway_session, TEMPORARY_TOPIC_PREFIX + secrets.token_urlsafe(16), is_topic)
    queue = yield from context.call_handler(DeclareQueue(exclusive=True))
    return DynamicNode(context.gateway_session, queue.name, is_topic)
