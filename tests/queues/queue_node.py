"""The queues of one node on a real store, with no broker, on a clock that only the test advances."""

from random import Random

from xxhash import xxh3_64_digest

from qmgr import config
from qmgr.api import ids, segment
from qmgr.api.messaging import Settlement, Verdict
from qmgr.queues.enqueue import create_entry, enqueue, write_blob
from qmgr.queues.registry import QueueRegistry
from qmgr.routing import Topology
from qmgr.store.environment import Environment
from qmgr.store.store import Store
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope
from qmgr_channels.timers import Timers

CONFIG_TEXT = """insecure = true
[nodes.SHOP]
queues = { PRICES = {} }
[nodes.HQ]
address = "127.0.0.1:1"
queues = { ORDERS = { max_attempts = 2 } }
"""
DEFAULT_PRIORITY = 4
LEASE_SECONDS = 30


class QueueNode:
    """The node HQ, with the local queue ORDERS and the peer SHOP."""

    def __init__(self, directory):
        self._network = config.parse_network(CONFIG_TEXT, directory / "qmgr.toml")
        self._now = 1000.0
        self._environment = Environment(lambda: self._now, lambda: 1.8e9 + self._now, Random(0))
        self.log_events = []
        self._open_store()

    def _open_store(self):
        self.store = Store(self._network.nodes["HQ"].data, "HQ", self._environment)
        self._timers = Timers(lambda: self._now)
        topology = Topology(self._network, "HQ")
        self.queues = QueueRegistry(self.store, self._timers, topology, log=self._record_log_event, origin_guards={})
        self.orders = self.queues.get_local_queue("ORDERS")

    def _record_log_event(self, event, subject, **fields):
        self.log_events.append((event, fields["count"]))

    def restart(self):
        """Commit, and open the store again. Leases and the dispatcher's state are lost."""
        self.store.commit()
        self.store.close()
        self._open_store()

    def advance_time(self, seconds):
        self._now += seconds
        self._timers.run_due_timers()

    def create_batch(self, bodies, keys=None, ttl_seconds=None):
        """Store a blob with one message for each string in `bodies`, and return its entry."""
        content = segment.Segment([body.encode() for body in bodies], keys=keys).encode()
        batch_id = ids.build_batch_id(self.store.clock.get_wall_time(), self.store.create_tag())
        envelope = Envelope(
            batch_id, len(bodies), "HQ", xxh3_64_digest(content), len(content), has_ordering_keys=bool(keys)
        )
        return create_entry(self.store, envelope, write_blob(self.store, [content]), ttl_seconds=ttl_seconds)

    def put_batch(self, bodies, *, target="ORDERS", priority=DEFAULT_PRIORITY, keys=None, ttl_seconds=None):
        """Enqueue one batch, and return its stored entry."""
        entry = self.create_batch(bodies, keys, ttl_seconds)
        subqueue = self.queues.get_target_subqueue(self.queues.topology.resolve_target(target), priority)
        return enqueue(self.store, entry, entry.live_mask, [subqueue], self.store.index.create_record(entry.envelope))

    def get_deliveries(
        self, max_count=100, *, owner="consumer", is_prefetch=False, skip_suspects=False, max_successors=0
    ):
        result = self.orders.dispatcher.select_messages(
            max_count, is_prefetch=is_prefetch, skip_suspects=skip_suspects, max_successors=max_successors
        )
        return [self.orders.leases.grant_lease(candidate, owner, LEASE_SECONDS) for candidate in result.candidates]

    def settle_delivery(self, delivery, verdict=Verdict.ACK, *, mask=None, delay_seconds=0.0):
        """Settle the messages `mask`, by default all, and return the mask of those that were lost."""
        packed_mask = delivery.members if mask is None else bitmap.pack(mask)
        settlement = Settlement("ORDERS", delivery.lease, delivery.envelope.id, packed_mask, verdict, delay_seconds)
        return self.orders.leases.apply_settlement(settlement)

    def list_outcomes(self, entry):
        """Return the mask, status and reason code of each outcome of the entry's batch."""
        outcomes = self.store.index.list_outcomes(entry.envelope.id)
        return [(bitmap.unpack(outcome.packed_mask), outcome.status, outcome.reason_code) for outcome in outcomes]


def list_bodies(deliveries):
    """Return the bodies of the delivered messages as strings, in order."""
    bodies = []
    for delivery in deliveries:
        batch_bodies = segment.decode(delivery.segment, delivery.envelope.count).bodies
        bodies += [batch_bodies[index].decode() for index in bitmap.to_indexes(bitmap.unpack(delivery.members))]
    return bodies
