"""qmgr: durable messaging between sites with unreliable links. This module exports the public Python API."""

# ruff: noqa: E402
from qmgr.platform import process_setup

# The imports below take most of the command's start-up time.
process_setup.handle_early_termination()

from qmgr.api.properties import Properties
from qmgr.client.asynchronous import AsyncClient, AsyncPending, connect_async
from qmgr.client.message import Message
from qmgr.client.prepared import Outgoing
from qmgr.client.sync import Client, Pending, connect
from qmgr.client.transaction import AsyncTransaction, Transaction
from qmgr.errors import (
    BadRequest,
    ConfigError,
    Conflict,
    Corrupt,
    DedupeConflict,
    Forbidden,
    IdReused,
    LeaseLost,
    NodeNotRunning,
    NoSpace,
    NotFound,
    OutcomeUnknown,
    PutInhibited,
    QmgrError,
    QueueFull,
    QuotaExceeded,
    TimedOut,
    TooLarge,
    Unauthorized,
    UnknownClass,
    UnknownNode,
    UnknownQueue,
    UnknownSystem,
    Unreachable,
)
from qmgr.version import VERSION as __version__
from qmgr.worker.app import App
from qmgr.worker.results import Publication, Reply, Retry

__all__ = [
    "App",
    "AsyncClient",
    "AsyncPending",
    "AsyncTransaction",
    "BadRequest",
    "Client",
    "ConfigError",
    "Conflict",
    "Corrupt",
    "DedupeConflict",
    "Forbidden",
    "IdReused",
    "LeaseLost",
    "Message",
    "NoSpace",
    "NodeNotRunning",
    "NotFound",
    "OutcomeUnknown",
    "Outgoing",
    "Pending",
    "Properties",
    "Publication",
    "PutInhibited",
    "QmgrError",
    "QueueFull",
    "QuotaExceeded",
    "Reply",
    "Retry",
    "TimedOut",
    "TooLarge",
    "Transaction",
    "Unauthorized",
    "UnknownClass",
    "UnknownNode",
    "UnknownQueue",
    "UnknownSystem",
    "Unreachable",
    "__version__",
    "connect",
    "connect_async",
]
