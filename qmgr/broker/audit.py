"""Writes the audit log. The broker runs every operator's request through `AuditLog.run_request`.

A record is written in the same step as the first change that it describes, so one commit holds both. A request that
fails, or that matches no message, without having changed anything leaves no record.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, Final, NamedTuple

from qmgr.api.audit import RETENTION_DAYS
from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.objects import RemoveQueue
from qmgr.api.operating import ChangeMessages
from qmgr.api.reports import Changed, Problem
from qmgr.api.request import Request
from qmgr.api.search import ResendMessages, ResendPage
from qmgr.api.tokens import RevokeToken
from qmgr.broker import audit_text
from qmgr.broker.session import DEFERRED, Call, Session
from qmgr.config.names import format_names
from qmgr.config.units import format_size
from qmgr.errors import NoSpace, QmgrError
from qmgr.store.audit import AUDIT_TREE, AuditStore, StoredAction
from qmgr.store.store import Store
from qmgr_channels.timers import BackgroundTimer, Timers

#: Once a full disk has taken half of the store's reserve, this many more requests may write to the rest of it.
MAX_REQUESTS_WITHOUT_SPACE: Final = 500
EXPIRY_INTERVAL: Final = 6 * 3600.0
_EXPIRY_ROWS_PER_STEP: Final = 256
_MAX_LISTED_CHANGES: Final = 40


class Actor(NamedTuple):
    """Who performs an action. The fields are those of `AuditRecord`, and `from_node=None` is this node."""

    who: str
    interface: str
    from_node: str | None = None

    @classmethod
    def from_session(cls, session: Session) -> "Actor":
        """Return the actor of the requests on `session`."""
        who = session.principal.removesuffix(f" on {session.from_node}") if session.from_node else session.principal
        return cls(who, session.interface, session.from_node)


#: The actor of what the node does by itself.
DAEMON: Final = Actor("qmgr", "daemon")


@dataclass(eq=False)
class _Action:
    actor: Actor
    name: str
    detail: str
    request: Request[Any] | None = None
    #: None until its record is stored.
    number: int | None = None
    has_writes: bool = False
    is_finished: bool = False
    step_count: int = 0
    #: The messages of the current step, by batch id.
    masks: dict[bytes, int] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)


class AuditLog:
    """Records actions in the store, and deletes them after `RETENTION_DAYS`."""

    def __init__(self, store: Store, timers: Timers, get_history_seconds: Callable[[], float]) -> None:
        self._store = store
        self._get_history_seconds = get_history_seconds
        self.rows = AuditStore(store.db, store.clock)
        self._current_action: _Action | None = None
        self._request_count_without_space = 0
        self._expiry_position = b""
        self._expiry_timer = BackgroundTimer(timers, self._delete_expired_rows)
        self._expiry_timer.schedule_after(EXPIRY_INTERVAL)

    def run_request(
        self, request: Request[Any], call: Call, handler: Callable[[], object], on: str | None = None
    ) -> object:
        """Call `handler` and return its result, recording `request` with its changes and the reply to `call`.

        `on` names the node to which the handler forwards the request. Raises `NoSpace` if no record can be stored.
        """
        if isinstance(request, ResendMessages) and request.dry_run:
            return handler()
        self._require_space(request)
        detail = " ".join(filter(None, [on and f"on={on}", audit_text.describe_parameters(request)]))
        action = _Action(Actor.from_session(call.session), audit_text.describe_action(request), detail, request)
        call.add_reply_observer(lambda result: self._finish_action(action, result))
        with self._run_step(action):
            result = handler()
        if isinstance(result, GeneratorType):
            return self._iter_steps(action, result)
        if result is DEFERRED:
            self._store_progress(action)
        return result

    @contextmanager
    def record_action(self, name: str, detail: str, actor: Actor) -> Iterator[None]:
        """Record the block, which must not wait, as one action. Use it for a change that is no request."""
        action = _Action(actor, name, detail)
        try:
            with self._run_step(action):
                yield
        except QmgrError as error:
            self._finish_action(action, error)
            raise
        self._finish_action(action, None)

    def record_event(self, name: str, detail: str, actor: Actor = DAEMON, at: int | None = None) -> None:
        """Record a finished action in the next commit. `at` is its Unix time in milliseconds, by default now."""
        self._append_action(_Action(actor, name, detail), "done", at)

    def get_current_actor(self) -> Actor:
        """Return the actor of the running action, or `DAEMON` if there is none."""
        return self._current_action.actor if self._current_action else DAEMON

    def add_messages(self, batch_id: bytes, mask: int) -> None:
        """Record that the running handler has changed the messages `mask` of a batch, so that their traces show it."""
        action = self._current_action
        if action and mask:
            action.masks[batch_id] = action.masks.get(batch_id, 0) | mask

    def add_changes(self, changes: list[str]) -> None:
        """Add phrases such as "added classes.order" to the running action's outcome, or else record a "load"."""
        if self._current_action:
            self._current_action.changes += changes
        elif changes:
            self._finish_action(_Action(DAEMON, "load", "", changes=changes), None)

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem if the log takes more than a quarter of the store's capacity."""
        size_bytes, limit_bytes = self._store.db.get_tree_bytes(AUDIT_TREE), self._store.capacity.limit_bytes
        if size_bytes > max(limit_bytes // 4, 1 << 20):
            yield Problem(
                "audit log",
                f"It takes {format_size(size_bytes)} of the store's {format_size(limit_bytes)}, and keeps each record "
                f"for {RETENTION_DAYS} days. Raise max_bytes or enlarge the disk. To see what fills it: qmgr audit",
            )

    def get_metrics(self) -> Iterator[MetricFamily]:
        """Yield the size of the log."""
        size_bytes = self._store.db.get_tree_bytes(AUDIT_TREE)
        yield build_scalar_metric("qmgr_audit_bytes", "Disk space of the audit log.", size_bytes)

    def _require_space(self, request: Request[Any]) -> None:
        """Keep a flood of records from exhausting the reserve that acks need.

        Deletions free space, and always run. So does the revocation of a token, which may be the source of the flood.
        """
        if self._store.capacity.has_file_space(0):
            self._request_count_without_space = 0
        elif not (
            isinstance(request, RemoveQueue | RevokeToken)
            or (isinstance(request, ChangeMessages) and request.action == "delete")
        ):
            if self._request_count_without_space >= MAX_REQUESTS_WITHOUT_SPACE:
                raise NoSpace(
                    f"The disk of {self._store.meta.node} has no space for another audit record, so the request was "
                    "not run. Free disk space, or delete messages."
                )
            self._request_count_without_space += 1

    @contextmanager
    def _run_step(self, action: _Action) -> Iterator[None]:
        outer_action, self._current_action = self._current_action, action
        initial_written_bytes = self._store.db.written_bytes
        try:
            yield
        finally:
            self._current_action = outer_action
            action.has_writes |= self._store.db.written_bytes != initial_written_bytes or bool(action.masks)

    def _iter_steps(self, action: _Action, steps: Generator[None, None, object]) -> Generator[None, None, object]:
        while True:
            with self._run_step(action):
                try:
                    next(steps)
                except StopIteration as stop:
                    return stop.value
            if action.has_writes:
                self._store_progress(action)
            yield

    def _store_progress(self, action: _Action) -> None:
        if action.number is None:
            action.number = self._append_action(action, None)
        if action.masks:
            self.rows.append_messages(action.number, action.step_count, action.masks)
            action.step_count += 1
            action.masks = {}

    def _finish_action(self, action: _Action, result: object) -> None:
        is_ineffective = (
            isinstance(result, QmgrError)
            or (isinstance(result, Changed) and not (result.count or result.pending))
            or (isinstance(result, ResendPage) and not result.count)
        )
        if action.is_finished or (is_ineffective and action.number is None and not action.has_writes):
            return
        action.is_finished = True
        phrases = [format_names(action.changes, _MAX_LISTED_CHANGES)] if action.changes else []
        if not phrases or isinstance(result, QmgrError):
            phrases.insert(0, audit_text.describe_outcome(action.request, result))
        outcome = audit_text.truncate_text(" ".join(phrases))
        if action.number is None:
            action.number = self._append_action(action, outcome)
        else:
            self.rows.append_outcome(action.number, outcome)
        self._store_progress(action)

    def _append_action(self, action: _Action, outcome: str | None, at: int | None = None) -> int:
        actor, clock = action.actor, self._store.clock
        return self.rows.append_action(
            StoredAction(
                at=clock.get_wall_time() if at is None else at,
                running_time=clock.get_running_time(),
                who=audit_text.truncate_text(actor.who),
                interface=actor.interface,
                from_node=actor.from_node or self._store.meta.node,
                action=action.name,
                detail=audit_text.truncate_text(action.detail),
                outcome=outcome,
            )
        )

    def _delete_expired_rows(self) -> None:
        history_ms = int(self._get_history_seconds() * 1000)
        with self._store.db.defer_sync():
            position = self.rows.delete_expired_rows(self._expiry_position, _EXPIRY_ROWS_PER_STEP, history_ms)
        self._expiry_position = position or b""
        self._expiry_timer.schedule_after(0 if position else EXPIRY_INTERVAL)
