"""Store damage during a partly finished transfer or delivery."""

import pytest

from qmgr.api.messaging import Get, MapId, Settle, Settlement, Verdict
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.store.subqueues import ENTRY_KEY
from tests.harness.damage import damage_row, list_rows
from tests.simulation.configs import SMALL, ConfigOptions
from tests.simulation.damage import damage_journal_record
from tests.simulation.machine import Machine
from tests.simulation.simulation import Simulation


@pytest.fixture
def simulation(request):
    with Simulation(getattr(request, "param", ConfigOptions())) as simulation:
        simulation.scheduler.run_for(1)
        yield simulation
        for consumer in simulation.consumers:
            consumer.resume()
        simulation.drain()
        simulation.check_guarantees()


def overwrite_rows(simulation: Simulation, machine: Machine, tree):
    machine.broker.write_checkpoint()
    machine.kill()
    for row in list_rows(machine.directory, tree):
        damage_row(machine.directory, row, len(row.key), b"\xff" * 4)
    machine.committed.is_damaged = True
    simulation.checker.record_damage(machine.name, may_lose_ids=False)
    machine.boot()


def pause_consumers(simulation: Simulation):
    for consumer in simulation.consumers:
        consumer.paused = True


def stop_consumers(simulation: Simulation):
    """Pause the consumers, and complete the get that B's consumer has pending, so that later messages wait."""
    pause_consumers(simulation)
    simulation.put("A", "B", priority=7)
    simulation.scheduler.run_for(1)


def test_lost_receive_commit_causes_no_duplicate_or_loss(simulation: Simulation):
    receiver = simulation.machines["B"]
    simulation.put("A", "B", priority=7)
    simulation.scheduler.run_for(1)
    receiver.broker.write_checkpoint()
    pause_consumers(simulation)
    # The consumer's pending get takes the first batch, and the second waits.
    acked_batch = simulation.put("A", "B")
    simulation.run_until(lambda: receiver.journal_records, "the arrival", step=0.001)
    arrival_record = receiver.journal_records[0]
    waiting_batch = simulation.put("A", "B")
    simulation.run_until(lambda: (acked_batch.id, 0) in receiver.committed.ack_times, "the ack", step=0.001)
    receiver.kill()
    damage_journal_record(receiver, simulation.scheduler, simulation.checker, arrival_record, is_bit_flip=False)
    receiver.boot()
    simulation.scheduler.run_for(5)
    for consumer in simulation.consumers:
        consumer.resume()
    simulation.drain()
    assert [
        simulation.checker.delivery_counts["B"][sent_batch.id, 0] for sent_batch in (acked_batch, waiting_batch)
    ] == [1, 1]
    assert receiver.list_dead_letters() == []


def test_gap_is_reported_for_restored_peer_when_partly_confirmed_entry_is_lost(simulation: Simulation):
    sender, receiver = simulation.machines["A"], simulation.machines["B"]
    backup = receiver.back_up()
    pause_consumers(simulation)
    simulation.put("A", "B", [10] * 9, queue=SMALL)
    simulation.scheduler.run_for(2)
    receiver.restore(backup)
    overwrite_rows(simulation, sender, "entries")
    receiver.boot()
    for consumer in simulation.consumers:
        consumer.resume()
    simulation.drain()
    assert [count > 0 for count in simulation.checker.gap_counts.values()] == [True]


def test_damaged_receipts_are_reported_but_not_as_lost_messages(simulation: Simulation):
    receiver = simulation.machines["B"]
    simulation.operators["B"].call(StopChannels("B.TO.A", force=True))
    simulation.put("A", "B")
    simulation.scheduler.run_for(2)
    overwrite_rows(simulation, receiver, "blobs")
    simulation.operators["B"].call(StartChannels("B.TO.A"))
    simulation.drain()
    assert {incident.count for incident in receiver.broker.store.incidents.by_number.values()} == {0}
    assert receiver.list_dead_letters() == []


