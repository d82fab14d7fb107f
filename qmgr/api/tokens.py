"""The requests that manage bearer tokens, and the format of their secrets."""

import hashlib
import secrets
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.request import Request, Seconds
from qmgr_channels.envelope import Name

#: Lets a scanner for leaked secrets recognize a token.
SECRET_PREFIX: Final = "qmgr_"


def generate_secret() -> str:
    """Return a new token's secret."""
    return SECRET_PREFIX + secrets.token_urlsafe(32)


def hash_secret(secret: bytes) -> str:
    """Return the digest by which a node knows `secret`."""
    # The secret is 256 random bits, so it needs neither salt nor a slow hash.
    return hashlib.sha256(secret).hexdigest()


class Scope(StrEnum):
    """What a token permits."""

    #: Acts as one system.
    SYSTEM = "system"
    #: Has read-only access to everything.
    READ = "read"
    OPERATE = "operate"


class TokenInfo(msgspec.Struct, frozen=True):
    """A token, without its secret."""

    name: str
    scope: Scope
    system: str | None
    created: datetime
    #: The plain queues that a system's token may put to and get from, as QUEUE@NODE.
    put: tuple[str, ...] = ()
    get: tuple[str, ...] = ()
    #: Glob patterns for the names of the AMQP objects that a system's token may declare and use.
    declare: tuple[str, ...] = ()
    #: From this time on, by the node's clock, the token is refused.
    expires: datetime | None = None
    #: A reader that can neither see nor search message bodies.
    no_bodies: bool = False


class NewToken(TokenInfo, frozen=True, kw_only=True):
    """A token that has just been created. No other reply contains the secret."""

    #: The secret. The node keeps only its hash.
    token: str


class CreateToken(Request[NewToken]):
    """Creates a token. `system`, `put`, `get` and `declare` apply to the scope `system`."""

    resend = False
    name: Name
    scope: Scope
    system: Name | None = None
    put: tuple[Name, ...] = ()
    get: tuple[Name, ...] = ()
    declare: tuple[Name, ...] = ()
    #: The token's lifetime. None for no limit.
    expires_in: Seconds | None = None
    #: For the scope `read`.
    no_bodies: bool = False


class InstallToken(CreateToken, kw_only=True):
    """Creates a token whose secret the client has generated, so that no store on the way to another node holds it.

    The reply's `token` is empty. A 0.1.0 node rejects this request, but would ignore a `CreateToken`'s new limits.
    """

    #: The result of `hash_secret`.
    secret_hash: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]


class RevokeToken(Request[None]):
    """Revokes the token `name`."""

    resend = False
    name: Name


class ListTokens(Request[list[TokenInfo]]):
    """Lists the tokens, without their secrets."""

    is_audited = False
