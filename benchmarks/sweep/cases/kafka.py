"""Sweep cases for both directions of the Kafka bridge, with a real broker."""

import secrets
import shutil
from functools import cache
from importlib.util import find_spec

from benchmarks.servers import TIMEOUT_SECONDS, wait_until
from benchmarks.sweep.fixtures import RECEIVE_TIMEOUT_SECONDS, build_local_network, expect_empty
from benchmarks.sweep.profiles import MessageChecker, MessageProfile, create_profile_cases
from benchmarks.sweep.trial import Trial, expect_equal
from benchmarks.workspaces import CACHE_DIRECTORY, Workspace


def get_skip_reason() -> str | None:
    """Return the missing dependencies as text, or None if a broker can be started."""
    if find_spec("confluent_kafka") and shutil.which("java") and any(CACHE_DIRECTORY.glob("kafka/*/*.jar")):
        return None
    return "it needs java, the extra `kafka`, and a broker from `scripts/kafka-broker fetch`."


@cache
def _get_broker(workspace: Workspace) -> str:
    # Imported lazily because the module requires confluent-kafka, an optional dependency.
    from benchmarks.interfaces.kafka import start_broker

    return start_broker(workspace)


def measure_round_trip(trial: Trial, profile: MessageProfile) -> None:
    """Time messages from the inbox of `till`, through a destination, a topic and a source, to the inbox of `erp`."""
    topic = {"brokers": [_get_broker(trial.shared_workspace)], "topic": secrets.token_hex(8), "system": "till"}
    bridges = {"destinations": {"out": topic}, "sources": {"in": topic | {"class": "order"}}}
    cluster = trial.start_node(build_local_network() | {"kafka": bridges})
    client = cluster.get_client("HQ")
    client.publish("invoice", b"primer", source="erp")
    warm_up_messages = client.get("erp", wait=TIMEOUT_SECONDS)
    expect_equal("number of warm-up messages", len(warm_up_messages), 1)
    client.ack(warm_up_messages)
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        bodies: list[bytes] = []
        with trial.time_step("publish, to a topic and back, get"):
            for _queue, body, options in specs:
                client.publish_nowait("invoice", body, source="erp", **options)
            while len(bodies) < trial.size and (messages := client.get("erp", 1000, RECEIVE_TIMEOUT_SECONDS)):
                bodies += [message.body for message in messages]
                client.ack(messages)
        MessageChecker(profile, specs).check_bodies(bodies)
        wait_until(lambda: not cluster.get_depth("HQ", "till"), "the destination's last ack")
        expect_empty(client)


CASES = create_profile_cases(
    "kafka",
    measure_round_trip,
    {"64B": 5000, "64KiB": 100, "headers": 2000, "keys": 2000},
    get_skip_reason=get_skip_reason,
)
