"""Copies a Kafka topic to another through two nodes that are killed at random: `python -m tests.soak.kafka`."""

import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

import click

from tests.bridges.kafka.broker import run_kafka_broker
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.nodes import Network
from tests.soak.kills import kill_at_random, kill_bridge_processes, restart_node

KEY_COUNT = 50
NETWORK_FILE = """insecure = true
routes = [{{ class = "sale", source = "till", destination = "erp" }}]
classes.sale = {{}}
systems = {{ till.node = "SHOP", erp.node = "HQ" }}
nodes = {{ HQ.address = "<HQ>", SHOP = {{}} }}
kafka.sources.in = {{ brokers = ["{address}"], topic = "{input_topic}", system = "till", class = "sale" }}
kafka.destinations.out = {{ brokers = ["{address}"], topic = "{output_topic}", system = "erp" }}
"""


def run_soak(directory, broker, record_count, round_count, seed, *, kills_broker=True):
    """Write the input in `round_count` parts with a kill after each, check the output, and return the kill counts."""
    topics = {"input_topic": broker.create_unique_topic(3), "output_topic": broker.create_unique_topic(3)}
    part_size = -(-record_count // round_count)
    part_starts = iter(range(0, record_count, part_size))

    def write_next_part():
        start = next(part_starts, None)
        if start is None:
            return True
        for name, node in ("in", shop), ("out", hq):
            # That ends the backoff of a killed bridge.
            node.run_cli("kafka", "start", name)
        broker.produce_records(topics["input_topic"], [{"value": b"rolled back"}], transaction=True, is_aborted=True)
        numbers = range(start, min(start + part_size, record_count))
        records = [{"value": b"%d" % number, "key": b"%d" % (number % KEY_COUNT)} for number in numbers]
        broker.produce_records(topics["input_topic"], records)
        return False

    def restart_broker():
        broker.run_action("kill")
        broker.run_action("start")

    with closing(Network(directory, NETWORK_FILE.format(address=broker.address, **topics) + FAST_RETRIES)) as network:
        hq, shop = network.start("HQ", "SHOP")
        actions = {"broker": restart_broker} if kills_broker else {}
        for node in hq, shop:
            actions[node.name] = partial(restart_node, node)
            actions[f"{node.name} with its bridge"] = partial(restart_node, node, with_bridges=True)
            actions[f"bridge of {node.name}"] = partial(kill_bridge_processes, node)
        kill_counts = kill_at_random(actions, write_next_part, Random(seed), interval=0.1)

        def read_complete_output():
            records = broker.read_records(topics["output_topic"])
            return len({record.value() for record in records}) >= record_count and records

        wait_until(read_complete_output, hq.get_status, 600)
        hq.wait_for_depth("erp", 0)
        numbers = [int(record.value()) for record in broker.read_records(topics["output_topic"])]
        assert sorted(numbers, key=_get_key) == sorted(range(record_count), key=_get_key)
        assert not hq.get_queue("erp").failed
    return kill_counts


def _get_key(number):
    return number % KEY_COUNT


@click.command()
@click.option("--records", default=100_000, show_default=True)
@click.option("--rounds", default=50, show_default=True, help="The number of kills that are attempted.")
@click.option("--seed", default=0, show_default=True)
def main(records, rounds, seed):
    """Check that each committed record reaches the output topic once, in the order of its key."""
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, run_kafka_broker(Path(directory) / "kafka") as broker:
        kill_counts = run_soak(Path(directory), broker, records, rounds, seed)
    click.echo(f"{records:,} records arrived once in {time.monotonic() - started_at:.0f} s. Kills: {dict(kill_counts)}")


if __name__ == "__main__":
    main()
