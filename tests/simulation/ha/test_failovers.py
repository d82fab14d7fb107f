"""Failovers in fixed schedules, each of which needs faults in an order that seeds rarely draw."""

import pytest

from qmgr.ha.election import MAX_REPORT_AGE
from qmgr.ha.log_writer import LogWriter
from tests.simulation.configs import ConfigOptions
from tests.simulation.ha.simulation import HaOptions, HaSimulation
from tests.simulation.scheduler import Violation

pytestmark = pytest.mark.slow


@pytest.fixture
def simulation():
    """Two instances of A, whose consumers are paused, so that a message for A stays in its store."""
    with HaSimulation(ConfigOptions(), HaOptions()) as simulation:
        for consumer in simulation.consumers:
            consumer.paused = consumer.machine.name == "A"
        put_and_wait(simulation)
        yield simulation


def put_and_wait(simulation, sizes=(20,)):
    sent_batch = simulation.put("A", "A", sizes)
    simulation.run_until(lambda: sent_batch.accepted, "the reply to a put", step=0.01)


def promote_replica(simulation, tables):
    simulation.failover_checker.record_tail_loss()
    simulation.postgres.promote_replica(tables)


def wait_for_takeover(simulation, instance):
    simulation.run_until(
        lambda: simulation.active_instance is instance and instance.broker, f"{instance.label} to take over", step=0.01
    )


def wait_for_event(simulation, event):
    """Run until the trace gains `event`, and stop before any statement that follows it has reached PostgreSQL."""
    trace = simulation.scheduler.trace
    trace.clear()
    simulation.run_until(lambda: any(event in words for _, words in trace), event, step=0.0001)


def check_outcome(simulation, *, expects_loss):
    """End all faults, and check every guarantee and whether the node reports a restore."""
    for instance in simulation.instances:
        instance.link.unblock()
        instance.resume()
        instance.boot()
    for consumer in simulation.consumers:
        consumer.resume()
    simulation.drain()
    incidents = simulation.active_instance.broker.store.incidents.by_number.values()
    assert bool(simulation.failover_checker.loss_count) == expects_loss
    assert {incident.kind for incident in incidents} == ({"restored"} if expects_loss else set())
    simulation.check_guarantees()


def test_standby_takes_over_from_instance_that_lost_its_disk(simulation):
    first, second = simulation.instances
    first.delete_disk()
    simulation.put("A", "B")
    wait_for_takeover(simulation, second)
    check_outcome(simulation, expects_loss=False)


def resume_replaced_instance(simulation):
    """Suspend the active instance's machine until it is replaced, and give it a read as its first input."""
    first, second = simulation.instances
    simulation.scheduler.run_for(2)
    simulation.run_until(lambda: not first.broker.store.db.pending_commits, "a commit", step=0.001)
    first.suspend()
    wait_for_takeover(simulation, second)
    simulation.failover_checker.probe_instance(first)
    first.resume()
    simulation.run_until(lambda: not first.broker, "the end of the lease")


def test_replaced_instance_does_not_reply_to_a_read(simulation):
    resume_replaced_instance(simulation)
    check_outcome(simulation, expects_loss=False)


def test_dropped_output_window_is_detected(simulation, monkeypatch):
    monkeypatch.setattr(LogWriter, "is_output_allowed", lambda log_writer: True)
    with pytest.raises(Violation, match="received after it was replaced"):
        resume_replaced_instance(simulation)


def test_surviving_store_restores_the_lost_tail(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    put_and_wait(simulation)
    promote_replica(simulation, tables)
    second.boot()
    simulation.scheduler.run_for(3)
    assert simulation.active_instance is first
    check_outcome(simulation, expects_loss=False)


def test_store_that_returns_after_the_survey_is_salvaged(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    put_and_wait(simulation)
    first.kill()
    promote_replica(simulation, tables)
    second.boot()
    wait_for_takeover(simulation, second)
    check_outcome(simulation, expects_loss=True)
    assert list(first.directory.glob("replaced-*"))


def test_replaced_instance_does_not_resume_when_the_database_forgets_its_successor(simulation):
    first, second = simulation.instances
    first.freeze()
    simulation.scheduler.run_for(0.1)
    tables = simulation.postgres.tables.copy()
    wait_for_takeover(simulation, second)
    put_and_wait(simulation)
    promote_replica(simulation, tables)
    first.resume()
    check_outcome(simulation, expects_loss=False)


def test_loss_is_reported_if_the_only_complete_store_was_partly_reloaded(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    put_and_wait(simulation)
    first.delete_disk()
    first.boot()
    wait_for_event(simulation, "snapshot loaded")
    first.kill()
    promote_replica(simulation, tables)
    check_outcome(simulation, expects_loss=True)


def test_loss_is_reported_if_the_longest_store_lacks_commits_of_a_shorter_one(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    for _ in range(20):
        put_and_wait(simulation)
    first.kill()
    promote_replica(simulation, tables.copy())
    second.boot()
    wait_for_takeover(simulation, second)
    put_and_wait(simulation)
    promote_replica(simulation, tables)
    first.boot()
    wait_for_takeover(simulation, first)
    check_outcome(simulation, expects_loss=True)


def test_loss_is_reported_after_a_crash_of_the_instance_that_detected_it(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    put_and_wait(simulation)
    first.delete_disk()
    simulation.scheduler.run_for(MAX_REPORT_AGE + 1)
    promote_replica(simulation, tables)
    second.boot()
    wait_for_event(simulation, "takes the lease")
    second.kill()
    second.boot()
    wait_for_takeover(simulation, second)
    check_outcome(simulation, expects_loss=True)


def test_snapshot_with_commits_that_the_log_has_lost_does_not_become_its_start(simulation):
    first, second = simulation.instances
    second.kill()
    tables = simulation.postgres.tables.copy()
    put_and_wait(simulation)
    first.verify_store()
    simulation.postgres.tables.log_bytes += 1 << 30
    wait_for_event(simulation, "starts the task")
    # The task ends before the next append, at which the instance would notice the loss.
    first.disk.max_delay = 1000
    promote_replica(simulation, tables)
    wait_for_event(simulation, "ends the task")
    first.delete_disk()
    first.disk.max_delay = 0
    second.boot()
    wait_for_takeover(simulation, second)
    check_outcome(simulation, expects_loss=True)
