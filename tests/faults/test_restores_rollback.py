"""A node whose whole machine was rolled back detects the rollback from its peers' state."""

import pytest

from qmgr.store.store import MAX_RETAINED_RUNS, Store
from tests.simulation.configs import ConfigOptions
from tests.simulation.machine import Machine
from tests.simulation.simulation import Simulation
from tests.simulation.test_reconciliation import (
    deliver_batch,
    get_delivery_counts,
    get_gap_counts,
    is_replayed,
    restore_and_boot,
)


@pytest.fixture
def simulation(request):
    with Simulation(getattr(request, "param", ConfigOptions())) as simulation:
        yield simulation
        simulation.drain()
        simulation.check_guarantees()


def list_restores(machine: Machine):
    return [incident for incident in machine.broker.store.incidents.by_number.values() if incident.kind == "restored"]


def get_wall_time(machine: Machine):
    return machine.broker.store.clock.get_wall_time()


def roll_back_with_memory(machine: Machine, backup, run_id):
    """Restore `backup` with the run ID `run_id`, and commit until the commit number exceeds its previous value."""
    lost_commit = machine.broker.store.meta.commit_number
    begin_run = Store._begin_run

    def continue_run(store: Store, *arguments):
        meta = begin_run(store, *arguments)
        assert store._earlier_runs.pop()[0] == run_id
        meta.run_id = run_id
        return meta

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "_begin_run", continue_run)
        restore_and_boot(machine, backup)
    while machine.broker.store.meta.commit_number <= lost_commit:
        machine.broker.commit()


def roll_back_machine(machine: Machine, backup, with_memory):
    if with_memory:
        roll_back_with_memory(machine, backup, machine.broker.store.meta.run_id)
    else:
        restore_and_boot(machine, backup)


@pytest.mark.parametrize("with_memory", [False, True])
@pytest.mark.parametrize("name", ["A", "B"])
def test_rolled_back_node_reports_one_period_that_covers_the_loss(simulation: Simulation, name, with_memory):
    machine = simulation.machines[name]
    started_at = get_wall_time(machine)
    deliver_batch(simulation, 1)
    backup, backed_up_at = machine.back_up(), get_wall_time(machine)
    deliver_batch(simulation, 2)
    rolled_back_at = get_wall_time(machine)
    roll_back_machine(machine, backup, with_memory)
    simulation.drain()
    deliver_batch(simulation, 1)
    (incident,) = list_restores(machine)
    assert started_at < incident.since <= backed_up_at < rolled_back_at <= incident.until
    assert [
        candidate_machine.name for candidate_machine in simulation.machines.values() if list_restores(candidate_machine)
    ] == [name]


def test_rolled_back_receiver_with_no_outbound_traffic_marks_waiting_messages_replayed(simulation: Simulation):
    receiver = simulation.machines["B"]
    consumers = [consumer for consumer in simulation.consumers if consumer.machine is receiver]
    for consumer in consumers:
        consumer.resume(paused=True)
    # This message completes the get that is in flight.
    simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    waiting_message = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    backup = receiver.back_up()
    simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    restore_and_boot(receiver, backup)
    simulation.run_until(lambda: list_restores(receiver), "the incident")
    for consumer in consumers:
        consumer.resume()
    simulation.drain()
    assert (get_delivery_counts(simulation, waiting_message), is_replayed(simulation, waiting_message)) == ([1], True)


@pytest.mark.parametrize("simulation", [ConfigOptions(history=2)], indirect=True)
@pytest.mark.parametrize("restarts", [False, True])
def test_gap_is_reported_after_rollback_with_memory(simulation: Simulation, restarts):
    receiver = simulation.machines["B"]
    deliver_batch(simulation, 3)
    backup = receiver.back_up()
    deliver_batch(simulation, 5)
    roll_back_with_memory(receiver, backup, receiver.broker.store.meta.run_id)
    if restarts:
        receiver.kill()
        receiver.boot()
    assert get_delivery_counts(simulation, deliver_batch(simulation, 1)) == [1]
    assert get_gap_counts(simulation) == [5]


def test_each_rollback_is_reported_and_a_cleared_one_does_not_return(simulation: Simulation):
    receiver = simulation.machines["B"]
    for _ in range(2):
        deliver_batch(simulation, 1)
        backup = receiver.back_up()
        deliver_batch(simulation, 1)
        restore_and_boot(receiver, backup)
        simulation.drain()
        (incident,) = list_restores(receiver)
        receiver.submit_input(receiver.broker.store.incidents.remove_incident, incident.number)
        simulation.drain()
        for machine in simulation.machines.values():
            machine.kill()
            machine.boot()
        simulation.drain()
        assert list_restores(receiver) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A", "B"])
def test_crashes_and_a_reinstall_are_not_reported_as_restores(simulation: Simulation, name):
    machine = simulation.machines[name]
    deliver_batch(simulation, 2)
    for _ in range(MAX_RETAINED_RUNS + 2):
        machine.kill(silently=True)
        machine.boot()
    deliver_batch(simulation, 1)
    restore_and_boot(machine)
    deliver_batch(simulation, 1)
    assert [list_restores(machine) for machine in simulation.machines.values()] == [[], []]
