"""The error conditions of AMQP 1.0, and the exceptions that end a link, a session or a connection with one."""

from enum import StrEnum
from typing import Final

from qmgr import errors
from qmgr.codecs.values import DecodeError


class Condition(StrEnum):
    """The symbolic name of an error."""

    INTERNAL_ERROR = "amqp:internal-error"
    NOT_FOUND = "amqp:not-found"
    UNAUTHORIZED_ACCESS = "amqp:unauthorized-access"
    DECODE_ERROR = "amqp:decode-error"
    RESOURCE_LIMIT_EXCEEDED = "amqp:resource-limit-exceeded"
    NOT_ALLOWED = "amqp:not-allowed"
    INVALID_FIELD = "amqp:invalid-field"
    NOT_IMPLEMENTED = "amqp:not-implemented"
    RESOURCE_LOCKED = "amqp:resource-locked"
    PRECONDITION_FAILED = "amqp:precondition-failed"
    RESOURCE_DELETED = "amqp:resource-deleted"
    ILLEGAL_STATE = "amqp:illegal-state"
    FRAME_SIZE_TOO_SMALL = "amqp:frame-size-too-small"
    CONNECTION_FORCED = "amqp:connection:forced"
    FRAMING_ERROR = "amqp:connection:framing-error"
    UNATTACHED_HANDLE = "amqp:session:unattached-handle"
    HANDLE_IN_USE = "amqp:session:handle-in-use"
    TRANSFER_LIMIT_EXCEEDED = "amqp:link:transfer-limit-exceeded"
    MESSAGE_SIZE_EXCEEDED = "amqp:link:message-size-exceeded"
    UNKNOWN_TRANSACTION = "amqp:transaction:unknown-id"
    TRANSACTION_ROLLBACK = "amqp:transaction:rollback"


class AmqpError(Exception):
    """An error that is reported to the client. The subclass says which endpoint it ends."""

    def __init__(self, condition: Condition, description: str) -> None:
        super().__init__(description)
        self.condition = condition


class ConnectionFailure(AmqpError):
    """Closes the connection."""


class SessionFailure(AmqpError):
    """Ends the session on whose channel the frame arrived."""


class LinkFailure(AmqpError):
    """Refuses or detaches one link."""


_CONDITIONS: Final[dict[type, Condition]] = {
    errors.BadRequest: Condition.INVALID_FIELD,
    DecodeError: Condition.DECODE_ERROR,
    errors.NotFound: Condition.NOT_FOUND,
    errors.Conflict: Condition.PRECONDITION_FAILED,
    errors.ResourceLocked: Condition.RESOURCE_LOCKED,
    errors.TooLarge: Condition.MESSAGE_SIZE_EXCEEDED,
    errors.QueueFull: Condition.RESOURCE_LIMIT_EXCEEDED,
    errors.QuotaExceeded: Condition.RESOURCE_LIMIT_EXCEEDED,
    errors.NoSpace: Condition.RESOURCE_LIMIT_EXCEEDED,
    errors.Unauthorized: Condition.UNAUTHORIZED_ACCESS,
    errors.Forbidden: Condition.UNAUTHORIZED_ACCESS,
}


def get_condition(error: Exception) -> Condition:
    """Return the condition of `error`, or that of its nearest base class which has one."""
    if isinstance(error, AmqpError):
        return error.condition
    return next((_CONDITIONS[base] for base in type(error).__mro__ if base in _CONDITIONS), Condition.INTERNAL_ERROR)
