"""The faults that cause or disturb failovers."""

from qmgr.ha.election import SURVEY_TIMEOUT
from tests.simulation.faults import WEIGHTS, Faults
from tests.simulation.ha.instance import Instance
from tests.simulation.ha.simulation import HaSimulation

#: The relative frequency of each fault of an instance or of PostgreSQL, in a schedule that enables it.
HA_WEIGHTS = {
    "crash_instance": 4,
    "crash_instance_at_commit": 3,
    "restart_instance": 2,
    "delete_disk": 3,
    "delete_all_disks": 1,
    "freeze_instance": 4,
    "partition_from_database": 4,
    "end_sessions": 2,
    "switch_over": 2,
    "force_snapshot": 3,
    "restart_database": 2,
    "promote_synchronous_replica": 2,
    "promote_lagging_replica": 4,
    "promote_isolated_replica": 2,
    "lose_primary_site": 4,
}
#: The faults of `Faults` that these schedules also have. They reach the node with instances on its active one.
NODE_FAULTS = (
    "crash",
    "slow_down_disk",
    "disconnect",
    "drop_one_direction",
    "stall_connections",
    "jump_clock",
    "pause_consumer",
    "stop_channel",
    "repeat_dedupe_keys",
)


class HaFaults(Faults):
    """Injects faults, of which at most `tail_loss_count` make PostgreSQL lose committed statements."""

    def __init__(self, simulation: HaSimulation, tail_loss_count):
        super().__init__(simulation, rewinds=0, damage_count=0)
        self._remaining_tail_loss_count = tail_loss_count
        self._has_ended = False
        self._postgres = simulation.postgres
        self._checker = simulation.failover_checker

    def draw_weights(self):
        """Return the weights of a random subset of the faults, so that rare faults coincide more often."""
        probability = self._random.choice((0.3, 0.6))
        weights = {fault: weight for fault, weight in HA_WEIGHTS.items() if self._scheduler.draw_boolean(probability)}
        weights |= {fault: WEIGHTS[fault] / 2 for fault in NODE_FAULTS if self._scheduler.draw_boolean(0.25)}
        tail_loss = self._random.choice(("promote_lagging_replica", "lose_primary_site"))
        return weights | {tail_loss: HA_WEIGHTS[tail_loss]}

    def inject(self, fault):
        """Run the method named `fault`. One of `HA_WEIGHTS` receives an instance, usually the active one."""
        if fault not in HA_WEIGHTS:
            super().inject(fault)
            return
        simulation = self._simulation
        instance = self._random.choice([simulation.active_instance, *simulation.instances])
        self._scheduler.log_event("fault:", fault, "on", instance.label)
        getattr(self, fault)(instance)

    def end_all(self):
        self._has_ended = True
        super().end_all()
        for instance in self._simulation.instances:
            instance.crash_points = []
            instance.boot()

    def crash_instance(self, instance: Instance, duration=None):
        instance.kill(silently=self._scheduler.draw_boolean(0.3))
        self._schedule_fault_end(instance.boot, duration or self._draw_duration())

    def crash_instance_at_commit(self, instance: Instance):
        self.crash_at_commit(instance)

    def restart_instance(self, instance: Instance):
        instance.shut_down()
        self._schedule_fault_end(instance.boot, self._draw_duration())

    def delete_disk(self, instance: Instance):
        instance.delete_disk()
        self._schedule_fault_end(instance.boot, self._draw_duration())

    def delete_all_disks(self, instance: Instance):
        for each_instance in self._simulation.instances:
            self.delete_disk(each_instance)

    def freeze_instance(self, instance: Instance, duration=None):
        """Stop the process, or suspend its machine. A read is the first input that it gets afterwards."""

        def resume_instance():
            self._checker.probe_instance(instance)
            instance.resume()

        self._random.choice((instance.freeze, instance.suspend))()
        self._schedule_fault_end(resume_instance, duration or self._draw_duration())

    def partition_from_database(self, instance: Instance, duration=None):
        """Block the link to PostgreSQL in one or both directions. Clients and peers still reach the instance."""

        def unblock_link():
            self._checker.record_impairment(instance)
            instance.link.unblock()

        for direction in self._random.choice((["request"], ["reply"], ["request", "reply"])):
            instance.link.block(direction)
        duration = duration or self._draw_duration()
        self._scheduler.call_later(self._random.uniform(0, duration), self._checker.probe_instance, instance)
        self._schedule_fault_end(unblock_link, duration)

    def end_sessions(self, instance: Instance):
        """End every session, which shortens the lease of an instance that cannot reconnect."""
        self._postgres.session_pids.clear()

    def switch_over(self, instance: Instance):
        successor = self._random.choice(self._simulation.instances)
        self._postgres.run_statement(None, "operator", 0, "request_switchover", successor.label)

    def force_snapshot(self, instance: Instance):
        """Make the log seem so long that the active instance replaces it, and does not wait for its standbys."""
        self._postgres.tables.log_bytes += 1 << 30

    def restart_database(self, instance: Instance):
        self._postgres.stop()
        self._schedule_fault_end(self._postgres.start, self._draw_duration())

    def promote_synchronous_replica(self, instance: Instance):
        self._postgres.stop()
        self._schedule_fault_end(lambda: self._postgres.promote_replica(self._postgres.tables), self._draw_duration())

    def promote_lagging_replica(self, instance: Instance, duration=None):
        """Stop a replica's replication now, and promote it later."""
        if not self._remaining_tail_loss_count:
            return
        self._remaining_tail_loss_count -= 1
        tables = self._postgres.tables.copy()

        def promote_replica():
            self._checker.record_tail_loss()
            self._postgres.promote_replica(tables)

        self._schedule_fault_end(promote_replica, duration or self._draw_duration())

    def promote_isolated_replica(self, instance: Instance):
        """Cut off a site that has a replica and `instance`, and later make that replica the primary."""
        if self._remaining_tail_loss_count:
            duration = self._draw_duration()
            self.promote_lagging_replica(instance, duration)
            self._random.choice((self.freeze_instance, self.partition_from_database))(instance, duration + 0.01)

    def lose_primary_site(self, instance: Instance):
        """Cut off the standbys and a replica. Later, promote it and stop the active instance for a whole survey."""
        if not self._remaining_tail_loss_count:
            return
        duration, active_instance = self._random.uniform(0.1, 3), self._simulation.active_instance
        for standby in self._simulation.list_standbys():
            self.partition_from_database(standby, duration + 0.01)
        stop_instance = self._random.choice((self.crash_instance, self.freeze_instance, self.partition_from_database))
        self.promote_lagging_replica(instance, duration)
        self._scheduler.call_later(duration, self._inject_survey_fault, stop_instance, active_instance)

    def _inject_survey_fault(self, fault, instance: Instance):
        """Inject `fault` for longer than a survey, unless all faults have ended."""
        if not self._has_ended:
            fault(instance, SURVEY_TIMEOUT + self._random.uniform(2, 12))

    def _draw_duration(self):
        """Return seconds that are often shorter than the output window, and often longer than a lease or a survey."""
        return self._random.uniform(0.01, self._random.choice((0.3, 2, 5, 15)))
