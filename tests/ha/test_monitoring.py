"""`GET /v1/ha`, and the metrics that the alerts and the manual name."""

import re
import subprocess

import httpx
import pytest

from qmgr.api.tokens import CreateToken, Scope
from tests.harness.ha import HA_TABLES
from tests.harness.pages import ROOT
from tests.harness.waiting import wait_until
from tests.metrics.conf import DASHBOARD, RULES, needs_prometheus

pytestmark = pytest.mark.slow
NETWORK = "insecure = true\n" + HA_TABLES.replace('-a"\n', '-a"\nhttp = "<a>"\n').replace(
    '-b"\n', '-b"\nhttp = "<b>"\n'
)


def fetch_path(instance, path, **options):
    return httpx.get(f"http://{instance.network.get_address(instance.instance_name)}{path}", timeout=40, **options)


def test_endpoint_and_metrics_report_a_missing_standby(ha_cluster):
    active, standby = ha_cluster(NETWORK).start("a", "b")
    headers = {"Authorization": f"Bearer {active.client.call(CreateToken('reader', Scope.READ)).token}"}

    def fetch_roles():
        status = fetch_path(active, "/v1/ha", headers=headers).json()
        assert (status["node"], status["instance"], status["role"]) == ("HQ", active.instance_name, "active")
        return {info["name"]: (info["role"], info["ready"]) for info in status["instances"]}

    active_role = {active.instance_name: ("active", False)}
    wait_until(lambda: fetch_roles() == active_role | {standby.instance_name: ("standby", True)})
    assert fetch_path(standby, "/v1/ha", headers=headers).status_code == 503
    standby.stop()
    wait_until(lambda: fetch_roles() == active_role | {standby.instance_name: ("missing", False)})
    samples = fetch_path(active, "/metrics").text.splitlines()
    assert {"qmgr_ha_missing_instances 1.0", "qmgr_ha_ready_standbys 0.0"} <= set(samples)


@needs_prometheus
def test_both_roles_serve_the_metrics_that_the_manual_and_the_rules_name(ha_cluster):
    documented_names = set(re.findall(r"`(qmgr_ha_\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))
    assert set(re.findall(r"qmgr_ha_\w+", RULES)) <= documented_names
    assert set(re.findall(r"qmgr_ha_\w+", str(DASHBOARD))) == documented_names
    for instance in ha_cluster(NETWORK).start("a", "b"):

        def fetch_complete_metrics(instance=instance):
            text = fetch_path(instance, "/metrics").text
            return set(re.findall(r"^qmgr_ha_\w+", text, re.MULTILINE)) == documented_names and text

        text = wait_until(fetch_complete_metrics)
        result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
