"""The ids under which Kafka knows a bridge."""

import uuid
from typing import Final

from qmgr.bridges.assignment import Assignment
from qmgr.config.model import KafkaBridge

_GROUP_ID_NAMESPACE: Final = uuid.UUID("6f1d2c0e-8b7a-4f43-9a55-2f0c6a1e7b19")


def compute_group_id(endpoint: KafkaBridge, system: str) -> str:
    """Return a source's consumer group id. It excludes the node, so that a system that moves keeps its offsets."""
    return f"qmgr-{uuid.uuid5(_GROUP_ID_NAMESPACE, repr((endpoint.name, system, endpoint.topic)))}"


def compute_transactional_id(assignment: Assignment[KafkaBridge]) -> str:
    """Return a destination's transactional id. It identifies the inbox and the topic, so a rename keeps the intent."""
    identity = assignment.node, assignment.system, assignment.endpoint.topic, assignment.endpoint.client_id
    return f"qmgr-{uuid.uuid5(_GROUP_ID_NAMESPACE, repr(identity))}"
