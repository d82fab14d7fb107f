"""The daemon's handlers for the requests of SQL bridges. `BridgeService` runs their processes."""

from qmgr.api.bridges import ClaimOutbox
from qmgr.api.messaging import Target, Transaction
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.sql.requests import (
    GetReloadCount,
    InboxPosition,
    PublishReply,
    PublishRows,
    RecordInboxPosition,
    RecordOutboxOwner,
    RecordOutboxReplay,
)
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.session import Call
from qmgr.config import Network, names
from qmgr.config.sql import SqlSource
from qmgr.errors import BadRequest, NotFound, Unreachable
from qmgr.handlers.settlement import commit_transaction
from qmgr.handlers.targets import require_system, resolve_target
from qmgr.server.service import CommitStep, Service
from qmgr.store.incidents import Incident, format_period
from qmgr.store.key_value import KeyValueTable


class SqlService(Service):
    """Stores the rows that sources publish and the positions of destinations, and passes claims on to sources."""

    def __init__(self) -> None:
        self._reload_count = 0
        #: By the name of a source: the other source that owns its outbox.
        self._owners: dict[str, str] = {}
        #: The keys of `_owners` for which an operator has claimed the outbox.
        self._claims: set[str] = set()

    def reconfigure(self, network: Network) -> CommitStep:
        return self._count_reload

    def get_handlers(self) -> HandlerTable:
        return {
            PublishRows: self._publish_current_rows,
            GetReloadCount: lambda context, request, call: self._reload_count,
            RecordOutboxOwner: self._record_outbox_owner,
            RecordOutboxReplay: _record_outbox_replay,
            ClaimOutbox: self._claim_outbox,
            RecordInboxPosition: _record_inbox_position,
        }

    def _count_reload(self) -> None:
        self._reload_count += 1

    def _publish_current_rows(self, context: HandlerContext, request: PublishRows, call: Call) -> PublishReply:
        if request.reload_count != self._reload_count:
            _discard_uploads(context, request, call)
            return PublishReply([], [], is_stale=True)
        return _publish_rows(context, request, call)

    def _record_outbox_owner(self, context: HandlerContext, request: RecordOutboxOwner, call: Call) -> bool:
        if self._owners.pop(request.bridge, None) != request.owner:
            self._claims.discard(request.bridge)
        if request.owner is not None:
            self._owners[request.bridge] = request.owner
        return request.bridge in self._claims

    def _claim_outbox(self, context: HandlerContext, request: ClaimOutbox, call: Call) -> str:
        assignments = list_assignments(context.network, context.name)
        source_names = [assignment.name for assignment in assignments if isinstance(assignment.endpoint, SqlSource)]
        # As in the other commands, NAME also stands for NAME/SYSTEM.
        matching_names = [name for name in source_names if request.name in (name, name.partition("/")[0])]
        if len(matching_names) != 1:
            raise NotFound(names.format_unknown_name("SQL source", request.name, source_names, f" on {context.name}"))
        (name,) = matching_names
        if name not in self._owners:
            raise BadRequest(f"The source {name} has found no other owner of its table. See its state: qmgr sql list")
        self._claims.add(name)
        return self._owners[name]


def _record_outbox_replay(context: HandlerContext, request: RecordOutboxReplay, call: Call) -> None:
    detail = (
        f"The SQL source {request.bridge} has claimed its table from the source of {request.publisher}, which did not "
        f"finish its last batch. The first rows, from the id {request.first_id} on, may be sent by both. "
        "The copies of a row have the same dedupe key."
    )
    context.store.incidents.add_incident(Incident("source_replay", request.bridge, detail))


def _record_inbox_position(context: HandlerContext, request: RecordInboxPosition, call: Call) -> None:
    require_system(context, request.system)
    positions = KeyValueTable(context.store.db, "inbox positions", InboxPosition)
    position, stored_position = request.position, positions.get(request.system)
    if stored_position and position.commit_count < stored_position.commit_count:
        since, until = position.committed_at, stored_position.committed_at
        period = f"those inserted {format_period(since, until)}" if since else "all earlier ones"
        detail = (
            f"The database of the SQL destination {request.bridge} lacks rows whose messages were acked: {period}. "
            "It was restored or replaced, or an asynchronous replica was promoted."
        )
        context.store.incidents.add_incident(
            Incident("inbox_restored", request.bridge, detail, since=since, until=until)
        )
    if position != stored_position:
        with context.store.db.defer_sync():
            positions.put(request.system, position)


def _publish_rows(context: HandlerContext, request: PublishRows, call: Call) -> PublishReply:
    targets = {
        target: None
        for put in request.puts
        for target in ([put.target] if put.target else [part.target for part in put.parts])
    }
    rejected_targets = [(target, reason) for target in targets if (reason := _check_target(context, target, call))]
    if not rejected_targets:
        return PublishReply([], commit_transaction(context, Transaction(puts=request.puts), call))
    _discard_uploads(context, request, call)
    return PublishReply(rejected_targets, [])


def _discard_uploads(context: HandlerContext, request: PublishRows, call: Call) -> None:
    for put in request.puts:
        call.session.uploads.discard_for_put(context.store, put)


def _check_target(context: HandlerContext, target: Target, call: Call) -> str | None:
    """Return why `target` cannot be published to, or None."""
    # A reload that removes the source's system is no fault of a row, so it fails the whole request.
    require_system(context, target.source or "")
    try:
        if resolve_target(context, target, call.session).destinations:
            return None
    except (BadRequest, NotFound, Unreachable) as error:
        return str(error)
    recipients = f" to {', '.join(target.recipients)}" if target.recipients else ""
    return f"No route carries the class {target.message_class} from {target.source}{recipients}."
