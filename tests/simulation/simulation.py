"""A simulated network of machines, with their clients and the delivery checker."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from qmgr.api import ids
from qmgr.api.address import DEAD, Address
from qmgr.api.messaging import Target
from qmgr.api.operating import Trace
from qmgr.config.model import Network
from qmgr.queues.local import WAITING_KINDS
from qmgr.store.clock import CONFIRMATION_TIMEOUT
from qmgr.store.records import SubqueueKind
from tests.simulation import configs
from tests.simulation.clients import Client, Consumer, ErrorReply, Producer
from tests.simulation.delivery_checker import DeliveryChecker, MessageOptions
from tests.simulation.machine import Machine
from tests.simulation.network import SimulatedNetwork
from tests.simulation.scheduler import Scheduler, Violation

#: In seconds: long enough to detect a dead connection, and for an idle channel to reconnect to its peer.
QUIET_PERIOD = 4 * configs.DISCONNECT_AFTER + 1
#: In seconds. It includes the time for which a node may withhold messages while its clock is not confirmed.
WAIT_TIMEOUT = 300.0 + CONFIRMATION_TIMEOUT / 1000


def create_temporary_directory():
    """Create a temporary directory, on tmpfs if there is one, so that fsync is free."""
    return Path(tempfile.mkdtemp(prefix="qmgr-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None))


class Simulation:
    """A context manager that starts the nodes on entry and removes their stores on exit.

    `latency` is the one-way delay in seconds, and `rate` the bandwidth in bytes per second. The nodes in
    `run_receivers` say in their binds that they accept no mixed batches, as release 0.1.0 does.
    """

    def __init__(self, config_options, scheduler=None, latency=0.01, rate=1e7, run_receivers=""):
        self.run_receivers = run_receivers
        self.config_options = config_options
        self.config: Network = configs.create_config(config_options)
        self.scheduler = scheduler or Scheduler(0)
        self.network = SimulatedNetwork(self.scheduler, latency, rate)
        self.clones = []
        self.checker = DeliveryChecker(
            self.scheduler, config_options, self.clones, lambda: self.machines.values(), run_receivers
        )
        self.root = create_temporary_directory()
        self.machines: dict[str, Machine] = {name: self._create_machine(name) for name in self.config.nodes}
        self.producers = {name: Producer(self, machine) for name, machine in self.machines.items()}
        self.operators = {name: Client(self, machine) for name, machine in self.machines.items()}
        self.consumers = [
            Consumer(self, machine, queue)
            for name, machine in self.machines.items()
            for queue in (configs.get_inbox_name(name), configs.SMALL)
        ]

    def __enter__(self):
        for machine in self.machines.values():
            self.network.listen(machine)
            machine.boot()
        return self

    def __exit__(self, *error):
        for machine in (*self.machines.values(), *self.clones):
            if machine.broker:
                machine.broker.store.close()
        shutil.rmtree(self.root)

    def boot(self, machine: Machine):
        """Boot `machine`, unless it is a clone that has been removed."""
        if machine in self.clones or self.machines[machine.name] is machine:
            machine.boot()

    def put(self, origin, destination, sizes=(20,), *, queue=None, upload=False, with_dedupe_keys=False, **options):
        """Put a batch with a body for each of `sizes`, and return its record. `options` are passed to `Target`."""
        messages = [self.create_put_options(destination, queue, **options)] * len(sizes)
        return self.producers[origin].put(messages, sizes, upload=upload, with_dedupe_keys=with_dedupe_keys)

    def publish(self, sizes, *, with_dedupe_keys=False, **options):
        """Publish a batch from A to every other node, and return its record."""
        messages = [self.create_publish_options("news", "atA", **options)] * len(sizes)
        return self.producers["A"].put(messages, sizes, with_dedupe_keys=with_dedupe_keys)

    def create_put_options(self, destination, queue=None, **options):
        """Return the options of a message for `queue`, by default the inbox, on the node `destination`."""
        address = Address(queue or configs.get_inbox_name(destination), destination)
        return MessageOptions(Target(str(address), **options), {destination: address})

    def create_publish_options(self, message_class, source, **options):
        """Return the options of a message that is published on A: "news" goes to every other node, "price" to B."""
        nodes = [name for name in self.machines if name != "A"] if message_class == "news" else ["B"]
        destinations = {name: Address(configs.get_inbox_name(name), name) for name in nodes}
        return MessageOptions(Target(None, message_class, source, **options), destinations)

    def clone(self, name, backup):
        """Start a second node `name` from `backup`. It can connect to its peers, which connect only to the original."""
        clone = Machine(self, name, f"{name}{len(self.scheduler.trace)}")
        clone.restore(backup)
        self.clones.append(clone)
        clone.boot()
        return clone

    def remove_clone(self, clone):
        if clone in self.clones:
            clone.restore(clone.back_up())
            self.clones.remove(clone)

    def run_until(self, condition, description, step=0.25, timeout=WAIT_TIMEOUT):
        """Run in steps of `step` seconds until `condition()` is true. Raises `Violation` after `timeout`."""
        deadline = self.scheduler.now + timeout
        while not condition():
            if self.scheduler.now > deadline:
                raise Violation(
                    f"timed out after {timeout:g}s waiting for {description}: {self._format_channel_states()}"
                )
            self.scheduler.run_for(step)

    def drain(self):
        """Run for `QUIET_PERIOD`, and then until no message waits on any node."""
        batches = self.checker.sent_batches.values()
        if any(options.deliver_at for sent_batch in batches for options in sent_batch.options):
            # A wall clock that is years behind would hold these messages.
            for machine in self.machines.values():
                if machine.clocks.skew < 0:
                    machine.clocks.synchronize()
        self.scheduler.run_for(QUIET_PERIOD)
        self.run_until(self._is_drained, "the queues to drain")

    def check_guarantees(self):
        """Check the delivery guarantees and verify every store. Call `drain` first."""
        self.checker.check_deliveries(self.machines, cache(self._trace_copies))
        for machine in self.machines.values():
            self.checker.check_duplicates(machine)
            machine.verify_store()

    def _create_machine(self, name):
        return Machine(self, name, name)

    def _trace_copies(self, sent_batch, index):
        reply = self.operators[sent_batch.origin].call(Trace(ids.format_message_id(sent_batch.id, index)))
        return {} if isinstance(reply, ErrorReply) else {copy.node: copy for trace in reply for copy in trace.copies}

    def _is_drained(self):
        for machine in self.machines.values():
            queues = machine.broker.queues
            if any(
                queue.count_messages(*WAITING_KINDS, SubqueueKind.SCHEDULED)
                for queue in queues.local_queues.values()
                if queue.name != DEAD
            ):
                return False
            for queue in queues.transmission_queues.values():
                peer_lag_flags = (
                    subqueue.peer_seq < subqueue.send_state.confirmed.seq
                    for subqueue in queue.send_subqueues.values()
                    if subqueue.peer_seq is not None
                )
                if queue.has_work() or any(peer_lag_flags):
                    return False
        return True

    def _format_channel_states(self):
        brokers = [machine.broker for machine in self.machines.values() if machine.broker]
        channels = [
            (broker.name, channel) for broker in brokers for channel in broker.channels.initiator.channels.values()
        ]
        return "; ".join(
            f"{channel.spec.name} on {node} is {channel.state} ({channel.reason})" for node, channel in channels
        )
