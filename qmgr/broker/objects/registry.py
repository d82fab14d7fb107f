"""The lifecycle of declared queues: their creation, their consumers, and each cause of their deletion."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from qmgr.api.messaging import Put
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.tokens import TokenInfo
from qmgr.broker.consumers import Consumers
from qmgr.broker.log import Log
from qmgr.broker.objects.access import AccessRules
from qmgr.broker.objects.arguments import QueueOptions, parse_queue_arguments
from qmgr.broker.objects.bindings import Binding
from qmgr.broker.objects.catalog import Catalog
from qmgr.broker.objects.class_subscriptions import InboxPolicy
from qmgr.broker.objects.dead_letter_exchange import DeadLetterContext, DeadLetterForwarder
from qmgr.broker.objects.discarding import QueueDeleter, has_messages
from qmgr.broker.objects.queue_limits import DeclaredQueuePolicy
from qmgr.broker.objects.records import QueueRecord
from qmgr.broker.objects.routing import Router
from qmgr.broker.session import Session
from qmgr.broker.unrouted_publishes import UnroutedPublishes
from qmgr.config.names import format_name
from qmgr.errors import Forbidden, ResourceLocked
from qmgr.queues.local import LocalQueue
from qmgr.queues.registry import QueueRegistry
from qmgr.store.records import SubqueueKind
from qmgr_channels.timers import Timer


@dataclass(slots=True, eq=False)
class DeclaredQueue:
    """The state in memory of a declared queue that has not been deleted. The catalog has its record."""

    local_queue: LocalQueue
    options: QueueOptions
    #: The session to which the queue is exclusive.
    owner: Session | None
    #: Deletes the queue once it has been unused for `x-expires`.
    expiry_timer: Timer
    forwarder: DeadLetterForwarder | None = None


@dataclass(slots=True, eq=False)
class ConsumerRegistration:
    """An AMQP consumer of a local queue."""

    queue: str
    is_exclusive: bool
    on_deleted: Callable[[], object]
    _on_removed: Callable[["ConsumerRegistration"], None]

    def remove(self) -> None:
        """End the registration, which deletes an auto-delete queue if it was the last. Further calls do nothing."""
        self._on_removed(self)


class ObjectRegistry:
    """A node's declared objects. The caller of a method that changes them has checked the client's rights."""

    def __init__(
        self,
        queues: QueueRegistry,
        consumers: Consumers,
        unrouted_publishes: UnroutedPublishes,
        log: Log,
        store_put: Callable[[Put, Session], object],
    ) -> None:
        """Load the stored objects, and delete the transient queues. `store_put` runs the handler of a put."""
        self._queues = queues
        self._consumers = consumers
        self._log = log
        self.get_monotonic_time = queues.timers.now
        self.catalog = Catalog(queues.store)
        self.access = AccessRules(queues, self.catalog)
        self.router = Router(queues, self.catalog, self.access, unrouted_publishes, log)
        self.declared_queues: dict[str, DeclaredQueue] = {}
        self._dead_letter_context = DeadLetterContext(queues, self.catalog, self.access, self.router, store_put)
        self._deleter = QueueDeleter(queues.timers, self._remove_empty_queue)
        #: The inner dictionaries are ordered sets.
        self._registrations: dict[str, dict[ConsumerRegistration, None]] = {}
        self._exclusive_names: dict[Session, dict[str, None]] = {}
        for record in list(self.catalog.queues.values()):
            self._activate_queue(record, owner=None)
            if record.is_deleted:
                self.delete_queue(record.name, "its deletion was resumed after a restart")
            elif not record.is_persistent and not queues.is_network_name(record.name):
                self.delete_queue(record.name, "it was not durable, and the node restarted")
        for system in self.catalog.class_bindings:
            self._watch_inbox(system)
        self.apply_topology()

    def apply_topology(self) -> None:
        """Adopt the active config. It takes over each declared queue whose name it defines, with its messages."""
        for name in list(filter(self._queues.is_network_name, self.catalog.queues)):
            if name in self.declared_queues:
                self._log.log_event("declared queue replaced by the network file", queue=name)
                self._deactivate_queue(name)
                if not self.catalog.queues[name].is_persistent:
                    self.catalog.remove_bindings(self.catalog.list_inbound_bindings(name))
                self.catalog.remove_queue(name)
            else:
                self._deleter.finish_queue(self._queues.local_queues[name])
        self.catalog.invalidate_routes()
        self._wake_inboxes()

    def apply_tokens(self, tokens: Iterable[TokenInfo]) -> None:
        """Replace the set of active tokens, whose rights the bindings and dead-letter exchanges use."""
        self.catalog.apply_tokens(tokens)
        self._wake_inboxes()

    def create_queue(self, record: QueueRecord, session: Session | None) -> None:
        """Add a queue whose name is unused. An exclusive one belongs to `session`."""
        self.catalog.save_queue(record)
        self._activate_queue(record, session if record.exclusive else None)

    def delete_queue(self, name: str, cause: str) -> None:
        """Delete a declared queue with its bindings, and cancel its consumers. A trace of its messages shows `cause`.

        The messages are discarded in later iterations, and until then the catalog has the queue's record.
        """
        forwarder = self.declared_queues[name].forwarder
        queue = self._deactivate_queue(name)
        queue.is_deleted = True
        if has_messages(queue):
            count = queue.count_messages(*SubqueueKind)
            self._log.log_rate_limited("queue deleted", cause, logging.INFO, queue=name, count=count, reason=cause)
        self.catalog.remove_bindings(self.catalog.list_inbound_bindings(name))
        self.catalog.save_queue(replace(self.catalog.queues[name], is_deleted=True))
        self._deleter.add_queue(queue, create_reason(ReasonCode.QUEUE_DELETED, cause=cause), forwarder)
        for registration in self._registrations.pop(name, ()):
            registration.on_deleted()
        self._consumers.remove_queue(queue)

    def save_binding(self, binding: Binding) -> None:
        """Add `binding`, or replace the one with its key. One to a class restricts its queue to that system."""
        record = binding.record
        self.catalog.save_binding(binding)
        if record.system is not None:
            queue_record = self.catalog.queues.get(record.destination)
            if queue_record and queue_record.system != record.system:
                self.catalog.save_queue(replace(queue_record, system=record.system))
            self._watch_inbox(record.system)

    def require_unlocked(self, name: str, session: Session) -> None:
        """Raise `ResourceLocked` if the local queue `name` is exclusive to another session."""
        queue = self.declared_queues.get(name)
        if queue and queue.owner not in (None, session):
            raise ResourceLocked(f"The queue {format_name(name)} is exclusive to the connection that declared it.")

    def record_use(self, name: str) -> None:
        """Restart the period of the `x-expires` of the local queue `name`, if it has that argument."""
        queue = self.declared_queues.get(name)
        if queue and queue.options.expires:
            queue.expiry_timer.schedule_after(queue.options.expires / 1000)

    def begin_get(self, name: str, session: Session) -> None:
        """Record a get from the local queue `name`. Raises `ResourceLocked` as `require_unlocked` does."""
        queue = self.declared_queues.get(name)
        if queue:
            self.require_unlocked(name, session)
            self.record_use(name)
            if queue.local_queue.policy:
                # These messages exceeded the limit before the get arrived.
                queue.local_queue.policy.apply_length_limits()

    def add_consumer(
        self, queue_name: str, session: Session, on_deleted: Callable[[], object], *, is_exclusive: bool = False
    ) -> ConsumerRegistration:
        """Register a consumer of the local queue `queue_name`. `on_deleted` is called if the queue is deleted.

        Raises `ResourceLocked` for another session's exclusive queue or a second consumer of a subscription that is
        not shared, and `Forbidden` for a conflict with an exclusive consumer.
        """
        self.require_unlocked(queue_name, session)
        first_registration = next(iter(self._registrations.get(queue_name, ())), None)
        record = self.catalog.queues.get(queue_name)
        if first_registration and record and record.subscription and not record.subscription.shared:
            raise ResourceLocked(f"The subscription {format_name(queue_name)} is not shared, and has a consumer.")
        if first_registration and (is_exclusive or first_registration.is_exclusive):
            raise Forbidden(f"The queue {format_name(queue_name)} has a consumer, and an exclusive one must be alone.")
        registration = ConsumerRegistration(queue_name, is_exclusive, on_deleted, self._remove_consumer)
        self._registrations.setdefault(queue_name, {})[registration] = None
        return registration

    def count_consumers(self, queue_name: str) -> int:
        """Return the number of registered consumers of the local queue `queue_name`."""
        return len(self._registrations.get(queue_name, ()))

    def end_session(self, session: Session) -> None:
        """Delete the queues that are exclusive to `session`."""
        for name in list(self._exclusive_names.get(session, ())):
            if name in self.declared_queues:
                self.delete_queue(name, "it was exclusive to a connection that closed")

    def _activate_queue(self, record: QueueRecord, owner: Session | None) -> None:
        name, options = record.name, parse_queue_arguments(record.arguments)
        local_queue = self._queues.get_local_queue(name)
        self._queues.declared_names.add(name)
        expiry_timer = Timer(self._queues.timers, partial(self._delete_if_unused, name))
        queue = self.declared_queues[name] = DeclaredQueue(local_queue, options, owner, expiry_timer)
        if owner:
            self._exclusive_names.setdefault(owner, {})[name] = None
        if options.dead_letter_exchange is not None:
            queue.forwarder = DeadLetterForwarder(self._dead_letter_context, local_queue, options)
        if options._replace(expires=None) != QueueOptions():
            forward_messages = queue.forwarder.forward_messages if queue.forwarder else None
            has_consumers = partial(self._is_in_use, local_queue)
            local_queue.set_policy(
                DeclaredQueuePolicy(self._queues, local_queue, options, has_consumers, forward_messages)
            )
        self.record_use(name)

    def _deactivate_queue(self, name: str) -> LocalQueue:
        queue = self.declared_queues.pop(name)
        self._queues.declared_names.remove(name)
        queue.local_queue.set_policy(None)
        queue.expiry_timer.cancel()
        if queue.forwarder:
            queue.forwarder.stop()
        if queue.owner:
            del self._exclusive_names[queue.owner][name]
            if not self._exclusive_names[queue.owner]:
                del self._exclusive_names[queue.owner]
        return queue.local_queue

    def _remove_empty_queue(self, queue: LocalQueue) -> None:
        self.catalog.remove_queue(queue.name)
        self._queues.remove_local_queue(queue)

    def _remove_consumer(self, registration: ConsumerRegistration) -> None:
        name = registration.queue
        registrations = self._registrations.get(name, {})
        if registration not in registrations:
            return
        del registrations[registration]
        if registrations:
            return
        del self._registrations[name]
        if name in self.declared_queues and self.catalog.queues[name].auto_delete:
            self.delete_queue(name, "it was auto-delete, and its last consumer was cancelled")
        else:
            self.record_use(name)

    def _is_in_use(self, queue: LocalQueue) -> bool:
        return queue.name in self._registrations or self._consumers.has_pending_gets(queue)

    def _delete_if_unused(self, name: str) -> None:
        queue = self.declared_queues[name]
        if self._is_in_use(queue.local_queue) or queue.local_queue.leases.by_id:
            self.record_use(name)
        else:
            self.delete_queue(name, f"it was unused for x-expires={queue.options.expires:,} ms")

    def _watch_inbox(self, system: str) -> None:
        inbox = self._queues.get_local_queue(system)
        if inbox.policy is None:
            inbox.set_policy(InboxPolicy(self._queues, self.catalog, self.router, inbox))
        inbox.wake_consumers()

    def _wake_inboxes(self) -> None:
        for system, bindings in self.catalog.class_bindings.items():
            if bindings:
                self._watch_inbox(system)
