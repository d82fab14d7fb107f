"""Records what clients put and receive, and checks it against the delivery guarantees.

A node is *rewound* when it is restored, reinstalled or cloned, which permits certain losses and duplicates. Crashes,
disconnections and full disks permit none.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from qmgr.api import ids, segment
from qmgr.api.address import Address
from qmgr.api.messaging import Delivery, Target
from qmgr.api.reasons import MAY_HAVE_ARRIVED_SUFFIX, POSSIBLE_DUPLICATE_TEXT
from qmgr.api.status import Status
from qmgr.store.records import Entry
from qmgr_channels import bitmap
from tests.simulation.machine import Machine
from tests.simulation.scheduler import Violation

#: In seconds. Each node on a path rounds to milliseconds, and so does each reboot.
ROUNDING_ERROR = 0.01


class MessageOptions(NamedTuple):
    """How one message is put, and where it must arrive."""

    target: Target
    #: By node.
    destinations: dict[str, Address]
    #: Seconds after the put, or the true time on the scheduler's scale, before which it must not be delivered.
    delay: float | None = None
    deliver_at: float | None = None

    @property
    def is_scheduled(self):
        return self.delay is not None or self.deliver_at is not None

    @property
    def priority(self):
        return self.target.priority_or_default

    @property
    def expiry(self):
        return self.target.expiry


@dataclass(eq=False)
class SentBatch:
    """A batch that a producer has put."""

    id: bytes
    number: int
    origin: str
    put_at: float
    #: By message index.
    options: list[MessageOptions]
    bodies: list[bytes]
    dedupe_keys: list[str] | None = None
    #: Whether its dedupe keys were put again under another id.
    is_repeated: bool = False
    #: None until the reply to the put arrives.
    accepted: bool | None = None
    #: The messages of an accepted mixed put whose part was rejected.
    rejected_mask: int = 0
    #: The indexes of the messages that an operator has tried to cancel.
    cancel_requested_indexes: set[int] = field(default_factory=set)

    @property
    def is_mixed(self):
        return any(options.target != self.options[0].target for options in self.options)

    def describe_message(self, index):
        return f"message {self.number}.{index} ({ids.format_message_id(self.id, index)}) from {self.origin}"


class DeliveryChecker:
    """Raises `Violation` for each outcome that the injected faults do not permit."""

    def __init__(self, scheduler, config_options, clones: list[Machine], list_machines, run_receivers=""):
        """`clones` is the simulation's list of the clones that exist. `run_receivers` is that of `Simulation`."""
        self._list_machines = list_machines
        self._run_receivers = run_receivers
        self._scheduler = scheduler
        self._clones = clones
        self._config_options = config_options
        self.sent_batches = {}
        #: By node: the delivery count of each (batch, index). A restore does not reset it.
        self.delivery_counts = {}
        #: (batch, index, node) for each delivery that was marked as replayed.
        self.replayed_deliveries = set()
        #: By machine, store incarnation and subqueue: the number of messages reported as possibly lost.
        self.gap_counts = {}
        #: By the id of a put that repeats dedupe keys: the batch that first had them.
        self._original_batches = {}
        self._last_delivered_by_stream = {}
        self._reordered_messages = []
        self._rewinds = []
        self._rewound_at = {}
        self._replayed_at = {}
        self._reinstalled_nodes = set()
        self._cancelled_messages = set()
        self._dead_letters = set()
        #: The nodes with uncorrectable damage, and those among them whose id index may be damaged.
        self.damaged_nodes = set()
        self._nodes_with_lost_ids = set()
        #: The nodes on which damage may have destroyed the record of an ack or a cancellation.
        self.nodes_with_lost_outcomes = set()
        #: (batch, index, destination node) for each message that an incident has listed.
        self._listed_in_incidents = set()
        #: By machine, store incarnation and incident: the number of lost messages that it cannot identify.
        self._unlisted_counts = {}

    def record_put(self, origin, batch_id, options: list[MessageOptions], bodies):
        """Record a put that is about to be sent, and return its `SentBatch`."""
        sent_batch = SentBatch(
            id=batch_id,
            number=len(self.sent_batches),
            origin=origin,
            put_at=self._scheduler.now,
            options=options,
            bodies=bodies,
        )
        targets = [message.target for message in (options if sent_batch.is_mixed else options[:1])]
        self._scheduler.log_event(
            origin, "receives a put of batch", sent_batch.number, "of", len(bodies), "for", *targets
        )
        self.sent_batches[batch_id] = sent_batch
        return sent_batch

    def record_put_reply(self, machine: Machine, sent_batch: SentBatch, *, accepted, rejected_mask=0):
        """Record the reply to the put of `sent_batch`."""
        self._scheduler.log_event(machine.label, "accepts" if accepted else "rejects", "batch", sent_batch.number)
        if rejected_mask:
            self._scheduler.log_event(machine.label, "rejects its messages", list(bitmap.to_indexes(rejected_mask)))
        sent_batch.accepted, sent_batch.rejected_mask = accepted, rejected_mask
        if accepted:
            machine.committed.accept_times.setdefault(sent_batch.id, self._scheduler.now)

    def record_repeat(self, sent_batch: SentBatch, batch_id):
        """From now on, a message of `batch_id` counts as the message of `sent_batch` that has the same dedupe key."""
        self._scheduler.log_event(sent_batch.origin, "receives the dedupe keys of batch", sent_batch.number, "again")
        self._original_batches[batch_id], sent_batch.is_repeated = sent_batch, True

    def record_accepted_repeat(self, machine: Machine, sent_batch: SentBatch, duplicate_count):
        self._scheduler.log_event(machine.label, "finds", duplicate_count, "duplicates of batch", sent_batch.number)
        may_have_lost_ids = machine.name in self._nodes_with_lost_ids
        if (
            duplicate_count < len(sent_batch.bodies)
            and sent_batch.id in machine.committed.accept_times
            and not may_have_lost_ids
        ):
            raise Violation(f"{machine.label} has lost the dedupe key of {sent_batch.describe_message(0)}")
        machine.committed.accept_times.setdefault(sent_batch.id, self._scheduler.now)

    def get_original(self, batch_id):
        """Return the record of `batch_id`, or of the batch whose dedupe keys it repeats."""
        return self._original_batches.get(batch_id) or self.sent_batches[batch_id]

    @property
    def has_lost_state(self):
        """Whether a rewind or damage may have removed what a node had committed."""
        return bool(self._rewinds or self.damaged_nodes)

    def record_cancellation(self, sent_batch: SentBatch, index):
        """Record that the origin has reported that no copy of the message was ever sent."""
        self._cancelled_messages.add((sent_batch.id, index))

    def record_rewind(self, node, *, emptied):
        """Record that `node` was restored from a backup, or reinstalled if `emptied`."""
        self._scheduler.log_event(node, "is reinstalled" if emptied else "is restored")
        self._rewinds.append(node)
        self._rewound_at[node] = self._scheduler.now
        if emptied:
            self._reinstalled_nodes.add(node)

    def record_resend(self, node):
        """Record that an operator has requested a replay from `node`, or changed its routes."""
        self._replayed_at[node] = self._scheduler.now

    def check_expiry(self, machine: Machine, batch_id, mask):
        """Check that the messages `mask` of `batch_id` have not expired early, which no clock fault permits."""
        sent_batch = self.sent_batches.get(batch_id)
        if sent_batch is None:
            return
        age, indexes = self._scheduler.now - sent_batch.put_at, bitmap.to_indexes(mask)
        self._scheduler.log_event(machine.label, "expires batch", sent_batch.number, list(indexes))
        for index in indexes:
            expiry = sent_batch.options[index].expiry
            if expiry is None or age < expiry - ROUNDING_ERROR:
                raise Violation(
                    f"{sent_batch.describe_message(index)} expired on {machine.label} at age={age:g}, {expiry=}"
                )

    def check_lease(self, machine: Machine, entry: Entry, mask):
        """Check that no message is leased after its expiry, counting only the time that it has spent on this node."""
        sent_batch = self.sent_batches.get(entry.envelope.id)
        if sent_batch is None:
            return
        age = machine.broker.store.clock.get_age_seconds(entry.stored_at)
        for index in bitmap.to_indexes(mask):
            expiry = sent_batch.options[index].expiry
            if expiry is not None and age > expiry + ROUNDING_ERROR:
                raise Violation(
                    f"{sent_batch.describe_message(index)} was leased on {machine.label} at {age=:g}, {expiry=}"
                )

    def check_dead_letter(self, machine: Machine, entry: Entry, reason):
        """Only damaged content, or a replay that its destination can no longer check, may go to DEAD."""
        if reason != POSSIBLE_DUPLICATE_TEXT and machine.name in self.damaged_nodes:
            return
        sent_batch = self.get_original(entry.envelope.id)
        self._scheduler.log_event(machine.label, "dead-letters batch", sent_batch.number)
        if reason != POSSIBLE_DUPLICATE_TEXT or not self._may_have_lost_id(sent_batch, machine.name, entry.is_replayed):
            raise Violation(f"{sent_batch.describe_message(0)} was dead-lettered on {machine.label}: {reason}")

    def record_damage(self, node, *, may_lose_ids):
        self.damaged_nodes.add(node)
        if may_lose_ids:
            self._nodes_with_lost_ids.add(node)

    def record_incidents(self, machine: Machine):
        """Record the messages that the node reports as lost.

        It removes one from its incident once a peer resends it.
        """
        incidents = machine.broker.store.incidents.by_number.values()
        if machine.committed.is_incident_expected and not any(
            incident.kind == "journal_damage" for incident in incidents
        ):
            raise Violation(f"{machine.label} does not report its lost commit")
        machine.committed.is_incident_expected = False
        for incident in incidents:
            listed_messages = [
                (self.get_original(lost_batch.batch_id).id, index, lost_batch.destination.node)
                for lost_batch in incident.messages
                for index in bitmap.to_indexes(bitmap.unpack(lost_batch.packed_mask))
            ]
            if (listed_messages or incident.count) and not self.damaged_nodes:
                raise Violation(f"{machine.label} reports a loss, and no damage can have caused one: {incident}")
            self._listed_in_incidents.update(listed_messages)
            self._unlisted_counts[machine.label, machine.incarnation, incident.number] = max(
                incident.count - len(listed_messages), 0
            )

    def record_gaps(self, machine: Machine):
        """Record the gaps that the node reports. A gap is a violation unless a node was rewound."""
        for queue in machine.broker.queues.transmission_queues.values():
            for key, subqueue in queue.send_subqueues.items():
                gap = subqueue.send_state.gap
                if gap:
                    if not self._rewound_at:
                        raise Violation(f"{machine.label} reports a gap, but no node was restored")
                    # A gap does not cover what history still holds.
                    self.gap_counts[machine.label, machine.incarnation, key] = min(
                        gap.count, subqueue.send_state.trimmed.seq
                    )

    def check_duplicates(self, machine: Machine):
        """Check that the node has received no duplicate, unless a fault permits one.

        Positions alone must prevent duplicates after a crash, since ids expire from the index and intermediate nodes
        check none.
        """
        is_expected = self.damaged_nodes or self._rewound_at or self._replayed_at or self._original_batches
        if machine.broker.queues.counters.duplicates and not is_expected:
            raise Violation(f"{machine.label} received a duplicate, but no node was restored")

    def record_delivery(self, machine: Machine, delivery: Delivery):
        """Record a delivery, and check its destination, content, class, source, priority, uniqueness and order."""
        node, sent_batch = machine.name, self.get_original(delivery.envelope.id)
        bodies = segment.decode(delivery.segment, delivery.envelope.count).bodies
        indexes = bitmap.to_indexes(bitmap.unpack(delivery.members))
        delivery_counts = self.delivery_counts.setdefault(node, Counter())
        self._scheduler.log_event(
            node, "delivers batch", sent_batch.number, list(indexes), "replayed" * delivery.replayed
        )
        for index, body in enumerate(bodies):
            if body and node not in sent_batch.options[index].destinations:
                raise Violation(f"the body of {sent_batch.describe_message(index)} reached {node}, not a destination")
        for index in indexes:
            message, (target, destinations, *_) = (sent_batch.id, index), sent_batch.options[index]
            if destinations.get(node) != (delivery.queue, node):
                raise Violation(f"{sent_batch.describe_message(index)} was misrouted to {delivery.queue}@{node}")
            part = delivery.envelope.get_part(index)
            actual_fields = part.message_class, part.source, delivery.priority
            if actual_fields != (target.message_class, target.source, target.priority_or_default):
                raise Violation(
                    f"{sent_batch.describe_message(index)} was delivered with class, source and priority "
                    f"{actual_fields}"
                )
            if bodies[index] + b"".join(delivery.large) != sent_batch.bodies[index]:
                raise Violation(f"{sent_batch.describe_message(index)} was delivered with a corrupt body")
            is_reported_lost = node in self.nodes_with_lost_outcomes and (*message, node) in self._listed_in_incidents
            if message in machine.committed.ack_times and not (is_reported_lost and delivery.replayed):
                raise Violation(
                    f"{sent_batch.describe_message(index)} was redelivered on {node} after its ack was committed"
                )
            if sent_batch.options[index].is_scheduled:
                self._check_schedule(sent_batch, index, node)
            elif message not in delivery_counts:
                self._check_order(sent_batch, index, node)
            delivery_counts[message] += 1
            if delivery.replayed:
                self.replayed_deliveries.add((*message, node))

    def check_deliveries(self, machines: dict[str, Machine], trace):
        """Check that no message was lost or reordered. Call it after all queues have drained.

        `trace(sent_batch, index)` returns the origin's record of each copy, by node.
        """
        unexplained_losses = {}
        for node, machine in machines.items():
            self._dead_letters.update(
                (self.get_original(batch_id).id, index, node) for batch_id, index in machine.list_dead_letters()
            )
        for sent_batch in self.sent_batches.values():
            for index, options in enumerate(sent_batch.options):
                for node, address in options.destinations.items():
                    if self._is_lost(sent_batch, index, machines[sent_batch.origin], machines[node], trace):
                        stream = address, options.priority
                        unexplained_losses.setdefault(stream, []).append(sent_batch.describe_message(index))
        for (address, priority), lost_descriptions in unexplained_losses.items():
            reported_count = self._count_gap_messages(address, priority) + sum(self._unlisted_counts.values())
            # After a third rewind, a sender may mistake a position from an unknown incarnation for its own.
            if len(lost_descriptions) > reported_count and not (reported_count and len(self._rewinds) > 2):
                raise Violation(
                    f"{len(lost_descriptions)} messages for {address} were lost, but {reported_count} reported: "
                    f"{lost_descriptions[0]}"
                )
        for sent_batch, index, node in self._reordered_messages:
            options = sent_batch.options[index]
            # A hop that loses a commit from the middle of its journal reports a count, and cannot list the ids.
            is_reported_resend = (sent_batch.id, index, node) in self.replayed_deliveries and any(
                self._unlisted_counts.values()
            )
            if not (is_reported_resend or self._count_gap_messages(options.destinations[node], options.priority)):
                raise Violation(f"{sent_batch.describe_message(index)} was delivered out of order on {node}")

    def _is_lost(self, sent_batch: SentBatch, index, origin: Machine, destination: Machine, trace):
        message, node, expiry = (sent_batch.id, index), destination.name, sent_batch.options[index].expiry
        route = self._config_options.get_route(sent_batch.origin, node)
        was_delivered, has_no_rewind = (
            message in self.delivery_counts.get(node, ()),
            not self._was_rewound(sent_batch, route),
        )
        if sent_batch.accepted is None:
            raise Violation(f"the put of {sent_batch.describe_message(index)} received no reply")
        if not sent_batch.accepted or sent_batch.rejected_mask >> index & 1:
            # A put that is resent to a restored node may have been stored by the lost incarnation.
            if was_delivered and not self._was_rewound(sent_batch, [sent_batch.origin]):
                raise Violation(f"{sent_batch.describe_message(index)} was rejected, but delivered")
            return False
        copy = (
            trace(sent_batch, index).get(node)
            if index in sent_batch.cancel_requested_indexes or (expiry and was_delivered)
            else None
        )
        status = copy.status if copy and has_no_rewind else None
        # After damage on its route, a delivered message may be resent, and an operator can cancel that second copy.
        may_have_second_copy = not self.damaged_nodes.isdisjoint(route)
        was_never_sent = has_no_rewind and not may_have_second_copy and message in self._cancelled_messages
        if copy and copy.status is Status.CANCELLED and (has_no_rewind or self._can_origin_detect_arrival(sent_batch)):
            was_resent = may_have_second_copy or self._was_resent(sent_batch, route)
            was_never_sent |= not (was_resent and MAY_HAVE_ARRIVED_SUFFIX in copy.reason)
        if was_delivered and was_never_sent:
            raise Violation(f"{sent_batch.describe_message(index)} has status cancelled, but was delivered on {node}")
        if message in destination.committed.acked_messages or sent_batch.id not in origin.committed.accept_times:
            return False
        if (*message, node) in self._dead_letters or (*message, node) in self._listed_in_incidents:
            return False
        if index in sent_batch.cancel_requested_indexes and status in (None, Status.CANCELLED):
            return False
        if message in self._cancelled_messages and sent_batch.origin in self.nodes_with_lost_outcomes:
            return False
        if expiry and self._scheduler.now - sent_batch.put_at >= expiry:
            return False
        # A sender skips the messages that receipts show as processed when it resends to a reinstalled node.
        return not (
            was_delivered and self._reinstalled_nodes.intersection(route[1:]) and self._was_rewound(sent_batch, [node])
        )

    def _check_schedule(self, sent_batch: SentBatch, index, node):
        """Check that a message is not early. Only a wall clock that is ahead may advance a delivery time."""
        options = sent_batch.options[index]
        if options.delay is None:
            due_at = options.deliver_at - max(machine.clocks.max_skew for machine in self._list_machines())
        else:
            due_at = sent_batch.put_at + options.delay
        if self._scheduler.now < due_at - ROUNDING_ERROR:
            raise Violation(
                f"{sent_batch.describe_message(index)} was delivered on {node} {due_at - self._scheduler.now:g}s early"
            )

    def _check_order(self, sent_batch: SentBatch, index, node):
        options = sent_batch.options[index]
        stream = sent_batch.origin, options.destinations[node], options.priority
        if self._last_delivered_by_stream.get(stream, (-1, 0)) < (sent_batch.number, index):
            self._last_delivered_by_stream[stream] = sent_batch.number, index
        elif (sent_batch.id, index, node) in self._listed_in_incidents:
            return
        elif not self._was_rewound(sent_batch, self._config_options.get_route(sent_batch.origin, node)):
            raise Violation(f"{sent_batch.describe_message(index)} was delivered out of order on {node}")
        elif not self._was_rewound(sent_batch, [sent_batch.origin]) and not options.expiry:
            # Only a restored node on the route can deliver it now, and a gap must have covered it.
            self._reordered_messages.append((sent_batch, index, node))

    def _may_have_lost_id(self, sent_batch: SentBatch, node, is_marked_replayed):
        """Return whether `sent_batch` was resent after its id could have left the index of `node`."""
        route = self._config_options.get_route(sent_batch.origin, node)
        # A clone can move a peer's position back at any time, after which the original resends.
        was_resent = self._was_resent(sent_batch, route) or any(clone.name in route for clone in self._clones)
        # A sender marks all that it had offered before it learned of a rewind, including later puts.
        was_resent = was_resent or (is_marked_replayed and bool(self._rewinds or self.damaged_nodes))
        # A replay is pending until its first confirmation is committed, so after a crash it can cover later puts.
        was_resent = was_resent or (is_marked_replayed and not self._replayed_at.keys().isdisjoint(route))
        # The runs of a batch share its stamp, so one that arrives over `history` after another looks like a resend.
        was_resent = was_resent or (sent_batch.is_mixed and any(name in route[1:] for name in self._run_receivers))
        is_old = self._scheduler.now - sent_batch.put_at >= self._config_options.history
        return was_resent and (is_old or node in self._nodes_with_lost_ids)

    def _was_resent(self, sent_batch: SentBatch, route):
        return self._was_rewound(sent_batch, route) or any(
            self._replayed_at.get(node, -1) >= sent_batch.put_at for node in route
        )

    def _can_origin_detect_arrival(self, sent_batch: SentBatch):
        """Return whether the origin can know if `sent_batch` arrived. A second rewind may erase the peer's evidence."""
        return self._rewinds in ([], [sent_batch.origin])

    def _was_rewound(self, sent_batch: SentBatch, nodes):
        return any(self._rewound_at.get(node, -1) >= sent_batch.put_at for node in nodes)

    def _count_gap_messages(self, address, priority):
        """Return the number of messages that gaps report for `address` and `priority`."""
        expected_key = *address, priority
        return sum(
            count
            for (_, _, key), count in self.gap_counts.items()
            if (key.queue, key.node, key.priority) == expected_key
        )
