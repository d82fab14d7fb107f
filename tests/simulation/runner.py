"""Runs the schedule of one seed: generates a network, traffic and faults, then drains the queues and checks."""

import logging
import traceback
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tests.harness.steps import limit_steps
from tests.simulation import configs
from tests.simulation.faults import COMMIT_DELAYS, DAMAGE, REWINDS, WEIGHTS, Faults
from tests.simulation.ha.faults import HaFaults
from tests.simulation.ha.simulation import HaOptions, HaSimulation
from tests.simulation.scheduler import Scheduler, Violation
from tests.simulation.simulation import Simulation

BURST_COUNT = 10
EXPIRIES = (0.05, 1.5, 6.0, 86400.0)
DELAYS = (0.02, 1.0, 4.0, 9.0)
ALL_WEIGHTS = WEIGHTS | REWINDS | DAMAGE


class ScheduleResult(NamedTuple):
    seed: int
    scheduler: Scheduler
    failure: str | None
    has_ha: bool = False

    def format_failure(self):
        options = f"{'--ha ' * self.has_ha}--seed {self.seed} --trace"
        return f"seed {self.seed}: {self.failure}\nReplay it: python -m tests.simulation {options}"


def run_schedule(seed, *, has_ha=False):
    """Run the schedule of `seed`, and return its result. An exception is reported as the result's `failure`.

    With `has_ha`, one node has several instances, and the faults are those that cause or disturb failovers.
    """
    scheduler, failure = Scheduler(seed), None
    # Formatting the nodes' warnings would take longer than the run.
    logging.disable(logging.ERROR)
    try:
        with ExitStack() as cleanup:
            if has_ha:
                _simulate_failovers(scheduler)
            else:
                _simulate(scheduler, cleanup, has_small_steps=seed % 2 == 1)
    except Violation as violation:
        failure = str(violation)
    except Exception:
        failure = traceback.format_exc(-6)
    finally:
        logging.disable(logging.NOTSET)
    return ScheduleResult(seed, scheduler, failure, has_ha)


def _simulate(scheduler, cleanup, *, has_small_steps):
    choice = scheduler.random.choice
    config_options = configs.ConfigOptions(
        topology=choice(list(configs.TOPOLOGIES)),
        history=choice((configs.LONG_HISTORY, configs.LONG_HISTORY, 2, 8)),
        history_bytes=choice((1 << 30, 1 << 30, 40_000)),
        max_bytes=choice((1 << 20, 2 << 20)),
        max_depth=choice((2, 7)),
    )
    scheduler.log_event(config_options)
    with Simulation(
        config_options,
        scheduler,
        latency=choice((0.001, 0.02, 0.15)),
        rate=choice((1e5, 1e7)),
        run_receivers=choice(("", "", "", "B", "H")),
    ) as simulation:
        # With fewer rewinds, the checker permits fewer losses and duplicates.
        rewind_count, damage_count = choice((0, 0, 1, 1, 2, 3, 9)), choice((0, 0, 1, 1, 3))
        faults = Faults(simulation, rewinds=rewind_count, damage_count=damage_count)
        if has_small_steps:
            # Faults then interrupt long operations.
            cleanup.enter_context(limit_steps(1))
        weights = _draw_faults(scheduler)
        _run_and_check(simulation, simulation.machines.values(), faults, weights)


def _simulate_failovers(scheduler):
    choice = scheduler.random.choice
    config_options = configs.ConfigOptions(topology=choice(list(configs.TOPOLOGIES)), max_depth=choice((2, 7)))
    topology = configs.TOPOLOGIES[config_options.topology]
    ha_options = HaOptions(
        node=choice("AA" + topology.reachable + topology.unreachable),
        instance_count=choice((1, 2, 2, 2, 3, 3)),
        lease_seconds=choice((2.0, 2.0, 8.0)),
        database_latency=choice((0.0005, 0.005, 0.04)),
    )
    scheduler.log_event(config_options, ha_options)
    with HaSimulation(config_options, ha_options, scheduler, latency=choice((0.001, 0.02, 0.15))) as simulation:
        faults = HaFaults(simulation, tail_loss_count=choice((0, 0, 1, 1, 2)))
        machines = dict.fromkeys([*simulation.machines.values(), *simulation.instances])
        _run_and_check(simulation, machines, faults, faults.draw_weights())


def _run_and_check(simulation: Simulation, machines, faults, weights):
    scheduler, choice = simulation.scheduler, simulation.scheduler.random.choice
    for machine in machines:
        machine.disk.max_delay = choice(COMMIT_DELAYS)
        if scheduler.draw_boolean(0.6):
            machine.clocks.start_time_service()
    for consumer in simulation.consumers:
        consumer.fault_probability = choice((0.0, 0.3))
        consumer.transaction_count = choice((0, 0, 3))
    for _ in range(BURST_COUNT):
        _run_burst(simulation, faults, weights)
        scheduler.run_for(scheduler.random.expovariate(choice((0.5, 3))))
    faults.end_all()
    simulation.drain()
    simulation.check_guarantees()


