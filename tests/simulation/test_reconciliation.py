"""Restore scenarios whose expected results are stricter than the delivery checker's rules."""

import pytest
from msgspec.structs import replace

from qmgr.api import ids
from qmgr.api.operating import ChangeMessages, ListChannels, Trace
from qmgr.api.reasons import MAY_HAVE_ARRIVED_SUFFIX
from qmgr.api.status import Status
from tests.simulation.configs import SMALL, ConfigOptions
from tests.simulation.machine import Machine
from tests.simulation.simulation import Simulation


@pytest.fixture
def simulation(request):
    with Simulation(getattr(request, "param", ConfigOptions())) as simulation:
        yield simulation
        simulation.drain()
        simulation.check_guarantees()


with_short_history = pytest.mark.parametrize("simulation", [ConfigOptions(history=2)], indirect=True)


def deliver_batch(simulation: Simulation, count, **options):
    """Put `count` messages from A to B, drain the queues, and return the batch's record."""
    sent_batch = simulation.put("A", "B", [10] * count, **options)
    simulation.drain()
    return sent_batch


def restore_and_boot(machine: Machine, backup=None):
    machine.restore(backup)
    machine.boot()


def get_delivery_counts(simulation: Simulation, sent_batch):
    return [simulation.checker.delivery_counts["B"][sent_batch.id, index] for index in range(len(sent_batch.bodies))]


def is_replayed(simulation: Simulation, sent_batch, index=0):
    return (sent_batch.id, index, "B") in simulation.checker.replayed_deliveries


def get_gap_counts(simulation: Simulation):
    return [gap.count for gap in simulation.operators["A"].call(ListChannels("A.TO.B"))[0].gaps]


def cancel_message(simulation: Simulation, sent_batch, index=0):
    sent_batch.cancel_requested_indexes.add(index)
    return simulation.operators["A"].call(ChangeMessages("cancel", ids=[ids.format_message_id(sent_batch.id, index)]))


def trace_message(simulation: Simulation, sent_batch, index=0):
    return simulation.operators["A"].call(Trace(ids.format_message_id(sent_batch.id, index)))[0].copies[0]


def drop_confirmations(simulation: Simulation, peer="B"):
    """Drop the confirmations that `peer` returns on the connection that A sends on."""
    connection = simulation.machines["A"].broker.channels.initiator.sending_ends[peer].connection
    next(
        endpoint for endpoint in simulation.network.endpoints if endpoint.connection is connection
    ).peer.start_dropping()


def test_restored_receiver_gets_missing_messages_and_new_ones_are_not_marked_replayed(simulation: Simulation):
    kept_batch = deliver_batch(simulation, 2)
    backup = simulation.machines["B"].back_up()
    missing_batch = deliver_batch(simulation, 2)
    simulation.machines["B"].kill()
    simulation.machines["B"].restore(backup)
    simulation.scheduler.run_for(1)
    new_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    simulation.machines["B"].boot()
    simulation.drain()
    assert [get_delivery_counts(simulation, sent_batch) for sent_batch in (kept_batch, missing_batch, new_batch)] == [
        [1, 1],
        [2, 2],
        [1],
    ]
    assert (is_replayed(simulation, missing_batch), is_replayed(simulation, new_batch), get_gap_counts(simulation)) == (
        True,
        False,
        [],
    )


def test_unconfirmed_message_that_a_restored_receiver_had_is_marked_replayed(simulation: Simulation):
    backup = simulation.machines["B"].back_up()
    simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    drop_confirmations(simulation)
    unconfirmed_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    restore_and_boot(simulation.machines["B"], backup)
    simulation.drain()
    assert (get_delivery_counts(simulation, unconfirmed_batch), is_replayed(simulation, unconfirmed_batch)) == (
        [2],
        True,
    )


def test_cancel_of_a_message_whose_confirmation_was_lost_is_too_late(simulation: Simulation):
    simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    drop_confirmations(simulation)
    sent_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    assert cancel_message(simulation, sent_batch).pending == 1
    simulation.drain()
    assert (get_delivery_counts(simulation, sent_batch), trace_message(simulation, sent_batch).status) == (
        [1],
        Status.SENT,
    )


@pytest.mark.parametrize("simulation", [ConfigOptions(history=20)], indirect=True)
def test_restored_sender_keeps_in_doubt_state_after_crash(simulation: Simulation):
    sender, receiver = simulation.machines["A"], simulation.machines["B"]
    receiver.kill()
    sent_batch = simulation.put("A", "B", [10, 10], queue=SMALL)
    simulation.scheduler.run_for(0.1)
    backup = sender.back_up()
    receiver.boot()
    deliver_batch(simulation, 1, queue=SMALL)
    simulation.scheduler.run_for(30)
    queues = receiver.config.nodes["B"].queues
    receiver.reconfigure(queues=queues | {SMALL: replace(queues[SMALL], put=False)})
    for stop_sender in (lambda: sender.restore(backup), sender.kill):
        stop_sender()
        sender.boot()
        simulation.scheduler.run_for(2)
    cancel_message(simulation, sent_batch)
    assert trace_message(simulation, sent_batch).reason.endswith(MAY_HAVE_ARRIVED_SUFFIX)
    receiver.reconfigure(queues=queues)
    simulation.drain()
    assert (get_delivery_counts(simulation, sent_batch), receiver.list_dead_letters()) == ([1, 1], [(sent_batch.id, 1)])


