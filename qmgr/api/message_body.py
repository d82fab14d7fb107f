"""The request with which an operator reads a stored message's whole body, one range at a time."""

from typing import Annotated

import msgspec
from msgspec import Meta

from qmgr.api.limits import MAX_INLINE
from qmgr.api.request import Request
from qmgr_channels.envelope import Name, Natural


class BodyRange(msgspec.Struct):
    """Consecutive bytes of a message's body."""

    data: bytes
    #: The size of the whole body.
    size: int
    content_type: str | None
    content_encoding: str | None


class ReadMessageBody(Request[BodyRange]):
    """Returns up to `length` bytes of the body of the message `id`, from `offset` on. It takes no lease.

    Raises `Corrupt` if every stored copy is damaged.
    """

    access = "read"
    id: Name
    offset: Natural = 0
    length: Annotated[int, Meta(ge=0, le=MAX_INLINE)] = MAX_INLINE

    @property
    def reads_bodies(self) -> bool:
        return True
