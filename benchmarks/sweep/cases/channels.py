"""Sweep cases for transfers between nodes."""

import shutil
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.bodies import KIB, MIB, BodyGenerator, DeliveryChecker, Load
from benchmarks.servers import wait_until
from benchmarks.sweep.fixtures import build_retail_network
from benchmarks.sweep.profiles import DEFAULT_PROFILE
from benchmarks.sweep.trial import Case, Trial, expect_equal
from benchmarks.systems.qmgr import QUEUE, QmgrPair
from benchmarks.transfer import get_window_size
from qmgr.api.fleet import ListNodes
from qmgr.api.operating import GetStatus, ReplayChannels
from qmgr.client.prepared import Outgoing

PUBLISH_COUNT = 100


def measure_transfer(trial: Trial, size: int = KIB, option: str = "") -> None:
    """Time messages of `size` bytes from the first put on A until all are stored on B."""
    pair = QmgrPair(trial.workspace, option=option)
    load = Load(trial.size, size, pair.partition_count)
    bodies = list(BodyGenerator(load).iter_bodies())

    def handle_body(checker: DeliveryChecker, body: bytes) -> bool:
        checker.check_body(body)
        return not checker.missing_count

    for _ in trial.iter_runs():
        with trial.time_step("put, until stored on B"):
            pair.client.put_pipelined(iter(bodies), get_window_size(load))
            wait_until(lambda: pair.get_depth() >= trial.size, "the messages to reach B", interval=0.002)
        pair.client.consume(partial(handle_body, checker := DeliveryChecker(load)), get_window_size(load))
        expect_equal("delivery error and remaining depth", (checker.first_error, pair.get_depth()), ("", 0))


def measure_replay(trial: Trial) -> None:
    """Time a channel replay. B still has every message, so it must discard them all as duplicates."""
    pair, start_time = QmgrPair(trial.workspace), datetime.now(UTC) - timedelta(minutes=1)
    client_a = pair.cluster.get_client("A")

    def wait_until_stored(count: int) -> None:
        wait_until(
            lambda: pair.get_depth() >= count and not client_a.call(GetStatus()).waiting, "B to confirm", interval=0.005
        )

    client_a.put_many(f"{QUEUE}@B", BodyGenerator(Load(trial.size)).iter_bodies())
    wait_until_stored(trial.size)
    for run in trial.iter_runs():
        sent_count = trial.size + run
        with trial.time_step("replay"):
            count = client_a.call(ReplayChannels("A.TO.B", start_time)).count
            client_a.put(f"{QUEUE}@B", b"follows the replay")
            wait_until_stored(sent_count + 1)
        expect_equal("numbers replayed and stored", (count, pair.get_depth()), (sent_count, sent_count + 1))


def measure_fan_out(trial: Trial) -> None:
    """Time publishes to `trial.size` offline shops, and the traces of those messages."""
    client, specs = (
        trial.start_node(build_retail_network(trial.size)).get_client("HQ"),
        DEFAULT_PROFILE.create_messages(PUBLISH_COUNT),
    )
    for run in trial.iter_runs():
        with trial.time_step(f"{PUBLISH_COUNT} publishes"):
            ids = [client.publish("price", spec.body, source="erp") for spec in specs]
        with trial.time_step(f"{PUBLISH_COUNT} traces"):
            copies = {len(client.trace(message_id)[0].copies) for message_id in ids}
        expect_equal("numbers of copies", copies, {trial.size})
        expect_equal("backlog", client.call(GetStatus()).waiting, (run + 1) * PUBLISH_COUNT * trial.size)


def measure_health(trial: Trial) -> None:
    """Time the health of `trial.size` offline shops, in the manager's status and in its list of nodes."""
    client = trial.start_node(build_retail_network(trial.size) | {"managed_by": "HQ"}).get_client("HQ")
    for _ in trial.iter_runs():
        with trial.time_step("status"):
            peers = client.call(GetStatus()).peers
        with trial.time_step("node list"):
            rows = client.call(ListNodes()).nodes
        expect_equal("numbers of peers and rows", (len(peers), len(rows)), (trial.size, trial.size))


def measure_superseding(trial: Trial) -> None:
    """Time a price list of `trial.size` keys for an offline shop, until it has superseded the previous one."""
    network = build_retail_network(1)
    network["classes"]["price"] = {"supersede": True}
    client = trial.start_node(network).get_client("HQ")
    prices = [Outgoing(b"2.50", {"key": f"item {index}"}) for index in range(trial.size)]
    client.publish_many("price", prices, source="erp")
    for _ in trial.iter_runs():
        with trial.time_step("publish, until superseded"):
            client.publish_many("price", prices, source="erp")
            wait_until(lambda: client.call(GetStatus()).waiting == trial.size, "the superseding", interval=0.01)


CASES = [
    Case("channels/1KiB", measure_transfer, 8000),
    Case("channels/16MiB", partial(measure_transfer, size=16 * MIB), 1),
    *(
        Case(f"channels/{option}", partial(measure_transfer, option=option), 5000)
        for option in ("dedupe-keys", "tls", "hop", *(["proxy"] if shutil.which("tinyproxy") else []))
    ),
    Case("channels/replay", measure_replay, 10_000),
    Case("channels/supersede", measure_superseding, 1000),
    Case("channels/fan-out", measure_fan_out, 30, "shops"),
    Case("channels/health", measure_health, 30, "shops"),
]
