"""Expiry, retries and ages through reboots with a wrong clock, and through suspends."""

import logging

import pytest

from qmgr.api.messaging import Delivery, Get, GetAnswer, Settle, Settlement, Verdict
from qmgr.handlers.status import get_node_status, list_queue_infos
from qmgr.store import clock
from qmgr_channels import bitmap
from tests.simulation.configs import SMALL, ConfigOptions
from tests.simulation.faults import YEAR
from tests.simulation.machine import Machine
from tests.simulation.simulation import Simulation

HOUR = 3600.0
MONTH = 30 * 24 * HOUR
CONFIRMATION_TIMEOUT_SECONDS = 20.0
with_clock_skews = pytest.mark.parametrize("skew", [-20 * YEAR, 0, YEAR])


@pytest.fixture
def simulation(monkeypatch):
    """A's time is confirmed and B is down. No consumer runs on A, except where a test calls `get_batch_ids`."""
    monkeypatch.setattr(clock, "CONFIRMATION_TIMEOUT", int(CONFIRMATION_TIMEOUT_SECONDS * 1000))
    simulation = Simulation(ConfigOptions())
    simulation.machines["A"].clocks.synchronize()
    for consumer in simulation.consumers:
        consumer.paused = consumer.machine.name == "A"
    with simulation:
        simulation.machines["B"].kill()
        yield simulation


@pytest.fixture
def node(simulation: Simulation):
    return simulation.machines["A"]


def put_batch(simulation: Simulation, destination="A", count=1, **options):
    sent_batch = simulation.put("A", destination, [10] * count, **options)
    simulation.run_until(lambda: sent_batch.accepted, "the put", step=0.002)
    return sent_batch.id


def get_deliveries(simulation: Simulation, queue="atA") -> list[Delivery]:
    return simulation.operators["A"].call(Get(queue, 1000, wait=0, lease=1e6))


def get_batch_ids(simulation: Simulation, queue="atA"):
    return [delivery.envelope.id for delivery in get_deliveries(simulation, queue)]


def reboot_machine(simulation: Simulation, *, downtime, skew):
    node = simulation.machines["A"]
    node.kill(silently=True)
    simulation.scheduler.run_for(downtime)
    node.clocks.step_wall_clock(skew - node.clocks.skew)
    node.boot()
    simulation.scheduler.run_for(0.1)


def synchronize_clock(simulation: Simulation):
    simulation.machines["A"].clocks.synchronize()
    simulation.scheduler.run_for(6)


def suspend_machine(simulation: Simulation, seconds):
    simulation.machines["A"].suspend()
    simulation.scheduler.run_for(seconds)
    simulation.machines["A"].resume()


def get_expired_count(node: Machine):
    return node.broker.queues.counters.expired


def get_clock_problem(node: Machine):
    return "".join(
        problem.text for problem in get_node_status(node.broker.context).problems if problem.subject == "clock"
    )


def get_metric(node: Machine, name):
    (family,) = (family for family in node.broker.status.get_metrics() if family.name == name)
    return family.samples[0].value


def get_oldest_age(node: Machine):
    return next(queue.oldest_age for queue in list_queue_infos(node.broker.context) if queue.name == "atA")


def retry_message(simulation: Simulation, delay):
    batch_id = put_batch(simulation)
    (delivery,) = get_deliveries(simulation)
    settlement = Settlement("atA", delivery.lease, batch_id, delivery.members, Verdict.RETRY, delay=delay)
    simulation.operators["A"].call(Settle([settlement]))
    return batch_id


@with_clock_skews
def test_messages_are_withheld_until_the_kernel_confirms_the_time(simulation: Simulation, node: Machine, skew):
    put_batch(simulation, count=3, expiry=HOUR)
    unexpired_id = put_batch(simulation, count=200, expiry=MONTH)
    reboot_machine(simulation, downtime=2 * HOUR, skew=skew)
    assert (get_batch_ids(simulation), get_expired_count(node)) == ([], 0)
    assert "(203) are withheld for up to 20s" in get_clock_problem(node)
    assert (get_metric(node, "qmgr_messages_withheld"), get_metric(node, "qmgr_clock_confirmed")) == (203, 0)
    synchronize_clock(simulation)
    assert (get_expired_count(node), get_batch_ids(simulation), get_clock_problem(node)) == (3, [unexpired_id], "")
    assert (get_metric(node, "qmgr_messages_withheld"), get_metric(node, "qmgr_clock_confirmed")) == (0, 1)


