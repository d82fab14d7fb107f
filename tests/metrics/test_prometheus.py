"""A real Prometheus scrapes a manager and a managed node, using conf/ with shorter intervals."""

import re
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.harness import wait_until
from tests.harness.fault_proxy import FaultProxy
from tests.harness.files import FAST_RETRIES
from tests.metrics.conf import DASHBOARD, PROMETHEUS, ROOT, RULES, needs_prometheus

pytestmark = [needs_prometheus, pytest.mark.slow]

#: SHOP2 is not scraped, so its metrics come from HQ. Nothing listens at the Kafka broker's address.
NETWORK_FILE = f"""managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<PROXY>"
listen = "<HQ>"
http = "<HQ_HTTP>"
[nodes.HQ.queues.ORDERS]
max_depth = 1000
[nodes.SHOP1]
http = "<SHOP1_HTTP>"
[nodes.SHOP1.queues.PRICES]
[nodes.SHOP2]
max_bytes = "4MiB"
[nodes.SHOP2.queues.PRICES]
[systems.lake]
node = "HQ"
[kafka.destinations.out]
brokers = ["<UNUSED>"]
topic = "orders"
system = "lake"
"""
VARIABLES = {"job": "qmgr", "node": "HQ", "shop": "SHOP2", "__range": "1h", "__rate_interval": "1m"}


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, path, **parameters):
        response = self._http.get(path, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/-/ready").status_code == 200

    def query(self, expression):
        return self.get("/api/v1/query", query=expression)["result"]

    def wait_for_alert(self, name, summaries):
        """Wait until the firing alerts called `name` have exactly the prefixes in `summaries`."""

        def get_firing_summaries():
            alerts = [item for item in self.get("/api/v1/alerts")["alerts"] if item["labels"]["alertname"] == name]
            return sorted(item["annotations"]["summary"] for item in alerts if item["state"] == "firing")

        def has_expected_summaries():
            return len(firing_summaries := get_firing_summaries()) == len(summaries) and all(
                map(str.startswith, firing_summaries, summaries)
            )

        wait_until(
            has_expected_summaries,
            lambda: f"{name} to have the summaries {summaries}, but it has {get_firing_summaries()}",
        )


@pytest.fixture(scope="module")
def monitored_fleet(module_network):
    net = module_network(NETWORK_FILE)
    net.issue_certificates()
    job = (PROMETHEUS / "prometheus.yml").read_text().replace("30s", "1s")
    shop = f'["{net.get_address("SHOP1_HTTP")}"]\n        labels: {{node: SHOP1}}\n      - targets: '
    job = job.replace('["127.0.0.1:9414"]', f'{shop}["{net.get_address("HQ_HTTP")}"]')
    (net.directory / "prometheus.yml").write_text(job)
    (net.directory / "qmgr.rules.yml").write_text(re.sub(r" +for: \w+\n", "", RULES).replace("> 15 * 60", "> 0"))
    address = net.get_address("PROMETHEUS")
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=var/prometheus"]
    with (
        FaultProxy(net.get_address("PROXY"), net.get_address("HQ")) as proxy,
        httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as http,
        subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=net.directory) as server,
    ):
        try:
            hq, shop1, shop2 = net.start("HQ", "SHOP1", "SHOP2")
            prometheus = Prometheus(http)
            wait_until(prometheus.is_ready)
            wait_until(lambda: len(prometheus.query("up == 1 or qmgr_peer_free_bytes")) == 4)
            yield SimpleNamespace(net=net, hq=hq, shop1=shop1, shop2=shop2, proxy=proxy, prometheus=prometheus)
        finally:
            server.kill()


@pytest.fixture
def cut_link(monitored_fleet):
    monitored_fleet.proxy.stop_listening()
    monitored_fleet.shop1.wait_for_state("SHOP1.TO.HQ", "retrying")
    wait_until(lambda: monitored_fleet.hq.get_channel("HQ.TO.SHOP2").state != "running")
    monitored_fleet.shop1.client.put("ORDERS@HQ", b"an order")
    monitored_fleet.hq.client.put("PRICES@SHOP2", b"a price")
    yield
    monitored_fleet.proxy.clear_faults()


