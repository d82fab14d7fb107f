"""Scheduled messages through reboots, suspends and wrong clocks, and at a peer that cannot schedule them."""

import pytest

from qmgr.api import ids
from qmgr.api.operating import ChangeMessages, ListChannels, Trace
from qmgr.store.schedule import MessageSchedule
from qmgr_channels.states import State
from tests.simulation.configs import ConfigOptions
from tests.simulation.faults import YEAR
from tests.simulation.scheduler import Violation
from tests.simulation.simulation import Simulation
from tests.simulation.test_clocks import (
    CONFIRMATION_TIMEOUT_SECONDS,
    get_batch_ids,
    reboot_machine,
    simulation,  # noqa: F401
    suspend_machine,
    synchronize_clock,
)

# ruff: noqa: F811


def put_scheduled(simulation: Simulation, destination="A", priority=4, **schedule):
    options = simulation.create_put_options(destination, priority=priority)._replace(**schedule)
    sent_batch = simulation.producers["A"].put([options], [10])
    simulation.run_until(lambda: sent_batch.accepted, "the put", step=0.002)
    return sent_batch.id


def put_both_kinds(simulation: Simulation, seconds):
    """Return the batch ids of a message with a delay, and of one with a delivery time."""
    deliver_at = simulation.scheduler.now + seconds
    return put_scheduled(simulation, delay=seconds), put_scheduled(simulation, deliver_at=deliver_at)


@pytest.mark.parametrize("skew", [-20 * YEAR, YEAR])
def test_downtime_counts_once_the_time_is_confirmed(simulation: Simulation, skew):
    due_ids, later_ids = put_both_kinds(simulation, 60), put_both_kinds(simulation, 120)
    reboot_machine(simulation, downtime=100, skew=skew)
    assert get_batch_ids(simulation) == []
    synchronize_clock(simulation)
    assert set(get_batch_ids(simulation)) == set(due_ids)
    simulation.scheduler.run_for(15)
    assert set(get_batch_ids(simulation)) == set(later_ids)


def test_downtime_does_not_shorten_a_delay_that_began_after_it(simulation: Simulation):
    reboot_machine(simulation, downtime=100, skew=0)
    batch_id = put_scheduled(simulation, delay=10)
    synchronize_clock(simulation)
    assert get_batch_ids(simulation) == []
    simulation.scheduler.run_for(4.1)
    assert get_batch_ids(simulation) == [batch_id]


def test_offline_node_uses_its_wall_clock_for_delivery_times_only(simulation: Simulation):
    delayed_id, timed_id = put_both_kinds(simulation, 40)
    simulation.machines["A"].clocks.is_synchronized = False
    reboot_machine(simulation, downtime=100, skew=0)
    assert get_batch_ids(simulation) == []
    simulation.scheduler.run_for(CONFIRMATION_TIMEOUT_SECONDS + 1)
    assert get_batch_ids(simulation) == [timed_id]
    simulation.scheduler.run_for(20)
    assert get_batch_ids(simulation) == [delayed_id]


@pytest.mark.parametrize("step", [-YEAR, YEAR])
def test_step_of_a_confirmed_clock_changes_nothing(simulation: Simulation, step):
    batch_ids = put_both_kinds(simulation, 20)
    simulation.machines["A"].clocks.step_wall_clock(step)
    simulation.scheduler.run_for(19.9)
    assert get_batch_ids(simulation) == []
    simulation.scheduler.run_for(0.2)
    assert set(get_batch_ids(simulation)) == set(batch_ids)


def test_suspend_counts(simulation: Simulation):
    batch_ids = put_both_kinds(simulation, 60)
    suspend_machine(simulation, 100)
    simulation.scheduler.run_for(6)
    assert set(get_batch_ids(simulation)) == set(batch_ids)


def test_peer_without_the_feature_blocks_one_subqueue_until_the_message_is_due_or_cancelled():
    with Simulation(ConfigOptions(), run_receivers="B") as simulation:
        operator, delivery_counts = simulation.operators["A"], simulation.checker.delivery_counts
        delayed_id, next_id = put_scheduled(simulation, "B", delay=20), put_scheduled(simulation, "B")
        cancelled_id = ids.format_message_id(put_scheduled(simulation, "B", priority=5, delay=YEAR), 0)
        unblocked_id = put_scheduled(simulation, "B", priority=5)
        other_id = put_scheduled(simulation, "B", priority=7)
        simulation.scheduler.run_for(10)
        assert list(delivery_counts["B"]) == [(other_id, 0)]
        (channel,) = [channel for channel in operator.call(ListChannels()) if channel.pending]
        assert (channel.state, len(channel.held)) == (State.PAUSED, 2)
        assert "Upgrade B" in channel.reason
        assert "a delay or a delivery time" in operator.call(Trace(cancelled_id))[0].copies[0].reason
        assert operator.call(ChangeMessages("cancel", ids=[cancelled_id])).count == 1
        simulation.scheduler.run_for(13)
        assert [batch_id for batch_id, _ in delivery_counts["B"]] == [other_id, unblocked_id, delayed_id, next_id]
        assert not any(channel.held or channel.pending for channel in operator.call(ListChannels()))


def test_checker_detects_an_early_delivery(monkeypatch):
    monkeypatch.setattr(MessageSchedule, "partition_messages", lambda self, entry, mask: (mask, 0))
    with Simulation(ConfigOptions()) as simulation, pytest.raises(Violation, match="early"):
        put_scheduled(simulation, "B", delay=20)
        simulation.drain()
