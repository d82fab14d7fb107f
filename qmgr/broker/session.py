"""A client's session with the broker, and one request in progress on that session."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

from qmgr.api.messaging import Target
from qmgr.api.request import Request
from qmgr.api.tokens import TokenInfo
from qmgr.broker.staged_uploads import StagedUploads
from qmgr.errors import Forbidden
from qmgr.queues.local import LocalQueue

#: A handler returns this if it will call `Call.send_reply` later. It must not have replied already, or the call
#: would remain pending.
DEFERRED: Final = object()
#: A session drops its deleted queues whenever it has gained this many. It may use a temporary queue for each request.
_PRUNE_INTERVAL: Final = 64
MAX_VOID_LEASES: Final = 200_000


@dataclass(eq=False)
class Session:
    """The state of one client. `Broker.end_session` ends its leases as lost, and discards its uploads."""

    #: The client's identity, as logs and reasons show it.
    principal: str
    #: Where its requests enter the network, as `AuditRecord.interface` names it.
    interface: str = "local"
    #: The node that forwards its requests, if any. `principal` then ends with " on NODE".
    from_node: str | None = None
    #: The client is part of the daemon, and may use the reserved queues.
    is_internal: bool = False
    #: The session outlives its consumers, so it counts as a consumer only while it has a pending get or a lease.
    is_shared: bool = False
    #: Identifies a local client's process. The sessions of one process share an upload quota.
    process_name: str | None = None
    #: The token that limits the session's use of declared objects. None for the local socket, which has no limit.
    token: TokenInfo | None = None
    #: The session's puts may set `Target.queues`, because the node itself routes and authorizes them.
    allows_routed_targets: bool = False
    #: Raises `Forbidden` for a target that the client may not put to. Each part of a mixed put is checked on its own.
    authorize_target: Callable[[Target], None] | None = None
    #: The client does not read its replies, so its gets are not served. Clearing this must wake `queues`.
    is_paused: bool = False
    #: `Broker.end_session` has been called.
    is_ended: bool = False
    #: An ordered set of the ids of the leases that ended with their queue. Their settlements are ignored.
    void_lease_ids: dict[int, None] = field(default_factory=dict)
    uploads: StagedUploads = field(default_factory=StagedUploads)
    #: The queues that the session has consumed from.
    queues: set[LocalQueue] = field(default_factory=set)
    #: The deferred calls that have no reply yet.
    pending_calls: set["Call"] = field(default_factory=set)

    @property
    def system(self) -> str | None:
        """The system of the session's token, or None if it has no token or the token has no system."""
        return self.token.system if self.token else None

    @property
    def hides_bodies(self) -> bool:
        """Whether the session's token has `no_bodies`."""
        return self.token is not None and self.token.no_bodies

    def require_body_access(self, request: Request[Any]) -> None:
        """Raise `Forbidden` if `request` returns or searches bodies, and the session's token has `no_bodies`."""
        if self.token and self.token.no_bodies and request.reads_bodies:
            raise Forbidden(
                f"The token {self.token.name} was created with --no-bodies, so it can neither see nor search message "
                "bodies. Ask for none (--no-body, or body_bytes=0), or use another token."
            )

    def add_queue(self, queue: LocalQueue) -> None:
        """Record that the session may own leases in `queue`."""
        if queue not in self.queues:
            if len(self.queues) % _PRUNE_INTERVAL == _PRUNE_INTERVAL - 1:
                self.queues = {known_queue for known_queue in self.queues if not known_queue.is_deleted}
            self.queues.add(queue)

    def void_lease(self, lease_id: int) -> None:
        """Record that the lease's queue has been deleted. At most `MAX_VOID_LEASES` are retained."""
        self.void_lease_ids[lease_id] = None
        if len(self.void_lease_ids) > MAX_VOID_LEASES:
            self.void_lease_ids = dict.fromkeys(list(self.void_lease_ids)[-MAX_VOID_LEASES // 2 :])

    def add_pending_call(self, call: "Call") -> None:
        """Record that the handler of `call` has deferred its reply."""
        self.pending_calls.add(call)

    def discard_pending_call(self, call: "Call") -> None:
        """Record that `call` has its reply."""
        self.pending_calls.discard(call)


class Call:
    """One request in progress: its session, and the callback that receives its reply."""

    __slots__ = ("_on_cancel", "_on_reply", "is_blocking", "run_holder", "session")

    def __init__(self, session: Session, on_reply: Callable[[object], None]) -> None:
        """`on_reply` receives the reply or a `QmgrError`. It must not release either before the next commit."""
        self.session = session
        #: Set by a handler that yields, if the connection's later requests must wait for it. The reply clears it.
        self.is_blocking = False
        #: For a get: identifies a consumer that also receives the later messages of the ordering keys that it holds.
        self.run_holder: object = None
        self._on_reply = on_reply
        self._on_cancel: Callable[[], None] | None = None

    def send_reply(self, result: object) -> None:
        """Complete the call with `result`, which is the reply or a `QmgrError`."""
        self.session.discard_pending_call(self)
        self._on_cancel = None
        self.is_blocking = False
        self._on_reply(result)

    def add_reply_observer(self, observer: Callable[[object], None]) -> None:
        """Call `observer` with the result just before it is passed on, so that its writes precede the reply."""
        on_reply = self._on_reply

        def observe_reply(result: object) -> None:
            observer(result)
            on_reply(result)

        self._on_reply = observe_reply

    def set_cancel_callback(self, callback: Callable[[], None]) -> None:
        """Make the call cancellable until it is complete. `callback` must complete it."""
        self._on_cancel = callback

    def cancel(self) -> None:
        """Complete the call early if its handler has set a cancel callback. Otherwise do nothing."""
        if self._on_cancel:
            self._on_cancel()
