"""The requests with which an operator enrols and revokes nodes on the managing node, and their replies."""

from datetime import datetime
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.request import Request
from qmgr_channels.envelope import Name

DEFAULT_INVITATION_LIFETIME: Final = 86400.0
MAX_INVITATION_LIFETIME: Final = 30 * 86400.0
MAX_INVITATION_ADDRESSES: Final = 8


class Invitation(msgspec.Struct):
    """A one-time `code` for `qmgr join`, which dials `addresses`."""

    node: str
    code: str
    expires_at: datetime
    addresses: list[str]


class SignedCertificate(msgspec.Struct, frozen=True):
    """A certificate that the managing node has signed. `serial` is hexadecimal, and times are Unix seconds."""

    node: str
    serial: str
    expires_at: float
    revoked_at: float | None


class ManagedCertificates(msgspec.Struct):
    """The managing node's record of certificates."""

    #: The most recent ones of each node, oldest first.
    certificates: list[SignedCertificate]
    #: By node, the enrolment time up to which its certificates are revoked, in Unix microseconds.
    cutoffs: dict[str, int]


class InviteNode(Request[Invitation]):
    """Creates a code that enrols one machine as `node` within `lifetime` seconds. It replaces the node's earlier code.

    `addresses` default to those that the node dials to reach the managing node.
    """

    node: Name
    lifetime: Annotated[float, Meta(gt=0, le=MAX_INVITATION_LIFETIME)] = DEFAULT_INVITATION_LIFETIME
    addresses: Annotated[list[Name], Meta(max_length=MAX_INVITATION_ADDRESSES)] = []


class RevokeNode(Request[list[SignedCertificate]]):
    """Revokes every certificate and code that `node` has so far, and returns those that the managing node signed."""

    resend = False
    node: Name


class ListCertificates(Request[ManagedCertificates]):
    """Lists the certificates that the managing node has signed."""

    access = "read"
