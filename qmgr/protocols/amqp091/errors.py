"""The reply codes of AMQP 0-9-1, and the error that closes a channel or a connection with one."""

from enum import IntEnum
from typing import Final

from qmgr.errors import Forbidden, NotFound, QmgrError, ResourceLocked, Unauthorized

_MAX_REPLY_TEXT: Final = 255


class ReplyCode(IntEnum):
    """The reply codes that the node sends."""

    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540


_REPLY_CODES: Final = (
    (NotFound, ReplyCode.NOT_FOUND),
    ((Forbidden, Unauthorized), ReplyCode.ACCESS_REFUSED),
    (ResourceLocked, ReplyCode.RESOURCE_LOCKED),
)


class ProtocolError(Exception):
    """Closes the connection with `reply_code`. A `QmgrError` on a channel closes only that channel."""

    def __init__(self, reply_code: ReplyCode, reason: str) -> None:
        super().__init__(reason)
        self.reply_code = reply_code


def get_reply_code(error: QmgrError) -> ReplyCode:
    """Return the reply code for `error`, which is always one that the specification allows for a channel."""
    return next((code for classes, code in _REPLY_CODES if isinstance(error, classes)), ReplyCode.PRECONDITION_FAILED)


def truncate_text(text: str) -> str:
    """Return as much of `text` as fits in a short string."""
    return text.encode(errors="replace")[:_MAX_REPLY_TEXT].decode(errors="ignore")


def format_reply_text(reply_code: ReplyCode, reason: str) -> str:
    """Return the text of a close method. It starts with the name of the code, because clients match on that."""
    return truncate_text(f"{reply_code.name} - {reason}")