def test_restore_after_empty_start_does_not_skip_processed_messages(simulation: Simulation):
    deliver_batch(simulation, 1)
    backup = simulation.machines["B"].back_up()
    missing_batch = deliver_batch(simulation, 1)
    restore_and_boot(simulation.machines["B"])
    simulation.drain()
    assert get_delivery_counts(simulation, missing_batch) == [1]
    restore_and_boot(simulation.machines["B"], backup)
    simulation.drain()
    assert get_delivery_counts(simulation, missing_batch) == [2]


@pytest.mark.parametrize("simulation", [ConfigOptions(history=20)], indirect=True)
def test_history_pending_for_restored_peer_is_retained_past_its_age_limit(simulation: Simulation):
    receiver = simulation.machines["B"]
    backup, queues = receiver.back_up(), receiver.config.nodes["B"].queues
    missing_batch = simulation.put("A", "B", [10, 10], queue=SMALL)
    simulation.scheduler.run_for(1)
    receiver.restore(backup)
    receiver.reconfigure(queues=queues | {SMALL: replace(queues[SMALL], put=False)})
    receiver.boot()
    simulation.scheduler.run_for(40)
    receiver.reconfigure(queues=queues)
    simulation.drain()
    assert (get_delivery_counts(simulation, missing_batch), get_gap_counts(simulation)) == ([2, 2], [])


@with_short_history
def test_gap_counts_messages_trimmed_from_history(simulation: Simulation):
    deliver_batch(simulation, 3)
    backup = simulation.machines["B"].back_up()
    deliver_batch(simulation, 5)
    restore_and_boot(simulation.machines["B"], backup)
    assert get_delivery_counts(simulation, deliver_batch(simulation, 1)) == [1]
    assert get_gap_counts(simulation) == [5]


@with_short_history
@pytest.mark.parametrize("kept_count", [0, 2])
def test_gap_is_not_understated_by_position_from_lost_sender_incarnation(simulation: Simulation, kept_count):
    sender, receiver = simulation.machines["A"], simulation.machines["B"]
    if kept_count:
        deliver_batch(simulation, kept_count)
    sender_backup = sender.back_up()
    deliver_batch(simulation, 4)
    receiver_backup = receiver.back_up()
    restore_and_boot(sender, sender_backup if kept_count else None)
    simulation.put("A", "B", queue=SMALL)
    simulation.drain()
    deliver_batch(simulation, 5)
    restore_and_boot(receiver, receiver_backup)
    simulation.drain()
    assert sorted(get_gap_counts(simulation)) == [1, 5]


@pytest.mark.parametrize("simulation", [ConfigOptions("hop")], indirect=True)
def test_in_doubt_message_is_not_duplicated_by_route_change(simulation: Simulation):
    simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    drop_confirmations(simulation, "H")
    in_doubt_batch = simulation.put("A", "B", [10, 10])
    simulation.run_until(lambda: all(get_delivery_counts(simulation, in_doubt_batch)), "its delivery", step=0.01)
    simulation.scheduler.run_for(0.02)
    simulation.checker.record_resend("A")
    simulation.machines["B"].kill()
    for machine in simulation.machines.values():
        nodes = {name: replace(node, via=None) for name, node in machine.config.nodes.items()}
        machine.config = replace(machine.config, nodes=nodes)
        machine.reconfigure()
    cancel_message(simulation, in_doubt_batch)
    assert trace_message(simulation, in_doubt_batch).reason.endswith(MAY_HAVE_ARRIVED_SUFFIX)
    simulation.machines["B"].boot()
    waiting_batch = deliver_batch(simulation, 1)
    assert (
        get_delivery_counts(simulation, waiting_batch),
        simulation.machines["B"].broker.queues.counters.duplicates,
    ) == (
        [1],
        1,
    )


@with_short_history
def test_message_with_expired_id_is_not_duplicated_by_twice_restored_sender(simulation: Simulation):
    sender, receiver = simulation.machines["A"], simulation.machines["B"]
    earlier_backup = sender.back_up()
    receiver.kill()
    sent_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(0.1)
    later_backup = sender.back_up()
    receiver.boot()
    for backup in (earlier_backup, later_backup):
        simulation.drain()
        restore_and_boot(sender, backup)
    simulation.drain()
    assert (get_delivery_counts(simulation, sent_batch), receiver.list_dead_letters()) == ([1], [(sent_batch.id, 0)])


@with_short_history
def test_batch_remainder_is_delivered_after_its_id_leaves_the_index(simulation: Simulation):
    receiver = simulation.machines["B"]
    sent_batch = simulation.put("A", "B", [10] * 9, queue=SMALL)
    simulation.run_until(lambda: "B" in simulation.checker.delivery_counts, "the first delivery", step=0.01)
    queues = receiver.config.nodes["B"].queues
    receiver.reconfigure(queues=queues | {SMALL: replace(queues[SMALL], put=False)})
    simulation.scheduler.run_for(10)
    assert receiver.broker.store.index.find_record(sent_batch.id) is None
    receiver.reconfigure(queues=queues)
    simulation.drain()
    assert get_delivery_counts(simulation, sent_batch) == [1] * 9