def test_boot_20_years_behind_then_with_correct_time_expires_nothing(simulation: Simulation, node: Machine):
    before_id = put_batch(simulation, count=200, expiry=MONTH)
    reboot_machine(simulation, downtime=60, skew=-20 * YEAR)
    during_id = put_batch(simulation, expiry=HOUR)
    reboot_machine(simulation, downtime=60, skew=0)
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == [before_id, during_id]


@with_clock_skews
def test_node_with_never_confirmed_time_counts_running_time_immediately(simulation: Simulation, node: Machine, skew):
    node.restore()
    reboot_machine(simulation, downtime=0, skew=-20 * YEAR)
    batch_id = put_batch(simulation, expiry=HOUR)
    reboot_machine(simulation, downtime=2 * HOUR, skew=skew)
    assert "(1) only running time counts" in get_clock_problem(node)
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == [batch_id]


@pytest.mark.parametrize("step", [-YEAR, YEAR])
def test_restart_within_one_boot_measures_downtime_without_the_wall_clock(simulation: Simulation, node: Machine, step):
    put_batch(simulation, expiry=59)
    unexpired_id = put_batch(simulation, expiry=61)
    node.clocks.step_wall_clock(step)
    put_batch(simulation, "B")
    node.kill()
    node.clocks.step_wall_clock(step)
    simulation.scheduler.run_for(60)
    node.boot()
    assert (get_batch_ids(simulation), get_expired_count(node), get_clock_problem(node)) == ([unexpired_id], 1, "")


def test_step_of_the_clock_before_a_reboot_is_not_counted_as_downtime(simulation: Simulation, node: Machine):
    node.clocks.step_wall_clock(-YEAR)
    batch_id = put_batch(simulation, expiry=HOUR)
    reboot_machine(simulation, downtime=60, skew=0)
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == [batch_id]


def test_reboots_do_not_extend_the_wait_and_a_late_confirmation_still_counts(simulation: Simulation, node: Machine):
    put_batch(simulation, expiry=HOUR)
    other_id = put_batch(simulation, queue=SMALL, expiry=HOUR)
    for _ in range(3):
        reboot_machine(simulation, downtime=HOUR, skew=YEAR)
        assert get_batch_ids(simulation, SMALL) == []
        simulation.scheduler.run_for(CONFIRMATION_TIMEOUT_SECONDS / 3 + 0.5)
        node.submit_input(node.broker.write_checkpoint)
    assert "(2) only running time counts" in get_clock_problem(node)
    assert (get_batch_ids(simulation, SMALL), get_expired_count(node)) == ([other_id], 0)
    synchronize_clock(simulation)
    assert (get_expired_count(node), get_batch_ids(simulation)) == (1, [])


def test_waiting_consumer_is_woken_when_the_wait_ends(simulation: Simulation, node: Machine):
    batch_id = put_batch(simulation, expiry=HOUR)
    reboot_machine(simulation, downtime=60, skew=YEAR)
    started_at = simulation.scheduler.now
    (delivery,) = simulation.operators["A"].call(Get("atA", 1, wait=HOUR))
    assert (delivery.envelope.id, simulation.scheduler.now - started_at) == (
        batch_id,
        pytest.approx(CONFIRMATION_TIMEOUT_SECONDS, abs=1),
    )


def test_withheld_messages_block_only_their_own_queue_and_priority(simulation: Simulation):
    earlier_id = put_batch(simulation)
    withheld_id = put_batch(simulation, expiry=MONTH)
    reboot_machine(simulation, downtime=60, skew=YEAR)
    later_id = put_batch(simulation)
    lower_priority_id = put_batch(simulation, priority=1, expiry=MONTH)
    other_queue_id = put_batch(simulation, queue=SMALL, expiry=MONTH)
    assert (get_batch_ids(simulation), get_batch_ids(simulation, SMALL)) == (
        [earlier_id, lower_priority_id],
        [other_queue_id],
    )
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == [withheld_id, later_id]


def put_batch_with_expiries(simulation: Simulation, expiries, destination="A"):
    options = [simulation.create_put_options(destination, expiry=expiry) for expiry in expiries]
    sent_batch = simulation.producers["A"].put(options, [10] * len(options))
    simulation.run_until(lambda: sent_batch.accepted, "the put", step=0.002)
    return sent_batch.id


def get_indexes(simulation: Simulation):
    return [
        index for delivery in get_deliveries(simulation) for index in bitmap.to_indexes(bitmap.unpack(delivery.members))
    ]