def test_link_failure_fires_alert_at_each_end_with_backlog_until_reconnection(monitored_fleet, request):
    prometheus = monitored_fleet.prometheus
    wait_until(lambda: {item["metric"]["alertname"] for item in prometheus.query("ALERTS")} == {"QmgrBridgeFailing"})
    request.getfixturevalue("cut_link")
    prometheus.wait_for_alert(
        "QmgrChannelDown",
        [
            "HQ.TO.SHOP2 on HQ has no connection. Messages waiting: 1.",
            "SHOP1.TO.HQ on SHOP1 has no connection. Messages waiting: 1.",
        ],
    )
    monitored_fleet.proxy.clear_faults()
    prometheus.wait_for_alert("QmgrChannelDown", [])


def test_unscraped_node_fires_alerts_through_manager(monitored_fleet):
    client = monitored_fleet.shop2.client
    client.put("PRICES", b"that nobody takes")
    client.put("PRICES", b"bad", priority=9)
    client.fail(client.get("PRICES")[0], "no such product")
    monitored_fleet.prometheus.wait_for_alert("QmgrMessagesFailed", ["Failed messages on SHOP2: 1."])
    while "space" not in [problem.subject for problem in monitored_fleet.shop2.get_status().problems]:
        client.put("PRICES", bytes(30_000))
    monitored_fleet.prometheus.wait_for_alert("QmgrSpaceLow", ["The store of SHOP2 has only"])
    wait_until(lambda: monitored_fleet.prometheus.query('qmgr_peer_local_oldest_age_seconds{peer="SHOP2"} > 0'))


def test_every_dashboard_query_returns_data(monitored_fleet, cut_link):
    prometheus = monitored_fleet.prometheus
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", substitute_variables(variable["query"])).groups()
        assert VARIABLES[variable["name"]] in prometheus.get(f"/api/v1/label/{label}/values", **{"match[]": series})

    def has_data(target):
        if target.get("instant"):
            return any(item["value"][1] != "NaN" for item in prometheus.query(substitute_variables(target["expr"])))
        time_range = {"start": time.time() - 10, "end": time.time(), "step": 1}
        result_series = prometheus.get("/api/v1/query_range", query=substitute_variables(target["expr"]), **time_range)[
            "result"
        ]
        return any(value != "NaN" for item in result_series for _, value in item["values"])

    targets = [target for panel in DASHBOARD["panels"] if panel["type"] != "row" for target in panel["targets"]]
    assert targets
    for target in targets:
        if "qmgr_ha_" in target["expr"]:
            # No node here is highly available. tests/ha/test_monitoring.py checks the names of those metrics.
            assert not has_data(target)
        else:
            wait_until(lambda target=target: has_data(target), target["expr"])


def test_every_rule_evaluates_and_uses_existing_metrics(monitored_fleet):
    get_data = monitored_fleet.prometheus.get
    wait_until(
        lambda: {rule["health"] for group in get_data("/api/v1/rules")["groups"] for rule in group["rules"]} == {"ok"}
    )
    # tests/ha/test_monitoring.py checks those of a highly available node.
    referenced_metrics = set(re.findall(r"(?:node:)?qmgr_(?!ha_)\w+", RULES))
    # These metrics have no sample without a backlog, a backup, a fault, a source or an issuer, but are always declared.
    exposition = httpx.get(f"http://{monitored_fleet.net.get_address('HQ_HTTP')}/metrics", trust_env=False).text
    prefixes = "backlog|last_backup|peer_fact|channel_fact|part_rejected|(?:peer_)?certificate_renewal"
    declared_metrics = set(re.findall(rf"^# TYPE (qmgr_(?:{prefixes})_\w+)", exposition, re.MULTILINE))

    def find_missing_metrics():
        return referenced_metrics - declared_metrics - set(get_data("/api/v1/label/__name__/values"))

    wait_until(lambda: not find_missing_metrics(), find_missing_metrics)


def test_manager_metrics_pass_promtool_and_are_documented(monitored_fleet):
    text = httpx.get(f"http://{monitored_fleet.net.get_address('HQ_HTTP')}/metrics", trust_env=False).text
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    names = re.findall(r"^# TYPE (?:qmgr_peer_)?(\w+)", text, re.MULTILINE)
    assert [name for name in names if not re.search(f"`(qmgr_peer_)?{name}`", manual)] == []


def substitute_variables(expression):
    return re.sub(r"\$([a-z_]+)", lambda match: VARIABLES[match[1]], expression)
