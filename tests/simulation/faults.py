"""The injected faults. Each fault is a method of `Faults`, and a temporary one schedules its own end."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from qmgr.api import ids
from qmgr.api.operating import ChangeMessages, ReplayChannels, StartChannels, StopChannels
from qmgr.store.errors import ReopenRequired
from tests.simulation import damage
from tests.simulation.clients import ErrorReply
from tests.simulation.configs import LONG_HISTORY
from tests.simulation.machine import Machine
from tests.simulation.simulation import Simulation

YEAR = 365 * 86400.0
#: The values of `Disk.max_delay` on a healthy disk.
COMMIT_DELAYS = (0.0, 0.0, 0.005, 0.05)

#: The relative frequency of each fault, in a schedule that enables it.
WEIGHTS = {
    "crash": 3,
    "crash_at_commit": 5,
    "restart": 1,
    "slow_down_disk": 2,
    "disconnect": 4,
    "drop_one_direction": 2,
    "stall_connections": 2,
    "duplicate_transfers": 1,
    "isolate": 1,
    "jump_clock": 1,
    "reboot_with_wrong_clock": 2,
    "suspend": 2,
    "fill_disk": 1,
    "shrink_store": 1,
    "fill_index": 1,
    "inhibit_queue": 1,
    "pause_consumer": 2,
    "stop_channel": 1,
    "cancel_messages": 5,
    "replay_channel": 1,
    "repeat_dedupe_keys": 4,
    "verify_store": 1,
}
REWINDS = {"restore": 6, "reinstall": 1, "clone": 1}
DAMAGE = {"damage_row": 6, "damage_journal": 4}


class Faults:
    """Injects faults into a simulation, with at most `rewinds` rewinds and `damage_count` corruptions."""

    def __init__(self, simulation: Simulation, rewinds, damage_count):
        self.remaining_rewind_count = rewinds
        self._remaining_damage_count = damage_count
        self._simulation = simulation
        self._scheduler = simulation.scheduler
        self._random = simulation.scheduler.random
        self._backups = {name: [] for name in simulation.machines}
        self._stopped_channels = {}
        self._pending_fault_ends = []

    def inject(self, fault):
        """Run the method named `fault` on a random machine, unless the limit for its kind has been reached."""
        machine = self._random.choice(list(self._simulation.machines.values()))
        if fault in REWINDS:
            if not self.remaining_rewind_count:
                return
            self.remaining_rewind_count -= 1
        if fault in DAMAGE:
            if not self._remaining_damage_count:
                return
            self._remaining_damage_count -= 1
        self._scheduler.log_event("fault:", fault, "on", machine.label)
        getattr(self, fault)(machine)

    def end_all(self):
        """End every fault. Nothing is repaired: an operator only restarts the channels that it stopped."""
        self._scheduler.log_event("all faults end")
        for end_fault in list(self._pending_fault_ends):
            end_fault()
        for machine in self._simulation.machines.values():
            machine.crash_points = []
            machine.boot()
        for consumer in self._simulation.consumers:
            consumer.fault_probability = 0.0
        # A restored store also restores the stopped state of its channels.
        for node, channel in self._stopped_channels:
            self._simulation.operators[node].send_request(StartChannels(channel))

    def back_up(self, machine: Machine):
        self._scheduler.log_event(machine.label, "is backed up")
        self._backups[machine.name].append(machine.back_up())

    def crash(self, machine: Machine):
        machine.kill(silently=self._scheduler.draw_boolean(0.3))
        self._schedule_fault_end(machine.boot)

    def crash_at_commit(self, machine: Machine):
        if machine.broker:
            machine.crash_points = [self._random.choice(("before", "after")), *[None] * self._random.randrange(3)]

    def slow_down_disk(self, machine: Machine):
        """Temporarily raise the disk's `max_delay` to 0.3 or 3 seconds."""
        machine.disk.max_delay = self._random.choice((0.3, 3.0))
        self._schedule_fault_end(partial(setattr, machine.disk, "max_delay", self._random.choice(COMMIT_DELAYS)))

    def restart(self, machine: Machine):
        machine.shut_down()
        self._schedule_fault_end(machine.boot)

    def restore(self, machine: Machine):
        backups = self._backups[machine.name]
        if backups:
            machine.restore(self._random.choice(self._random.choice((backups, backups[-2:]))))
            if self._scheduler.draw_boolean(0.3):
                # Its peers' history then ages while they wait to resend it.
                self.inhibit_queue(machine, seconds=10)
                machine.boot()
            self._schedule_fault_end(machine.boot)

    def reinstall(self, machine: Machine):
        machine.restore()
        self._schedule_fault_end(machine.boot)

    def clone(self, machine: Machine):
        clone = self._simulation.clone(
            machine.name, self._random.choice([machine.back_up(), *self._backups[machine.name]])
        )
        self._schedule_fault_end(lambda: self._simulation.remove_clone(clone))

    def damage_row(self, machine: Machine):
        """Crash and corrupt a row, usually after a checkpoint, since the journal may hold a later value of the row."""
        if machine.broker and self._scheduler.draw_boolean(0.7):
            machine.crash_points = []
            machine.write_checkpoint()
        self.crash(machine)
        damage.damage_random_row(machine, self._scheduler, self._simulation.checker)

    def damage_journal(self, machine: Machine):
        self.crash(machine)
        damage.damage_journal(machine, self._scheduler, self._simulation.checker)

    def disconnect(self, machine: Machine):
        for endpoint in self._choose_endpoints(machine):
            for side in (endpoint, endpoint.peer):
                side.start_dropping()
                # The other endpoint may be left with a half-open connection.
                if side is endpoint or self._scheduler.draw_boolean(0.7):
                    self._scheduler.call_later(
                        self._random.uniform(0, 2 * self._simulation.network.latency), side.reset
                    )

    def drop_one_direction(self, machine: Machine):
        for endpoint in self._choose_endpoints(machine):
            endpoint.start_dropping()

    def stall_connections(self, machine: Machine):
        for endpoint in self._choose_endpoints(machine):
            endpoint.stall(self._random.expovariate(0.5))

    def duplicate_transfers(self, machine: Machine):
        for endpoint in self._choose_endpoints(machine):
            endpoint.duplicates_transfers = True

    def isolate(self, machine: Machine):
        self._simulation.network.isolated_machines.add(machine)
        self.disconnect(machine)
        self._schedule_fault_end(lambda: self._simulation.network.isolated_machines.discard(machine))

    def jump_clock(self, machine: Machine):
        machine.clocks.step_wall_clock(self._random.choice((-YEAR, -60, 60, YEAR)))
        self._synchronize_later(machine)

    def reboot_with_wrong_clock(self, machine: Machine):
        machine.kill(silently=True)
        machine.clocks.step_wall_clock(self._random.choice((-20 * YEAR, -3600, 3600, YEAR)))
        self._schedule_fault_end(machine.boot)
        self._synchronize_later(machine)

    def suspend(self, machine: Machine):
        if machine.broker:
            machine.suspend()
            self._schedule_fault_end(machine.resume)

    def fill_disk(self, machine: Machine):
        machine.free_disk_bytes = 0
        self._schedule_fault_end(lambda: setattr(machine, "free_disk_bytes", 1 << 30))

    def shrink_store(self, machine: Machine):
        machine.reconfigure(max_bytes=self._random.randrange(30_000, 200_000))
        self._schedule_fault_end(lambda: machine.reconfigure(max_bytes=self._simulation.config_options.max_bytes))

    def fill_index(self, machine: Machine):
        """Lower `max_bytes` to just above the store's size, then put more dedupe keys than fit."""
        if not machine.broker:
            return
        capacity = machine.broker.store.capacity
        capacity.measure_usage()
        machine.reconfigure(max_bytes=capacity.used_bytes + self._random.randrange(10_000, 100_000))
        self._schedule_fault_end(
            lambda: machine.reconfigure(max_bytes=self._simulation.config_options.max_bytes), seconds=4
        )
        for _ in range(20):
            origin, destination = self._random.sample([machine.name, "B" if machine.name == "A" else "A"], 2)
            put = partial(self._simulation.put, origin, destination, [0] * self._random.choice((1, 1, 8)))
            self._scheduler.call_later(self._random.uniform(0, 2), partial(put, with_dedupe_keys=True))

    def inhibit_queue(self, machine: Machine, seconds=None):
        queues = self._simulation.config.nodes[machine.name].queues
        machine.reconfigure(queues={name: replace(queue, put=False) for name, queue in queues.items()})
        self._schedule_fault_end(lambda: machine.reconfigure(queues=queues), seconds)

    def pause_consumer(self, machine: Machine):
        for consumer in self._simulation.consumers:
            if consumer.machine is machine:
                consumer.paused = True
                self._schedule_fault_end(consumer.resume)

    def stop_channel(self, machine: Machine):
        if machine.broker:
            operator, name = self._simulation.operators[machine.name], self._choose_channel(machine, lambda spec: True)
            self._stopped_channels[machine.name, name] = None
            operator.send_request(StopChannels(name, force=self._scheduler.draw_boolean(0.5)))
            self._schedule_fault_end(lambda: operator.send_request(StartChannels(name)))

    def cancel_messages(self, machine: Machine):
        checker = self._simulation.checker
        recent_batches = list(checker.sent_batches.values())[-2:]
        # After a restore, a message that is queued at the origin may already have been delivered.
        if machine.broker and self._scheduler.draw_boolean(0.7):
            own_batches = (
                sent_batch for sent_batch in checker.sent_batches.values() if sent_batch.origin == machine.name
            )
            with suppress(ReopenRequired):
                recent_batches = [
                    sent_batch for sent_batch in own_batches if any(machine.broker.queues.find_entries(sent_batch.id))
                ] or recent_batches
        recent_batches = [sent_batch for sent_batch in recent_batches if not sent_batch.is_repeated]
        if not recent_batches:
            return
        sent_batch = self._random.choice(recent_batches)
        indexes = [index for index in range(len(sent_batch.bodies)) if self._scheduler.draw_boolean(0.7)] or [0]
        sent_batch.cancel_requested_indexes.update(indexes)

        def record_reply(reply):
            self._scheduler.log_event("cancelling", indexes, "of batch", sent_batch.number, "returns", reply)
            copy_count = sum(len(sent_batch.options[index].destinations) for index in indexes)
            if not isinstance(reply, ErrorReply) and reply.count == copy_count:
                for index in indexes:
                    checker.record_cancellation(sent_batch, index)

        message_ids = [ids.format_message_id(sent_batch.id, index) for index in indexes]
        self._simulation.operators[sent_batch.origin].send_request(
            ChangeMessages("cancel", ids=message_ids), record_reply
        )

    def replay_channel(self, machine: Machine):
        if machine.broker:
            since = datetime.fromtimestamp(
                machine.broker.environment.read_wall_time() - self._random.choice((1, 3, 1000)), UTC
            )
            request = ReplayChannels(self._choose_channel(machine, lambda spec: spec.type.is_sending), since)
            checker = self._simulation.checker
            checker.record_resend(machine.name)
            self._simulation.operators[machine.name].send_request(
                request, lambda reply: checker.record_resend(machine.name)
            )

    def repeat_dedupe_keys(self, machine: Machine):
        """Repeat an accepted put. A key expires after a short `history`, so only `LONG_HISTORY` is tested."""
        accepted_batches = (
            sent_batch
            for sent_batch in self._simulation.checker.sent_batches.values()
            if sent_batch.accepted and sent_batch.dedupe_keys
        )
        candidates = [
            sent_batch
            for sent_batch in accepted_batches
            if not (sent_batch.cancel_requested_indexes or sent_batch.rejected_mask)
            and not any(options.expiry for options in sent_batch.options)
            # A run carries no dedupe scope.
            and not (sent_batch.is_mixed and self._simulation.run_receivers)
        ]
        if candidates and self._simulation.config_options.history == LONG_HISTORY:
            sent_batch = self._random.choice(candidates)
            self._simulation.producers[sent_batch.origin].repeat_put(sent_batch)

    def verify_store(self, machine: Machine):
        """Verify the store, which must be consistent under load as well as when idle."""
        if machine.broker and not machine.committed.is_damaged:
            machine.verify_store()

    def _synchronize_later(self, machine: Machine):
        if machine.clocks.has_time_service:
            self._schedule_fault_end(machine.clocks.synchronize)

    def _choose_channel(self, machine: Machine, predicate):
        specs = machine.broker.queues.topology.channels
        return self._random.choice(sorted(name for name, spec in specs.items() if predicate(spec)))

    def _choose_endpoints(self, machine: Machine):
        return [
            endpoint
            for endpoint in self._simulation.network.list_endpoints(machine)
            if self._scheduler.draw_boolean(0.7)
        ]

    def _schedule_fault_end(self, end_fault, seconds=None):
        """Call `end_fault` once: after `seconds` (by default a random delay), or in `end_all`."""

        def end_once():
            if end_once in self._pending_fault_ends:
                self._pending_fault_ends.remove(end_once)
                end_fault()

        self._pending_fault_ends.append(end_once)
        self._scheduler.call_later(seconds or self._random.expovariate(self._random.choice((0.4, 3))), end_once)