def test_batch_is_withheld_from_its_first_message_with_an_expiry(simulation: Simulation, node: Machine):
    put_batch_with_expiries(simulation, [None, 30, None, MONTH, HOUR + 100])
    reboot_machine(simulation, downtime=HOUR, skew=YEAR)
    assert (get_indexes(simulation), get_metric(node, "qmgr_messages_withheld")) == ([0], 3)
    synchronize_clock(simulation)
    assert get_expired_count(node) == 1
    simulation.scheduler.run_for(90)
    assert get_expired_count(node) == 1
    simulation.scheduler.run_for(10)
    assert (get_expired_count(node), get_indexes(simulation)) == (2, [2, 3])
    node.verify_store()


def test_downtime_counts_towards_each_ttl_that_is_sent(simulation: Simulation):
    batch_id = put_batch_with_expiries(simulation, [30, None, HOUR + 100, HOUR + 1000], "B")
    reboot_machine(simulation, downtime=HOUR, skew=YEAR)
    for consumer in simulation.consumers:
        consumer.paused = True
    simulation.machines["B"].boot()
    synchronize_clock(simulation)
    simulation.scheduler.run_for(120)
    assert [get_expired_count(machine) for machine in simulation.machines.values()] == [1, 1]
    assert [selection.mask for selection in simulation.machines["B"].broker.queues.find_entries(batch_id)] == [0b1010]


def test_retry_with_an_expiry_is_withheld(simulation: Simulation):
    batch_id = put_batch(simulation, expiry=MONTH)
    (delivery,) = get_deliveries(simulation)
    simulation.operators["A"].call(
        Settle([Settlement("atA", delivery.lease, batch_id, delivery.members, Verdict.RETRY)])
    )
    reboot_machine(simulation, downtime=60, skew=YEAR)
    assert get_batch_ids(simulation) == []
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == [batch_id]


def test_downtime_ages_only_older_messages_and_survives_a_restart(simulation: Simulation, node: Machine):
    put_batch(simulation, expiry=HOUR + 30)
    reboot_machine(simulation, downtime=HOUR, skew=0)
    newer_id = put_batch(simulation, expiry=60)
    synchronize_clock(simulation)
    node.kill()
    node.boot()
    simulation.scheduler.run_for(20)
    assert get_expired_count(node) == 0
    simulation.scheduler.run_for(6)
    assert (get_expired_count(node), get_batch_ids(simulation)) == (1, [newer_id])


def test_merging_old_credits_never_expires_a_message_early(simulation: Simulation, node: Machine, monkeypatch):
    monkeypatch.setattr(clock, "MAX_CREDITS", 2)
    batch_ids = []
    for remaining_hours in (4, 3, 2, 1):
        batch_ids.append(put_batch(simulation, expiry=remaining_hours * HOUR + 60))
        reboot_machine(simulation, downtime=HOUR, skew=0)
        synchronize_clock(simulation)
    assert get_oldest_age(node) == pytest.approx(4 * HOUR, abs=30)
    assert get_batch_ids(simulation) == batch_ids


@with_clock_skews
def test_retry_delays_and_ages_count_only_confirmed_downtime(simulation: Simulation, node: Machine, skew):
    due_id = retry_message(simulation, HOUR)
    retry_message(simulation, 3 * HOUR)
    reboot_machine(simulation, downtime=2 * HOUR, skew=skew)
    assert (get_batch_ids(simulation), get_oldest_age(node)) == ([], pytest.approx(0, abs=1))
    synchronize_clock(simulation)
    assert get_oldest_age(node) == pytest.approx(2 * HOUR, abs=10)
    (delivery,) = get_deliveries(simulation)
    settlement = Settlement("atA", delivery.lease, due_id, delivery.members, Verdict.RETRY, delay=10)
    simulation.operators["A"].call(Settle([settlement]))
    simulation.scheduler.run_for(9)
    assert get_batch_ids(simulation) == []
    simulation.scheduler.run_for(2)
    assert get_batch_ids(simulation) == [due_id]


@with_clock_skews
def test_request_keeps_its_timeout_through_a_reboot(simulation: Simulation, skew):
    sent_batch = simulation.publish([10], expiry=10, awaits=True)
    simulation.scheduler.run_for(4)
    simulation.machines["A"].broker.write_checkpoint()
    reboot_machine(simulation, downtime=0, skew=skew)
    assert simulation.operators["A"].call(GetAnswer(sent_batch.id, HOUR)) == []
    assert simulation.scheduler.now - sent_batch.put_at == pytest.approx(10, abs=0.1)