def _draw_faults(scheduler):
    """Return the weights of a random subset of the faults, so that rare faults coincide more often."""
    default_probability = scheduler.random.choice((0.2, 0.6))
    probabilities = {"restore": 0.9, "cancel_messages": 0.6, "repeat_dedupe_keys": 0.5, "crash_at_commit": 0.6}
    probabilities |= dict.fromkeys(DAMAGE, 0.7)
    weights = {
        fault: weight
        for fault, weight in ALL_WEIGHTS.items()
        if scheduler.draw_boolean(probabilities.get(fault, default_probability))
    }
    return weights or ALL_WEIGHTS


def _run_burst(simulation: Simulation, faults, weights):
    """Schedule puts and faults within a few round trips of each other, where they interfere."""
    scheduler = simulation.scheduler
    random, duration = scheduler.random, 4 * simulation.network.latency + 0.01
    for _ in range(random.randint(1, 3)):
        scheduler.call_later(random.uniform(0, duration), _put_random_batch, simulation)
    for machine in simulation.machines.values():
        if faults.remaining_rewind_count and scheduler.draw_boolean(0.4):
            scheduler.call_later(random.uniform(0, duration), faults.back_up, machine)
    for fault in random.choices(list(weights), list(weights.values()), k=random.randint(0, 4)):
        scheduler.call_later(random.uniform(0, duration), faults.inject, fault)
    scheduler.run_for(duration)


def _put_random_batch(simulation: Simulation):
    scheduler, choice = simulation.scheduler, simulation.scheduler.random.choice
    if scheduler.draw_boolean(0.3):
        _put_mixed_batch(simulation)
        return
    if scheduler.draw_boolean(0.1):
        simulation.producers["A"].send_transaction([], [_draw_mixed_options(simulation) for _ in range(2)])
        return
    if scheduler.draw_boolean(0.1):
        sizes = [choice((20_000, 60_000, 60_000, 270_000))]
    else:
        sizes = [choice((0, 30, 1500)) for _ in range(choice((1, 1, 3, 9)))]
    options = {"priority": choice((4, 4, 4, 7)), "expiry": choice((*[None] * 7, *EXPIRIES))}
    options["with_dedupe_keys"] = scheduler.draw_boolean(0.4)
    if scheduler.draw_boolean(0.15):
        simulation.publish(sizes, **options)
    else:
        origin, destination = (
            "AB" if scheduler.draw_boolean(0.7) else scheduler.random.sample(list(simulation.machines), 2)
        )
        queue = configs.SMALL if scheduler.draw_boolean(0.35) else None
        simulation.put(origin, destination, sizes, queue=queue, upload=scheduler.draw_boolean(0.1), **options)


def _put_mixed_batch(simulation: Simulation):
    scheduler, options = simulation.scheduler, _draw_mixed_options(simulation)
    sizes = [20_000 if scheduler.draw_boolean(0.1) else scheduler.random.choice((0, 30, 1500)) for _ in options]
    simulation.producers["A"].put(options, sizes, with_dedupe_keys=scheduler.draw_boolean(0.4))


def _draw_mixed_options(simulation: Simulation):
    """Return the options of messages on A that differ in queue, node, class, source, priority, expiry and schedule."""
    scheduler, choice = simulation.scheduler, simulation.scheduler.random.choice
    target_factories = [
        partial(simulation.create_put_options, "B"),
        partial(simulation.create_put_options, "B", configs.SMALL),
        partial(simulation.create_put_options, choice([name for name in simulation.machines if name != "A"])),
        partial(simulation.create_publish_options, "news", "atA"),
        partial(simulation.create_publish_options, "price", "atA"),
        partial(simulation.create_publish_options, "price", "tillA"),
    ]
    target_factories = scheduler.random.sample(target_factories, choice((1, 2, 3, 6)))
    priorities, expiries = choice(((4,), (4,), (4, 4, 7))), choice(((None,), (1.5,), *[(None, *EXPIRIES)] * 3))
    options = []
    for _ in range(choice((2, 3, 6))):
        options += [choice(target_factories)(priority=choice(priorities), expiry=choice(expiries))] * choice((1, 1, 3))
    if scheduler.draw_boolean(0.3):
        schedules = [{}, {"delay": choice(DELAYS)}, {"delay": choice(DELAYS)}]
        schedules.append({"deliver_at": scheduler.now + choice(DELAYS)})
        options = [message._replace(**choice(schedules)) for message in options]
    return options
