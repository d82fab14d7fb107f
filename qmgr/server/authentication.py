"""Creates, revokes and verifies bearer tokens, for every protocol.

The store holds only the SHA-256 digest of each secret, so a backup contains no secret.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Final

import trio
from msgspec.structs import asdict

from qmgr.api.reports import Problem
from qmgr.api.tokens import (
    CreateToken,
    InstallToken,
    ListTokens,
    NewToken,
    RevokeToken,
    Scope,
    TokenInfo,
    generate_secret,
    hash_secret,
)
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.core import Broker
from qmgr.broker.objects.access import is_plain_queue
from qmgr.broker.session import Call, Session
from qmgr.config import Network, names
from qmgr.errors import BadRequest, Conflict, NotFound, Unauthorized
from qmgr.handlers.targets import require_system
from qmgr.server.revocations import RevocationFile
from qmgr.server.service import CommitStep, Service
from qmgr.store.clock import to_datetime
from qmgr.store.key_value import KeyValueTable
from qmgr_channels.timers import Timer

#: `status` warns of a token in the last quarter of its lifetime, but no earlier than this before it expires.
MAX_WARNING_PERIOD: Final = timedelta(days=14)
#: `status` reports an expired token for this many seconds after a client has presented it.
REFUSAL_REPORT_PERIOD: Final = 3600.0
#: Seconds between checks of the expiry times. The wall clock may jump, and timers do not count a suspend.
_EXPIRY_CHECK_INTERVAL: Final = 10.0
#: Seconds for which a revoked token's connections stay open, so that its requests in flight get their error.
REVOCATION_GRACE_PERIOD: Final = 1.0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Identity:
    """An authenticated client. All connections that present the same token share one instance."""

    token: TokenInfo
    #: Owns the token's leases, whichever connections they were acquired on.
    session: Session
    #: Why the token is no longer accepted: it has been revoked, or has expired.
    rejection_reason: str | None = None
    #: The monotonic time at which a client last presented the token after it had expired.
    refused_at: float | None = None
    #: The cancel scopes of the connections that last used the token. A protocol adds and removes its own.
    connection_scopes: set[trio.CancelScope] = field(default_factory=set)
    #: The cancel scopes of the token's long polls. See `cancel_on_revocation`.
    poll_scopes: set[trio.CancelScope] = field(default_factory=set)
    #: Each is called at the revocation, for a connection that has no task to cancel.
    revocation_callbacks: set[Callable[[], object]] = field(default_factory=set)

    @classmethod
    def from_token(cls, token: TokenInfo) -> "Identity":
        """Return a new identity for `token`, with a session of its own."""
        return cls(token, Session(f"token {token.name}", interface="http", is_shared=True, token=token))

    @property
    def is_revoked(self) -> bool:
        """Whether the token has been revoked or has expired."""
        return self.rejection_reason is not None

    def require_unrevoked(self) -> None:
        """Raise `Unauthorized` if the token is revoked or expired. Call it after any wait that precedes a request."""
        if self.rejection_reason:
            raise Unauthorized(self.rejection_reason)

    def revoke(self, reason: str) -> None:
        """Cancel the token's long polls now, and its connections after `REVOCATION_GRACE_PERIOD`."""
        self.rejection_reason = reason
        for callback in list(self.revocation_callbacks):
            callback()
        for scope in self.poll_scopes:
            scope.cancel()
        for scope in self.connection_scopes:
            scope.deadline = trio.current_time() + REVOCATION_GRACE_PERIOD

    @contextmanager
    def cancel_on_revocation(self) -> Iterator[None]:
        """Cancel the block and raise `Unauthorized` if the token is revoked meanwhile."""
        with trio.CancelScope() as scope:
            self.poll_scopes.add(scope)
            try:
                yield
            finally:
                self.poll_scopes.discard(scope)
        if scope.cancelled_caught:
            self.require_unrevoked()


