"""The registry of a node's queues. It creates them, and maps each address to the subqueue that takes its messages."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from qmgr.api.address import DEAD, Address
from qmgr.api.reports import Problem
from qmgr.config import Node, Queue
from qmgr.config.names import normalize_nfc
from qmgr.errors import NoSpace
from qmgr.queues.compaction import BlobCompactor
from qmgr.queues.context import HistoryUsage, QueueContext, Wakeups
from qmgr.queues.copies import enqueue_copy, iter_waiting_entries
from qmgr.queues.counters import Counters
from qmgr.queues.dead_letters import DeadLetterWriter
from qmgr.queues.local import LocalQueue
from qmgr.queues.message_log import MessageLog, RateLimitedLog
from qmgr.queues.outcomes import OutcomeRecorder
from qmgr.queues.scheduler import Scheduler
from qmgr.queues.sizing import estimate_change_size
from qmgr.queues.supersede_requests import SupersedeRequests
from qmgr.queues.transmission import TransmissionQueue, get_subqueue_key
from qmgr.routing import Topology
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.store import Store
from qmgr.store.subqueues import UNUSED_QUEUE, Subqueue
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.timers import Timers


class EntrySelection(NamedTuple):
    """A selection of the messages of one entry: its subqueue, the entry, and a mask."""

    subqueue: Subqueue
    entry: Entry
    mask: int


class QueueRegistry:
    """The local queues and transmission queues of one node."""

    def __init__(
        self,
        store: Store,
        timers: Timers,
        topology: Topology,
        *,
        log: RateLimitedLog,
        origin_guards: Mapping[str, Callable[[str], str | None]],
    ) -> None:
        """Load the queues in `store`, and create those that `topology` configures for this node.

        `origin_guards` has a function for each reserved queue that peers may send to, which returns why it rejects
        messages from an origin, or None. The mapping is read at each admission, so its owner may add to it later.
        """
        self.store = store
        self.timers = timers
        self.topology = topology
        self.node = topology.node
        self.origin_guards = origin_guards
        self.counters = Counters()
        self.wakeups = Wakeups()
        self.supersede_requests = SupersedeRequests()
        self.outcomes = OutcomeRecorder(store, timers, router=self)
        self.message_log = MessageLog(log)
        self.dead_letters = DeadLetterWriter(store, self, self.outcomes, self.counters, self.message_log)
        self._context = QueueContext(
            node=self.node,
            store=store,
            timers=timers,
            counters=self.counters,
            outcomes=self.outcomes,
            dead_letters=self.dead_letters,
            log=self.message_log,
            wakeups=self.wakeups,
            history=HistoryUsage(),
            supersede_requests=self.supersede_requests,
        )
        self.scheduler = Scheduler(store, timers, self.get_local_queue)
        self._compactor = BlobCompactor(store, timers)
        #: The local queues by name, and the transmission queues by peer.
        self.local_queues: dict[str, LocalQueue] = {}
        self.transmission_queues: dict[str, TransmissionQueue] = {}
        #: The names of the local queues that clients have declared, as they gave them. They may contain "@".
        self.declared_names: set[str] = set()
        #: Send subqueues that must send nothing, since their entries are being rerouted.
        self.suspended_subqueues: set[Subqueue] = set()
        self._route_cache: dict[tuple[Address, int], tuple[TransmissionQueue, SubqueueKey, Subqueue]] = {}
        #: By destination and priority: the peer whose subqueue takes new messages instead of the next hop's.
        self._diversions: dict[tuple[Address, int], str] = {}
        for subqueue in store.subqueues.by_number.values():
            if subqueue.state.kind is SubqueueKind.SEND:
                self.get_transmission_queue(subqueue.state.queue).register_subqueue(subqueue)
            elif subqueue.state.queue != UNUSED_QUEUE or subqueue.state.depth:
                self.get_local_queue(subqueue.state.queue).register_subqueue(subqueue)
        self.apply_topology(topology)

    @property
    def config(self) -> Node:
        """The active config of this node."""
        return self.topology.network.nodes[self.node]

    @property
    def history_bytes(self) -> int:
        """The total size of the history of all send subqueues."""
        return self._context.history.size_bytes

    def apply_topology(self, topology: Topology) -> None:
        """Make `topology` active. A queue that it no longer configures stays, with the default settings."""
        self.topology = topology
        self._route_cache.clear()
        self.store.capacity.set_max_bytes(self.config.max_bytes)
        self.store.capacity.measure_usage()
        for name, queue in self.local_queues.items():
            queue.apply_settings(self._get_queue_settings(name))
        for name in self.config.queues:
            self.get_local_queue(name).wake_consumers()

    def get_local_queue(self, name: str) -> LocalQueue:
        """Return the local queue `name`, and create it if necessary."""
        queue = self.local_queues.get(name)
        if queue is None:
            queue = LocalQueue(self._context, name, self._get_queue_settings(name), self._compactor)
            self.local_queues[name] = queue
        return queue

    def remove_local_queue(self, queue: LocalQueue) -> None:
        """Remove a deleted queue that holds no message."""
        queue.release_storage()
        del self.local_queues[queue.name]

    def resolve_target(self, target: str) -> Address:
        """As `Topology.resolve_target`, and `target` may also name a declared queue."""
        if self.declared_names:
            for name in target, target.removesuffix(f"@{self.node}"):
                if name in self.declared_names:
                    return Address(name, self.node)
        return self.topology.resolve_target(target)

    def is_network_name(self, name: str) -> bool:
        """Return whether `name` is a queue or an alias in this node's config, or ends in "@" and a node's name."""
        name = normalize_nfc(name)
        _, separator, node = name.rpartition("@")
        if separator:
            return node in self.topology.network.nodes
        return name in self.config.queues or name in self.config.aliases

    def get_transmission_queue(self, peer: str) -> TransmissionQueue:
        """Return the transmission queue to `peer`, and create it if necessary."""
        queue = self.transmission_queues.get(peer)
        if queue is None:
            queue = TransmissionQueue(self._context, peer, self._find_next_hop, self.suspended_subqueues)
            self.transmission_queues[peer] = queue
        return queue

    def get_target_queue(self, address: Address) -> LocalQueue | TransmissionQueue:
        """Return the queue on this node that takes messages for `address`, which must be reachable."""
        if address.node == self.node:
            return self.get_local_queue(address.queue)
        peer = self.topology.get_next_hop(address.node)
        assert peer, f"no route to {address}"
        return self.get_transmission_queue(peer)

    def get_target_subqueue(self, address: Address, priority: int) -> Subqueue:
        """Return the subqueue to append to, and wake its consumers or its channel. `address` must be reachable."""
        route = self._route_cache.get((address, priority))
        if route is None:
            diverted_peer = self._diversions.get((address, priority))
            queue = self.get_target_queue(address) if diverted_peer is None else self.transmission_queues[diverted_peer]
            if isinstance(queue, LocalQueue):
                queue.wake_consumers()
                return queue.get_subqueue(SubqueueKind.FRESH, priority)
            key = SubqueueKey(address.queue, address.node, priority)
            route = self._route_cache[address, priority] = queue, key, queue.get_subqueue(key)
        transmission_queue, key, subqueue = route
        transmission_queue.wake_subqueue(key)
        return subqueue

    def divert_appends(self, address: Address, priority: int, peer: str | None) -> None:
        """Route new messages for `address` and `priority` to `peer`, overriding the next hop. None resets it."""
        self._route_cache.pop((address, priority), None)
        if peer is None:
            del self._diversions[address, priority]
        else:
            self._diversions[address, priority] = peer

    def wake_send_subqueue(self, subqueue: Subqueue) -> None:
        """Schedule the channel to read this send subqueue again."""
        self.transmission_queues[subqueue.state.queue].wake_subqueue(get_subqueue_key(subqueue))

    def suspend_send_subqueue(self, subqueue: Subqueue) -> None:
        """Stop this send subqueue from sending. It still takes new messages."""
        self.suspended_subqueues.add(subqueue)

    def resume_send_subqueue(self, subqueue: Subqueue) -> None:
        """Let this send subqueue send again, if it is suspended."""
        if subqueue in self.suspended_subqueues:
            self.suspended_subqueues.remove(subqueue)
            self.wake_send_subqueue(subqueue)

    def get_destination(self, subqueue: Subqueue) -> Address:
        """Return the final destination of the messages in `subqueue`."""
        return subqueue.state.get_destination(self.node)

    def require_change_space(self, size_bytes: int) -> None:
        """Raise `NoSpace` unless a state change that adds `size_bytes` fits."""
        cause = self.store.capacity.get_change_rejection_reason(size_bytes)
        if cause:
            raise NoSpace(
                f"{self.node} cannot store the messages' new state: {cause}. They keep their previous state. "
                "Acknowledge or delete messages, or add space, then try again."
            )

    def require_move_space(self, selection: EntrySelection, reason_text: str, *, is_move: bool = False) -> None:
        """Raise `NoSpace` unless `selection` can change subqueue, or queue if `is_move`, with this `reason_text`."""
        self.require_change_space(estimate_change_size(selection.entry, selection.mask, reason_text, is_move=is_move))

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each send subqueue that is blocked because a dead letter does not fit."""
        for queue in self.transmission_queues.values():
            for key, cause in queue.blocked_subqueues.items():
                yield Problem(
                    "space",
                    f"Messages for {Address(key.queue, key.node)} are blocked by a message that cannot be sent and "
                    f"cannot be moved to {DEAD}: {cause}. Delete messages, or add space.",
                )

    def copy_messages(self, entry: Entry, mask: int, subqueue: Subqueue) -> None:
        """Append a copy of the messages `mask` of `entry` to `subqueue`, without their delivery state."""
        for placement in self.scheduler.place_messages(entry, mask, (subqueue,)):
            enqueue_copy(self.store, placement.entry, placement.mask, placement.subqueues[0])

    def find_entries(self, batch_id: bytes) -> Iterator[EntrySelection]:
        """Yield each entry with messages of the batch that are not yet sent or settled."""
        return map(EntrySelection._make, iter_waiting_entries(self.store, batch_id))

    def _get_queue_settings(self, name: str) -> Queue:
        return self.config.queues.get(name) or Queue()

    def _find_next_hop(self, node: str) -> str | None:
        return self.topology.get_next_hop(node)