@pytest.mark.parametrize("simulation", [ConfigOptions("hop")], indirect=True)
def test_hop_that_loses_unconfirmed_entry_does_not_duplicate_it(simulation: Simulation):
    hop = simulation.machines["H"]
    simulation.put("A", "B", priority=7)
    simulation.scheduler.run_for(1)
    connection = hop.broker.channels.initiator.sending_ends["B"].connection
    next(
        endpoint for endpoint in simulation.network.endpoints if endpoint.connection is connection
    ).peer.start_dropping()
    sent_batch = simulation.put("A", "B", [10] * 3)
    simulation.run_until(lambda: simulation.checker.delivery_counts["B"][sent_batch.id, 2], "the delivery", step=0.001)
    overwrite_rows(simulation, hop, "entries")
    simulation.drain()
    assert [simulation.checker.delivery_counts["B"][sent_batch.id, index] for index in range(3)] == [1, 1, 1]
    assert sum(incident.recovered_count for incident in hop.broker.store.incidents.by_number.values()) == 3


@pytest.mark.parametrize("key_index", range(4))
def test_damaged_key_that_breaks_lookups_loses_no_journaled_change(simulation: Simulation, key_index):
    sender = simulation.machines["A"]
    simulation.machines["B"].kill()
    simulation.put("A", "B")
    simulation.scheduler.run_for(0.1)
    sender.broker.write_checkpoint()
    simulation.put("A", "B")
    simulation.scheduler.run_for(0.1)
    last_number = sender.broker.store.meta.last_number
    sender.kill()
    damage_row(sender.directory, list_rows(sender.directory, "state")[key_index], 0, b"\x10")
    sender.committed.is_damaged = True
    sender.boot()
    sender.verify_store()
    assert sender.broker.store.meta.last_number >= last_number
    simulation.machines["B"].boot()


def test_entry_that_the_journal_deleted_stays_deleted_if_its_key_is_damaged(simulation: Simulation):
    receiver = simulation.machines["B"]
    stop_consumers(simulation)
    sent_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    receiver.broker.write_checkpoint()
    ((subqueue, entry, _),) = receiver.broker.queues.find_entries(sent_batch.id)
    for consumer in simulation.consumers:
        consumer.resume()
    simulation.run_until(lambda: (sent_batch.id, 0) in receiver.committed.ack_times, "the ack", step=0.001)
    receiver.kill()
    key = ENTRY_KEY.pack(subqueue.number, entry.end)
    (row,) = (row for row in list_rows(receiver.directory, "entries") if row.key == key)
    damage_row(receiver.directory, row, 4, b"\x02")
    receiver.committed.is_damaged = True
    receiver.boot()
    simulation.drain()
    assert simulation.checker.delivery_counts["B"][sent_batch.id, 0] == 1
    assert [incident.count for incident in receiver.broker.store.incidents.by_number.values()] == [0]


@pytest.mark.parametrize("simulation", [ConfigOptions(history=2)], indirect=True)
def test_ack_of_message_whose_record_was_lost_outlasts_history(simulation: Simulation):
    receiver = simulation.machines["B"]
    simulation.put("A", "B", priority=7)
    simulation.scheduler.run_for(1)
    receiver.broker.write_checkpoint()
    sent_batch = simulation.put("A", "B")
    simulation.run_until(lambda: (sent_batch.id, 0) in receiver.committed.ack_times, "the ack", step=0.001)
    arrival_record = receiver.journal_records[0]
    simulation.machines["A"].kill()
    receiver.kill()
    damage_journal_record(receiver, simulation.scheduler, simulation.checker, arrival_record, is_bit_flip=False)
    receiver.boot()
    simulation.scheduler.run_for(10)
    simulation.machines["A"].boot()
    simulation.drain()
    assert simulation.checker.delivery_counts["B"][sent_batch.id, 0] == 1