class TokenService(Service):
    """The service that holds a node's tokens, handles the requests that manage them, and authenticates secrets."""

    def __init__(self, broker: Broker) -> None:
        self._active_tokens = KeyValueTable(broker.store.db, "tokens", TokenInfo)
        self._identities_by_digest = {
            digest: Identity.from_token(token) for digest, token in self._active_tokens.read_all().items()
        }
        #: The name of each revoked token, by digest.
        self._revoked_names = KeyValueTable(broker.store.db, "revoked tokens", str)
        self._revocation_file = RevocationFile(broker.network.path, broker.queues.config.data)
        self._broker = broker
        self._expiry_timer = Timer(broker.timers, self._apply_expiry)
        self._publish_tokens()
        self._apply_expiry()

    def reconfigure(self, network: Network) -> CommitStep:
        return lambda: self._synchronize_revocations()

    def get_problems(self) -> Iterable[Problem]:
        yield from self._revocation_file.get_problems()
        now, refusal_cutoff = self._get_time(), self._broker.timers.now() - REFUSAL_REPORT_PERIOD
        for identity in self._identities_by_digest.values():
            token = identity.token
            if token.expires is None:
                continue
            subject, expiry = f"token {token.name}", f"{token.expires:%Y-%m-%d %H:%M:%S} UTC"
            remedy = f"Give its clients a new token, then run: qmgr token revoke {shlex.quote(token.name)}"
            if token.expires - min(MAX_WARNING_PERIOD, (token.expires - token.created) / 4) <= now < token.expires:
                yield Problem(subject, f"It expires on {expiry}. {remedy}")
            elif identity.refused_at is not None and identity.refused_at > refusal_cutoff:
                yield Problem(subject, f"It expired on {expiry}, and a client still presents it. {remedy}")

    def get_handlers(self) -> HandlerTable:
        return {
            CreateToken: self._create_token,
            InstallToken: self._create_token,
            RevokeToken: self._revoke_token,
            ListTokens: self._list_tokens,
        }

    def authenticate(self, secret: bytes) -> Identity:
        """Return the identity of the token whose secret is `secret`, or raise `Unauthorized`."""
        digest = hash_secret(secret)
        identity = self._identities_by_digest.get(digest)
        if identity is None:
            raise Unauthorized("Unknown token: it is mistyped or revoked, or belongs to another node.")
        if identity.is_revoked or self._is_expired(identity.token):
            identity.refused_at = self._broker.timers.now()
            raise Unauthorized(_describe_expiry(identity.token))
        return identity

    def _get_time(self) -> datetime:
        return to_datetime(self._broker.store.clock.get_trusted_time())

    def _is_expired(self, token: TokenInfo) -> bool:
        return token.expires is not None and token.expires <= self._get_time()

    def _apply_expiry(self) -> None:
        """End the connections of the tokens that have expired, and schedule the next check.

        An expiry is not stored, so a token that a wrong clock has ended is accepted again once the clock is corrected.
        """
        has_changes = False
        for digest, identity in self._identities_by_digest.items():
            if self._is_expired(identity.token) == identity.is_revoked:
                continue
            has_changes = True
            if identity.is_revoked:
                self._identities_by_digest[digest] = Identity.from_token(identity.token)
            else:
                self._broker.log.log_event("token expired", token=identity.token.name)
                identity.revoke(_describe_expiry(identity.token))
                self._broker.end_session(identity.session)
        if has_changes:
            self._publish_tokens()
        now = self._get_time()
        delays = [
            _EXPIRY_CHECK_INTERVAL if identity.is_revoked else (identity.token.expires - now).total_seconds()
            for identity in self._identities_by_digest.values()
            if identity.token.expires
        ]
        if delays:
            self._expiry_timer.schedule_after(max(min(*delays, _EXPIRY_CHECK_INTERVAL), 0.001))

    def _publish_tokens(self) -> None:
        identities = self._identities_by_digest.values()
        self._broker.objects.apply_tokens(identity.token for identity in identities if not identity.is_revoked)

    def _get_digests_by_name(self) -> dict[str, str]:
        return {identity.token.name: digest for digest, identity in self._identities_by_digest.items()}

    def _create_token(self, context: HandlerContext, request: CreateToken, call: Call) -> NewToken:
        name = names.check_name(names.normalize_nfc(request.name))
        previous_digest = self._get_digests_by_name().get(name)
        if previous_digest and not self._identities_by_digest[previous_digest].is_revoked:
            raise Conflict(f"There is already a token {name}. Choose another name, or revoke that one first.")
        if (request.scope is Scope.SYSTEM) != (request.system is not None):
            raise BadRequest(
                f"Invalid token: scope={request.scope}, system={request.system}. "
                "Set `system` if and only if the scope is system."
            )
        if request.no_bodies and request.scope is not Scope.READ:
            raise BadRequest(f"Only a token with scope=read takes `no_bodies`, and this one has scope={request.scope}.")
        if request.expires_in is not None and request.expires_in < 1:
            raise BadRequest(f"Invalid token: expires_in={request.expires_in:g}s. The minimum is 1s.")
        system = request.system
        if system is not None:
            system = names.normalize_nfc(system)
            require_system(context, system)
        elif request.put or request.get or request.declare:
            raise BadRequest(
                f"Only a system's token takes `put`, `get` and `declare`, and this one has scope={request.scope}."
            )
        now = self._get_time()
        token = TokenInfo(
            name=name,
            scope=request.scope,
            system=system,
            created=now,
            put=_resolve_grants(context, request.put, must_be_local=False),
            get=_resolve_grants(context, request.get, must_be_local=True),
            declare=tuple(dict.fromkeys(request.declare)),
            expires=now + timedelta(seconds=request.expires_in) if request.expires_in else None,
            no_bodies=request.no_bodies,
        )
        secret = "" if isinstance(request, InstallToken) else generate_secret()
        digest = request.secret_hash if isinstance(request, InstallToken) else hash_secret(secret.encode())
        if digest in self._identities_by_digest or self._revoked_names.get(digest):
            raise Conflict("Another token has or had the same secret_hash. Generate a new secret.")
        if previous_digest:
            self._remove_token(previous_digest)
        self._active_tokens.put(digest, token)
        self._identities_by_digest[digest] = Identity.from_token(token)
        self._publish_tokens()
        self._apply_expiry()
        return NewToken(**asdict(token), token=secret)

    def _revoke_token(self, context: HandlerContext, request: RevokeToken, call: Call) -> None:
        digests = self._get_digests_by_name()
        digest = digests.get(names.normalize_nfc(request.name))
        if digest is None:
            raise NotFound(names.format_unknown_name("token", request.name, digests, f" on {context.name}"))
        self._remove_token(digest)
        self._synchronize_revocations()
        if self._revocation_file.write_error:
            raise Conflict(f"The token {request.name} is revoked. {self._revocation_file.write_error}")

    def _synchronize_revocations(self) -> None:
        """Copy the revocations in the revocation file to the store, and those in the store to the file."""
        for digest in self._revocation_file.load_digests() & self._identities_by_digest.keys():
            self._broker.log.log_event("token revoked again", token=self._identities_by_digest[digest].token.name)
            self._remove_token(digest)
        self._revocation_file.append_missing(self._revoked_names.read_all())

    def _remove_token(self, digest: str) -> None:
        identity = self._identities_by_digest.pop(digest)
        self._active_tokens.delete(digest)
        self._revoked_names.put(digest, identity.token.name)
        self._publish_tokens()
        identity.revoke(f"The token {identity.token.name} has been revoked.")
        self._broker.end_session(identity.session)

    def _list_tokens(self, context: HandlerContext, request: ListTokens, call: Call) -> list[TokenInfo]:
        return sorted(
            (identity.token for identity in self._identities_by_digest.values()), key=lambda token: token.name
        )


def _resolve_grants(context: HandlerContext, queues: tuple[str, ...], *, must_be_local: bool) -> tuple[str, ...]:
    """Return the addresses of `queues`. Aliases are resolved now, so that retargeting one later grants no access."""
    addresses = dict.fromkeys(context.queues.topology.resolve_target(queue) for queue in queues)
    for address in addresses:
        if not is_plain_queue(context.network, address):
            raise BadRequest(f"{address} is not a plain queue. To send to a system, use publish.")
        if must_be_local and address.node != context.name:
            raise BadRequest(f"{address} is read on {address.node}, and a token is valid only on {context.name}.")
    return tuple(map(str, addresses))


def _describe_expiry(token: TokenInfo) -> str:
    return f"The token {token.name} expired on {token.expires:%Y-%m-%d %H:%M:%S} UTC. Ask for a new one."
