import random
import time
from contextlib import ExitStack, closing
from itertools import count

import click

from tests.certificates.fixtures import (
    NETWORK_FILE,
    RenewingFleet,
    add_settings,
    create_released_ca,
    list_renewed_serials,
    wait_for_renewals,
)
from tests.harness import Network, wait_until
from tests.harness.delivery_checker import DeliveryChecker
from tests.soak.directory import create_run_directory

NAMES = ("HQ", "REGION", "SHOP1", "SHOP2")
#: The origin, and the queue and node that it puts to.
STREAMS = (
    ("SHOP1", "ORDERS", "HQ"),
    ("SHOP2", "ORDERS", "HQ"),
    ("HQ", "PRICES", "SHOP1"),
    ("HQ", "PRICES", "SHOP2"),
)
ROUND_INTERVAL = 0.2
MESSAGES_PER_PUT = 10


def run_traffic(fleet, duration, kill_count, rng):
    """Put and get messages for `duration` seconds, and kill a node `kill_count` times. Returns the checkers."""
    checkers = {(queue, name): DeliveryChecker() for _, queue, name in STREAMS}
    start_time = time.monotonic()
    kill_times = [start_time + duration * (index + rng.random() / 2) / kill_count for index in range(kill_count)]
    while time.monotonic() < start_time + duration:
        for origin, queue, name in STREAMS:
            outcome = checkers[queue, name].put_messages(fleet[origin].client, f"{queue}@{name}", MESSAGES_PER_PUT, 100)
            assert outcome == "accepted", f"A put on {origin} was {outcome}"
        if kill_times and time.monotonic() > kill_times[0]:
            del kill_times[0]
            node = fleet[rng.choice(NAMES)]
            node.kill()
            node.start()
        for (queue, name), checker in checkers.items():
            messages = fleet[name].client.get(queue, 10_000)
            fleet[name].client.ack(messages)
            checker.record_received(messages)
        time.sleep(ROUND_INTERVAL)
    return checkers


def assert_renewed(node, min_renewal_count):
    wait_for_renewals(node, max(min_renewal_count, 1))
    wait_until(lambda: node.get_status().certificate_expires.timestamp() > time.time(), f"{node.name}'s renewal")
    assert not node.get_status().dead, f"{node.name} has dead letters"
    assert "Traceback" not in node.log_path.read_text(), f"{node.name} has logged a traceback"


@click.command(context_settings={"show_default": True})
@click.option("--lifetime", type=click.IntRange(10), default=60, help="The seconds that a certificate lasts.")
@click.option("--duration", type=click.IntRange(10), default=600, help="The seconds of traffic.")
@click.option(
    "--grace",
    type=click.IntRange(0),
    default=0,
    help="Seconds that HQ adds to the other nodes' certificates, so that a stalled machine loses none.",
)
@click.option("--kills", type=click.IntRange(0), default=0, help="The number of times to kill a daemon.")
@click.option("--released-ca", is_flag=True, help="Use a CA as release 0.1.0 created it.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="The random seed of the kills.")
def soak(lifetime, duration, grace, kills, released_ca, seed):
    """Run a fleet with a hop on short-lived certificates and without the CA's key, and check every message."""
    with create_run_directory(seed) as directory, ExitStack() as cleanup:
        numbers = count()

        def create_network(text, addresses=None):
            return cleanup.enter_context(closing(Network(directory / f"machine{next(numbers)}", text, addresses)))

        text = f'{NETWORK_FILE}[defaults.node]\ncertificate_lifetime = "{lifetime}s"\n'
        fleet = RenewingFleet(create_network, text, **({"create_ca": create_released_ca} if released_ca else {}))
        for name in NAMES[1:]:
            text = add_settings(text, name, f'certificate_lifetime = "{lifetime + grace}s"')
        fleet.network.write(text)
        fleet.hq.run_cli("tls", "issuer")
        # The first certificates last longer, so that they outlast a slow start. They still renew by `lifetime`.
        for name in NAMES:
            fleet.issue_certificate(name, days=(lifetime + grace + 30) / 86400)
        (fleet.ca_dir / "ca.key").unlink()
        fleet.start(*NAMES)
        checkers = run_traffic(fleet, duration, kills, random.Random(seed))
        for (queue, name), checker in checkers.items():
            checker.drain_queue(fleet[name], queue)
            checker.assert_delivered()
        for name in NAMES:
            assert_renewed(fleet[name], duration // lifetime)
        renewal_count = sum(len(list_renewed_serials(fleet[name])) for name in NAMES)
    message_count = sum(len(checker.received) for checker in checkers.values())
    print(
        f"Passed: {message_count:,} messages arrived once, in order and intact, through {renewal_count} "
        f"renewals and {kills} kills."
    )


soak()
