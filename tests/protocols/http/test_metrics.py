"""The endpoints /metrics and /healthz."""

import shutil
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from qmgr import config
from qmgr.api.metrics import build_scalar_metric
from qmgr.api.reports import PartInfo
from qmgr.daemon import lifecycle
from qmgr.metrics import exposition, node
from qmgr.queues.counters import Counters
from qmgr.server.service import Service
from qmgr_channels.states import State
from tests.harness import wait_until
from tests.harness.files import ONE_NODE
from tests.protocols.http.fixtures import ESCAPED_QUEUE, assert_success


def parse_metrics(text):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def get_values(name, **labels):
        return [item.value for item in samples if item.name == name and labels.items() <= item.labels.items()]

    return get_values


def scrape_metrics(server):
    return parse_metrics(server.anonymous.get("/metrics").text)


def test_health_check_requires_no_token(server):
    assert assert_success(server.anonymous.get("/healthz")) == {"status": "ok", "node": "HQ"}


def test_channel_metrics_show_backlog_then_traffic(server):
    channel = {"channel": "HQ.TO.SHOP1"}
    server.node.client.put_many("PRICES@SHOP1", [b"x"] * 3)
    wait_until(lambda: scrape_metrics(server)("qmgr_channel_state", state="retrying", **channel) == [1])
    get_values = scrape_metrics(server)
    assert sorted(get_values("qmgr_channel_state", **channel)) == [0] * (len(State) - 1) + [1]
    assert get_values("qmgr_channel_pending_messages", **channel) == [3]
    assert get_values("qmgr_queue_depth", queue="SHOP1", kind="transmission") == [3]
    assert get_values("qmgr_channel_retries_total", **channel)[0] >= 1

    server.network.start("SHOP1")
    server.node.wait_for_depth("SHOP1", 0)
    get_values = scrape_metrics(server)
    assert get_values("qmgr_channel_state", state="running", **channel) == [1]
    assert get_values("qmgr_channel_messages_total", **channel) == [3]
    assert get_values("qmgr_channel_oldest_message_age_seconds", **channel) == [0]


def test_puts_and_commits_are_counted_for_escaped_queue_name(server):
    get_values_before = scrape_metrics(server)
    for _ in range(2):
        server.node.client.put(ESCAPED_QUEUE, b"x", dedupe_key="once")
    get_values_after = scrape_metrics(server)
    assert get_values_after("qmgr_queue_depth", queue=ESCAPED_QUEUE) == [1]
    assert (
        get_values_after("qmgr_messages_accepted_total")[0] == get_values_before("qmgr_messages_accepted_total")[0] + 1
    )
    assert get_values_after("qmgr_messages_duplicate_total") == [1]
    commits = get_values_after("qmgr_commit_duration_seconds_count")
    assert (
        commits
        == get_values_after("qmgr_commit_duration_seconds_bucket", le="+Inf")
        > get_values_before("qmgr_commit_duration_seconds_count")
    )


def test_every_counter_has_a_metric():
    assert set(node._COUNTER_METRICS) == {field.name for field in fields(Counters)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool, from Prometheus, is not installed")
def test_promtool_accepts_metrics(server):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=server.anonymous.get("/metrics").content, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


async def test_service_adds_metrics_only_to_its_own_node(network, nursery):
    stop_event, state = trio.Event(), 'down\n"} 1\nforged 1'

    class WebService(Service):
        def get_metrics(self):
            return [build_scalar_metric("qmgr_peers", "Peers.", 2)]

        def get_states(self):
            return [PartInfo("web", "source", state, "", datetime.now(UTC), False, 7)]

    runtimes = [
        await nursery.start(lifecycle.serve_node, config.load_network(network(ONE_NODE).path), "HQ", stop_event)
        for _ in range(2)
    ]
    await runtimes[0].start_service(WebService())
    get_first_values, get_second_values = (
        parse_metrics(exposition.render_metrics(list(runtime.broker.status.get_metrics())).decode())
        for runtime in runtimes
    )
    assert (get_first_values("qmgr_peers"), get_first_values("qmgr_part_lag_messages", part="web")) == ([2], [7])
    assert (
        get_first_values("qmgr_part_state", state=state),
        get_first_values("qmgr_part_healthy"),
        get_first_values("forged"),
    ) == ([1], [0], [])
    assert get_second_values("qmgr_peers") == get_second_values("qmgr_part_state") == []
    stop_event.set()


@pytest.mark.slow
def test_prometheus_client_is_not_imported_without_http():
    program = "import sys, qmgr, qmgr.daemon.lifecycle; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
