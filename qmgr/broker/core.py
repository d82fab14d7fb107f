"""The sans-I/O broker. A driver passes it input, and `run_iteration` commits the changes and releases the output.

The environment's executor makes each commit durable, possibly while later iterations run. No client or peer observes
state that is not durable: `CommitPipeline` holds the output until then.
"""

import logging
import math
from collections.abc import Callable, Generator, Mapping
from functools import cache, partial
from types import GeneratorType
from typing import Any, Final

import msgspec

from qmgr.api.messaging import Put
from qmgr.api.request import Request
from qmgr.broker.audit import AuditLog
from qmgr.broker.audit_text import describe_request
from qmgr.broker.channels import Channels, Dialer
from qmgr.broker.commit_pipeline import CommitPipeline
from qmgr.broker.consumers import Consumers
from qmgr.broker.context import BrokerHost, HandlerContext, HandlerTable, StandaloneHost
from qmgr.broker.log import Log
from qmgr.broker.objects.registry import ObjectRegistry
from qmgr.broker.redaction import hide_reasons
from qmgr.broker.session import DEFERRED, Call, Session
from qmgr.broker.status_sources import BrokerStatus
from qmgr.broker.store_monitor import StoreMonitor
from qmgr.broker.unrouted_publishes import UnroutedPublishes
from qmgr.broker.upload_tracker import UploadTracker
from qmgr.config import Network
from qmgr.errors import BadRequest, QmgrError, StoreFailed
from qmgr.queues.expiry import ExpiryTask
from qmgr.queues.inbound import InboundStores
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.rerouting import Rerouter
from qmgr.queues.retention import RetentionTask
from qmgr.queues.superseding import SupersedeTask
from qmgr.routing import Topology
from qmgr.store.environment import Environment
from qmgr.store.errors import StorageEngineError
from qmgr.store.routing_mode import load_keeps_direct_links, save_keeps_direct_links
from qmgr.store.store import Store
from qmgr_channels import framing
from qmgr_channels.output_buffer import OutputBuffers
from qmgr_channels.timers import Timer, Timers

#: A commit that has been pending for this many seconds is slow, and heartbeats no longer wait for it.
KEEPALIVE_DELAY: Final = 0.05


@cache
def _get_decoder(request_type: type[Request[Any]]) -> msgspec.msgpack.Decoder[Request[Any]]:
    return msgspec.msgpack.Decoder(request_type)