@with_clock_skews
@pytest.mark.parametrize("is_confirmed_at_bind", [True, False])
def test_peer_confirms_the_time_only_if_its_own_is_confirmed(
    simulation: Simulation, node: Machine, skew, is_confirmed_at_bind
):
    peer = simulation.machines["B"]
    put_batch(simulation, "B", expiry=HOUR)
    unexpired_id = put_batch(simulation, "B", expiry=MONTH)
    reboot_machine(simulation, downtime=2 * HOUR, skew=skew)
    peer.clocks.reboot()
    if not is_confirmed_at_bind:
        # Two wall clocks that agree confirm nothing.
        peer.clocks.step_wall_clock(skew)
        peer.boot()
        simulation.scheduler.run_for(4)
        assert node.broker.channels.initiator.sending_ends["B"].last_bound_at
        assert (simulation.checker.delivery_counts, get_expired_count(node)) == ({}, 0)
    peer.clocks.synchronize()
    peer.boot()
    simulation.scheduler.run_for(6)
    assert (list(simulation.checker.delivery_counts["B"]), get_expired_count(node)) == ([(unexpired_id, 0)], 1)


def test_connected_peer_is_notified_when_time_is_confirmed(simulation: Simulation, node: Machine):
    peer = simulation.machines["B"]
    put_batch(simulation, "B", expiry=MONTH)
    reboot_machine(simulation, downtime=60, skew=YEAR)
    peer.boot()
    simulation.run_until(lambda: node.broker.channels.initiator.sending_ends["B"].peer_bind, "the bind", step=0.01)
    node.clocks.synchronize()
    simulation.scheduler.run_for(0.6)
    assert get_metric(peer, "qmgr_clock_confirmed") == 1


def test_time_echoed_by_peer_does_not_replace_clock_reference(simulation: Simulation, node: Machine):
    node.clocks.step_wall_clock(YEAR)
    reference = node.broker.store.meta.time_reference
    simulation.machines["B"].boot()
    for _ in range(2):
        simulation.put("A", "B")
        simulation.scheduler.run_for(5)
    assert get_metric(simulation.machines["B"], "qmgr_clock_confirmed") == 1
    assert node.broker.store.meta.time_reference == reference


def test_transferred_ttl_is_reduced_by_downtime(simulation: Simulation, node: Machine):
    peer = simulation.machines["B"]
    put_batch(simulation, "B", expiry=HOUR + 20)
    reboot_machine(simulation, downtime=HOUR, skew=0)
    synchronize_clock(simulation)
    for consumer in simulation.consumers:
        consumer.paused = True
    peer.boot()
    simulation.scheduler.run_for(16)
    assert (get_expired_count(node), get_expired_count(peer)) == (0, 1)


def test_expiry_counts_a_suspend(simulation: Simulation, node: Machine):
    put_batch(simulation, expiry=15)
    unexpired_id = put_batch(simulation, expiry=25)
    suspend_machine(simulation, 20)
    assert (get_batch_ids(simulation), get_expired_count(node)) == ([unexpired_id], 1)


def test_timers_set_before_a_suspend_count_it_and_history_does_not(simulation: Simulation, node: Machine):
    batch_id = retry_message(simulation, HOUR)
    put_batch(simulation, "B", expiry=HOUR)
    deliveries = []
    simulation.operators["A"].send_request(Get("atA", 1, wait=MONTH), deliveries.extend)
    simulation.scheduler.run_for(0.1)
    suspend_machine(simulation, 2 * HOUR)
    simulation.scheduler.run_for(6)
    assert ([delivery.envelope.id for delivery in deliveries], get_expired_count(node)) == ([batch_id], 1)
    assert node.broker.store.clock.get_running_time() < 10_000


def test_expiry_is_logged_at_a_limited_rate(simulation: Simulation, node: Machine, caplog):
    for _ in range(20):
        put_batch(simulation, count=2, expiry=1)
    put_batch(simulation, "B", count=3, expiry=1)
    with caplog.at_level(logging.WARNING):
        simulation.scheduler.run_for(2)
    lines = [record.fields for record in caplog.records if record.message == "messages expired"]
    assert [(line["destination"], line["count"]) for line in lines] == [("atA@A", 2)] * 8 + [("atB@B", 3)]
