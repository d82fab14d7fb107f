"""The base class of requests, and the frames that carry requests and replies over the local socket."""

from functools import cache
from typing import Annotated, Any, ClassVar, Final, Generic, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

from qmgr.api.limits import MAX_DURATION
from qmgr.errors import DedupeConflict, QmgrError

R = TypeVar("R")
Seconds = Annotated[float, Meta(ge=0, le=MAX_DURATION)]

#: A frame with this name ends the wait of the earlier request that has the same number.
CANCEL: Final = "Cancel"
#: The number of a request that gets no reply.
NO_REPLY: Final = 0


class Request(msgspec.Struct, Generic[R], omit_defaults=True):
    """The base class of requests. `R` is the type of the reply."""

    #: The permission that a client needs: to use queues, to read the node's state, or to operate the node.
    access: ClassVar[Literal["use", "read", "operate"]] = "operate"
    #: Whether the request is idempotent. If not, the client raises `OutcomeUnknown` when the reply is lost.
    resend: ClassVar[bool] = True
    #: Whether the audit log records a request with `access = "operate"`. False for one that changes nothing.
    is_audited: ClassVar[bool] = True

    @property
    def reads_bodies(self) -> bool:
        """Whether this operator's request returns or searches message bodies. A token without bodies is refused it."""
        return False


@cache
def get_reply_type(request: type[Request[Any]]) -> Any:
    """Return the type `R` of the reply to the request class `request`."""
    return get_args(request.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class RequestFrame(msgspec.Struct, array_like=True, gc=False):
    """An encoded request. `name` is the name of its class, and its reply has the same `number`."""

    number: int
    name: str
    request: msgspec.Raw


class ReplyFrame(msgspec.Struct, array_like=True, gc=False):
    """The encoded reply to the request with the same `number`."""

    number: int
    #: None, or an error's code. The result is then its text.
    error: str | None
    result: msgspec.Raw
    #: See `DedupeConflict.original_id`.
    original_id: str | None = None


def build_reply_frame(number: int, result: object) -> tuple[object, ...]:
    """Return the fields of the `ReplyFrame` for `result`, which is a reply or a `QmgrError`."""
    if isinstance(result, DedupeConflict):
        return number, result.code, str(result), result.original_id
    if isinstance(result, QmgrError):
        return number, result.code, str(result)
    return number, None, result