class Broker:
    """One node's store, queues, consumers and channels, with no sockets and no tasks."""

    def __init__(
        self, network: Network, name: str, environment: Environment, dial: Dialer, host: BrokerHost | None = None
    ) -> None:
        """Open the store. Call `register_handlers` next. Channels start at the first `apply_config`."""
        self.name = name
        self.environment = environment
        self.timers = Timers(environment.read_monotonic_time)
        self.output_buffers = OutputBuffers()
        self.log = Log(name, environment.read_monotonic_time)
        self.started_at = environment.read_monotonic_time()
        self._host = host or StandaloneHost()
        self._handlers: HandlerTable = {}
        self._request_types: dict[str, type[Request[Any]]] = {}
        self._keepalive_senders: list[Callable[[], object]] = []
        self._origin_guards: dict[str, Callable[[str], str | None]] = {}
        network.require_node(name)
        self.store = Store(network.nodes[name].data, name, environment)
        try:
            self._build_components(self._create_topology(network), dial)
        except BaseException:
            self.store.close()
            raise

    def _build_components(self, topology: Topology, dial: Dialer) -> None:
        self.audit = AuditLog(self.store, self.timers, lambda: self.queues.config.history)
        self.uploads = UploadTracker(self.name, self.timers, self.store.capacity, self.log)
        self.queues = QueueRegistry(
            self.store, self.timers, topology, log=self.log.log_rate_limited, origin_guards=self._origin_guards
        )
        self._rerouter = Rerouter(self.queues)
        self._superseding = SupersedeTask(self.queues)
        self._unrouted_publishes = UnroutedPublishes(self.queues, self.log)
        self.inbound_stores = InboundStores(self.queues)
        self.consumers = Consumers(self.queues)
        self.objects = ObjectRegistry(self.queues, self.consumers, self._unrouted_publishes, self.log, self._store_put)
        self._expiry = ExpiryTask(self.queues)
        self.channels = Channels(self.queues, self.inbound_stores, self.output_buffers, self.log, self._expiry, dial)
        self.store_monitor = StoreMonitor(self.queues, self.log)
        self._retention = RetentionTask(self.queues, self.inbound_stores)
        self.commits = CommitPipeline(
            self.store, self.timers, self.output_buffers, self._flush_state, self._host.record_commit
        )
        self._next_keepalive_at = 0.0
        self._is_housekeeping_due = True
        self.status = BrokerStatus(
            queues=self.queues,
            rerouter=self._rerouter,
            clock_monitor=self.channels.clock_monitor,
            store_monitor=self.store_monitor,
            uploads=self.uploads,
            unrouted_publishes=self._unrouted_publishes,
            objects=self.objects,
            audit=self.audit,
            host=self._host,
        )
        self.context = HandlerContext(
            name=self.name,
            environment=self.environment,
            started_at=self.started_at,
            timers=self.timers,
            log=self.log,
            audit=self.audit,
            store=self.store,
            queues=self.queues,
            consumers=self.consumers,
            objects=self.objects,
            channels=self.channels,
            uploads=self.uploads,
            unrouted_publishes=self._unrouted_publishes,
            store_monitor=self.store_monitor,
            status=self.status,
            host=self._host,
        )

    @property
    def network(self) -> Network:
        """The active config."""
        return self.queues.topology.network

    def register_handlers(self, handlers: HandlerTable) -> None:
        """Add `handlers` to the table that `handle_request` dispatches on."""
        self._handlers |= handlers
        self._request_types |= {request_type.__name__: request_type for request_type in handlers}

    def register_origin_guards(self, guards: Mapping[str, Callable[[str], str | None]]) -> None:
        """Open these reserved queues to peers. A guard returns why it rejects messages from an origin, or None."""
        self._origin_guards.update(guards)

    def register_keepalive_sender(self, send_keepalives: Callable[[], object]) -> None:
        """Call `send_keepalives` every `KEEPALIVE_DELAY` seconds while a slow commit holds the output."""
        self._keepalive_senders.append(send_keepalives)

    def decode_request(self, name: str, data: bytes | msgspec.Raw) -> Request[Any]:
        """Decode a request of the registered type `name`. Raises `BadRequest` if it is unknown or invalid."""
        request_type = self._request_types.get(name)
        if request_type is None:
            raise BadRequest(f"Unknown request type {name[:100]!r} on {self.name}. Is the client newer than the node?")
        try:
            return framing.decode(_get_decoder(request_type), data)
        except framing.ProtocolError as error:
            raise BadRequest(f"The {name} request is not valid: {error.detail}.") from None

    def configure_queues(self, network: Network) -> None:
        """Apply `network` to the queues and routes, and leave the channels as they are."""
        if network is not self.network:
            self._apply_topology(network)

    def set_keeps_direct_links(self, keeps_direct_links: bool) -> None:
        """Store `Topology.keeps_direct_links`, and apply it to the queues, routes and channels."""
        if keeps_direct_links != self.queues.topology.keeps_direct_links:
            save_keeps_direct_links(self.store.db, keeps_direct_links)
            self._apply_topology(self.network)
            self.channels.apply_config()

    def _create_topology(self, network: Network) -> Topology:
        return Topology(network, self.name, keeps_direct_links=load_keeps_direct_links(self.store.db))

    def _apply_topology(self, network: Network) -> None:
        self.queues.apply_topology(self._create_topology(network))
        self.objects.apply_topology()
        self._rerouter.apply_topology()
        self._superseding.apply_topology()
        self._unrouted_publishes.remove_routed_entries()

    def apply_config(self, network: Network) -> None:
        """Apply `network` to the queues, routes and channels."""
        self.configure_queues(network)
        self.channels.apply_config()

    def handle_request(self, request: Request[Any], call: Call) -> None:
        """Run the handler of `request`. `call` receives the reply or a `QmgrError`, now or in a later iteration."""
        if request.access == "use":
            self.run_handler_step(call, lambda: self._handlers[type(request)](self.context, request, call))
        else:
            self.run_handler_step(call, partial(self._run_operator_request, request, call))

    def _run_operator_request(self, request: Request[Any], call: Call) -> object:
        call.session.require_body_access(request)
        if call.session.hides_bodies:
            call.add_reply_observer(hide_reasons)
        handler = partial(self._handlers[type(request)], self.context, request, call)
        if request.access == "read":
            return handler()
        self.log.log_event("operator request", who=call.session.principal, request=describe_request(request))
        return self.audit.run_request(request, call, handler) if request.is_audited else handler()

    def end_session(self, session: Session) -> None:
        """Cancel the session's pending calls, end its leases as lost, and discard its uploads and exclusive queues."""
        session.is_ended = True
        for call in list(session.pending_calls):
            call.cancel()
        self.objects.end_session(session)
        self.consumers.detach_session(session)
        session.uploads.discard_all(self.store)

    def call_after_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once every change made so far is durable."""
        self.commits.callbacks.append(callback)

    @property
    def can_accept_input(self) -> bool:
        """Whether the driver may pass input now. Input at other times can block, and its memory is not bounded."""
        return not (self.commits.is_paused or self.store.db.is_checkpoint_overdue)

    def run_iteration(self) -> float:
        """Run due timers and pending work, begin a commit, and release the output of those that are durable.

        Returns the monotonic time at which to call again if no input arrives and no commit is done first. Raises
        `StoreFailed` if the store has failed.
        """
        commits = self.commits
        if self.store.db.failure:
            raise self.store.db.failure
        if commits.is_paused:
            commits.complete_commits()
            return self._send_keepalives() if commits.is_paused else -math.inf
        self._run_pending_work()
        if self._is_housekeeping_due:
            # With consecutive checkpoints, every iteration returns before the housekeeping call below.
            self._run_housekeeping()
        self._is_housekeeping_due = True
        deadline = commits.advance()
        if self.store.db.pending_commits:
            deadline = min(deadline, self._send_keepalives())
            if commits.is_paused:
                return deadline
        written_bytes = self.store.db.written_bytes
        self._run_housekeeping()
        if self.store.db.written_bytes != written_bytes:
            return -math.inf
        has_callbacks = commits.callbacks and not self.store.db.needs_sync
        if self.queues.wakeups.is_pending or self.channels.initiator.context.pending_tasks or has_callbacks:
            return -math.inf
        return min(deadline, self.timers.next_deadline)

    def _store_put(self, request: Put, session: Session) -> object:
        """Run the handler of a put that the node makes itself, and return its reply or raise its error."""
        return self._handlers[Put](self.context, request, Call(session, lambda reply: None))

    def _run_pending_work(self) -> None:
        queues, initiator = self.queues, self.channels.initiator
        self.timers.run_due_timers()
        self.consumers.serve_pending_gets()
        self.store_monitor.run_iteration()
        self._superseding.run_iteration()
        for peer in queues.wakeups.take_peers():
            initiator.wake_sender(peer)
        initiator.run_pending_tasks()

    def _run_housekeeping(self) -> None:
        """Do the work of an iteration that no output depends on, and that can therefore follow its release."""
        self._is_housekeeping_due = False
        self._expiry.schedule_deadlines()
        self._retention.run_iteration()
        self.store.capacity.refresh_usage()

    def _flush_state(self) -> None:
        self.queues.outcomes.flush_receipts()
        self.inbound_stores.flush_states()

    def _send_keepalives(self) -> float:
        """Keep the channels from timing out if the oldest pending commit is slow. Returns when to call again."""
        now = self.timers.now()
        due_at = max(self.store.db.pending_commits[0].started_at + KEEPALIVE_DELAY, self._next_keepalive_at)
        if now < due_at:
            return due_at
        for channel in self.channels.initiator.channels.values():
            if channel.connection:
                channel.connection.send_keepalive()
        for send_keepalives in self._keepalive_senders:
            send_keepalives()
        self._next_keepalive_at = now + KEEPALIVE_DELAY
        return self._next_keepalive_at

    def write_checkpoint(self) -> None:
        """Commit, and apply the journal to the database file."""
        self.commit(checkpoint=True)

    def commit(self, *, checkpoint: bool = False) -> None:
        """Block until all writes are durable. With `checkpoint`, also apply the journal to the database file."""
        self.commits.commit(checkpoint=checkpoint)

    def shut_down(self) -> None:
        """Notify the peers, and commit. Open leases do not count as lost, because no consumer has failed."""
        self.channels.initiator.shut_down()
        self.commit()
        self.commits.complete_commits()

    def run_handler_step(self, call: Call, step: Callable[[], object]) -> None:
        """Run one step of a handler, and pass its result or error to `call`.

        A handler validates before it writes, so its error does not affect other requests in the same commit. An
        unexpected exception after a write fails the store, so that the partial change is never committed.
        """
        initial_written_bytes = self.store.db.written_bytes
        try:
            result = step()
        except (StoreFailed, StorageEngineError):
            raise
        except QmgrError as error:
            result = error
        except Exception as error:
            if self.store.db.written_bytes != initial_written_bytes:
                reason = f"Internal error on {self.name} in mid-write: {error!r}. Restart the node."
                self.store.db.mark_failed(StoreFailed(reason))
                raise
            self.log.log_rate_limited(
                "request failed", type(error).__name__, logging.CRITICAL, who=call.session.principal
            )
            result = QmgrError(f"{self.name} had an internal error ({error!r}) and changed nothing. See its log.")
        if isinstance(result, GeneratorType):
            self._resume_generator(result, call)
        elif result is DEFERRED:
            call.session.add_pending_call(call)
        else:
            call.send_reply(result)

    def _resume_generator(self, generator: Generator[None, None, object], call: Call) -> None:
        self.run_handler_step(call, lambda: self._advance_generator(generator, call))

    def _advance_generator(self, generator: Generator[None, None, object], call: Call) -> object:
        """Run a generator handler to its next `yield`, and schedule the rest so that other work can run first."""
        try:
            next(generator)
        except StopIteration as stop:
            return stop.value
        Timer(self.timers, lambda: self._resume_generator(generator, call)).schedule_after(0)
        return DEFERRED