@pytest.mark.parametrize("is_acked_before_crash", [False, True])
def test_lost_commit_of_retry_leaves_one_copy_of_message(is_acked_before_crash, simulation: Simulation):
    receiver, operator = simulation.machines["B"], simulation.operators["B"]
    stop_consumers(simulation)
    sent_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    for _ in range(2):
        (delivery,) = operator.call(Get("atB"))
        receiver.write_checkpoint()
        operator.call(Settle([Settlement("atB", delivery.lease, sent_batch.id, delivery.members, Verdict.RETRY)]))
    retry_record = receiver.journal_records[0]
    (delivery,) = operator.call(Get("atB"))
    if is_acked_before_crash:
        operator.call(Settle([Settlement("atB", delivery.lease, sent_batch.id, delivery.members)]))
        receiver.committed.acked_messages.add((sent_batch.id, 0))
    receiver.kill()
    damage_journal_record(receiver, simulation.scheduler, simulation.checker, retry_record, is_bit_flip=False)
    receiver.boot()
    simulation.scheduler.run_for(1)
    assert len(list(receiver.broker.queues.find_entries(sent_batch.id))) == (0 if is_acked_before_crash else 1)


def test_restored_node_admits_only_one_of_original_and_resent_copy(simulation: Simulation):
    receiver = simulation.machines["B"]
    stop_consumers(simulation)
    backup = receiver.back_up()
    sent_batch = simulation.put("A", "B")
    simulation.scheduler.run_for(1)
    overwrite_rows(simulation, receiver, "entries")
    simulation.scheduler.run_for(5)
    assert [incident.recovered_count for incident in receiver.broker.store.incidents.by_number.values()] == [1]
    receiver.restore(backup)
    receiver.boot()
    simulation.scheduler.run_for(5)
    assert len(list(receiver.broker.queues.find_entries(sent_batch.id))) == 1


def test_message_whose_partial_transfer_was_damaged_is_resent(simulation: Simulation):
    receiver = simulation.machines["B"]
    simulation.network.rate = 1e5
    sent_batch = simulation.put("A", "B", [300_000])

    def has_partial_transfer():
        receive_states = receiver.broker.inbound_stores.get_peer_store("A").receive_states
        return any(state.partial_transfer for state in receive_states.values())

    simulation.run_until(has_partial_transfer, "the first chunk", step=0.001)
    overwrite_rows(simulation, receiver, "blobs")
    simulation.drain()
    assert simulation.checker.delivery_counts["B"][sent_batch.id, 0] == 1
    assert receiver.list_dead_letters() == []


def test_partial_transfer_starts_again_if_chunks_follow_a_lost_commit():
    with Simulation(ConfigOptions(max_bytes=64 << 20), latency=0.001, rate=3e5) as simulation:
        receiver = simulation.machines["B"]

        def list_partial_transfers():
            states = receiver.broker.inbound_stores.get_peer_store("A").receive_states.values()
            return [state.partial_transfer for state in states if state.partial_transfer]

        pause_consumers(simulation)
        simulation.scheduler.run_for(1)
        receiver.broker.write_checkpoint()
        sent_batch = simulation.put("A", "B", [100_000])
        simulation.run_until(lambda: receiver.journal_records and list_partial_transfers(), "a chunk", step=0.001)
        simulation.operators["B"].call(MapId("atB", "kind", "external", "local"))
        lost_record = receiver.journal_records[-1]
        simulation.run_until(lambda: not list_partial_transfers(), "the last chunk", step=0.001)
        simulation.scheduler.run_for(0.01)
        receiver.kill()
        damage_journal_record(receiver, simulation.scheduler, simulation.checker, lost_record, is_bit_flip=False)
        receiver.boot()
        # The peer may divide the rest into other chunks than those that are stored.
        assert list_partial_transfers() == []
        for consumer in simulation.consumers:
            consumer.resume()
        simulation.drain()
        assert (sent_batch.id, 0) in receiver.committed.ack_times
        simulation.check_guarantees()
