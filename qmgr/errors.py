"""The error classes. Their codes are stable, because programs and clients of the HTTP API depend on them."""

from collections.abc import Sequence
from typing import ClassVar


class QmgrError(Exception):
    """The base of every error that qmgr raises."""

    code: ClassVar[str] = "failed"
    exit_status: ClassVar[int] = 1
    http_status: ClassVar[int] = 500


class ConfigError(QmgrError):
    """The network file, or a file that it names, is missing or invalid."""

    code = "bad_config"
    exit_status = 2
    http_status = 422


class BadRequest(QmgrError):
    """An argument is malformed or out of range."""

    code = "bad_request"
    exit_status = 2
    http_status = 400


class NodeNotRunning(QmgrError):
    """The node did not respond. Nothing was stored."""

    code = "node_not_running"
    exit_status = 3
    http_status = 503


class OutcomeUnknown(QmgrError):
    """The node disconnected before it replied, or did not reply within the timeout. `resend` repeats a put safely."""

    code = "outcome_unknown"
    exit_status = 3
    http_status = 504

    def __init__(self, message: str, ids: Sequence[str] = (), exchanges: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)
        #: The prepared requests that `Client.resend` sends again.
        self.exchanges = list(exchanges)


class NotFound(QmgrError):
    """No channel, message, route or token has that name."""

    code = "not_found"
    http_status = 404


class UnknownQueue(NotFound):
    """The network file has no such queue."""

    code = "unknown_queue"


class UnknownNode(NotFound):
    """The network file has no such node."""

    code = "unknown_node"


class UnknownSystem(NotFound):
    """The network file has no such system on this node."""

    code = "unknown_system"


class UnknownClass(NotFound):
    """The source's company has no such message class."""

    code = "unknown_class"


class Conflict(QmgrError):
    """The request conflicts with the current state of its target."""

    code = "conflict"
    http_status = 409


class Unreachable(Conflict):
    """No channel or route leads to the destination."""

    code = "unreachable"


class PutInhibited(Conflict):
    """Puts to the queue are disabled."""

    code = "put_inhibited"


class IdReused(Conflict):
    """The id is already known, with another body."""

    code = "id_reused"


class DedupeConflict(Conflict):
    """The dedupe key is already known, with another body. `original_id` is the id of the first message."""

    code = "dedupe_conflict"
    http_status = 422

    def __init__(self, message: str, original_id: str | None = None) -> None:
        super().__init__(message)
        self.original_id = original_id


class LeaseLost(Conflict):
    """The lease ended, and the message has been delivered to another consumer or settled."""

    code = "lease_lost"


class InUse(Conflict):
    """A port or data directory belongs to another process or node."""

    code = "in_use"


class PreconditionFailed(Conflict):
    """The queue or exchange exists with other settings, or does not meet the condition of its deletion."""

    code = "precondition_failed"


class ResourceLocked(Conflict):
    """The queue or subscription is exclusive to another connection or consumer."""

    code = "resource_locked"


class TooLarge(QmgrError):
    """A message, header or request exceeds its size limit."""

    code = "too_large"
    http_status = 413


class QueueFull(QmgrError):
    """The queue is at its `max_depth`."""

    code = "queue_full"
    http_status = 429


class QuotaExceeded(QmgrError):
    """The token has reached its quota of the node's requests or memory. Nothing was stored. Retry later."""

    code = "quota_exceeded"
    http_status = 429


class NoSpace(QmgrError):
    """The store is at its `max_bytes`, or the disk is full."""

    code = "no_space"
    http_status = 507


class Unauthorized(QmgrError):
    """The token is missing, unknown or revoked."""

    code = "unauthorized"
    http_status = 401


class Forbidden(QmgrError):
    """The client does not have permission for this request."""

    code = "forbidden"
    http_status = 403


class TimedOut(QmgrError):
    """No reply arrived within the timeout."""

    code = "timed_out"
    http_status = 504


class Corrupt(QmgrError):
    """Stored bytes do not match their checksum or format."""

    code = "corrupt"


class StoreFailed(QmgrError):
    """The store cannot be opened or written."""

    code = "store_failed"


def get_error_classes(root: type[QmgrError] = QmgrError) -> dict[str, type[QmgrError]]:
    """Return `root` and its subclasses by code. A subclass that inherits its code is omitted."""
    classes: dict[str, type[QmgrError]] = {}
    for subclass in root.__subclasses__():
        classes |= get_error_classes(subclass)
    return classes | {root.code: root}
