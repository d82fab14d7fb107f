"""Check the alert rules with promtool, and the runbook against the rules."""

import re
import subprocess

import pytest

from qmgr_channels.states import State
from tests.harness.pages import run_page
from tests.metrics.conf import ALERTS, PROMETHEUS, ROOT, RULES, needs_prometheus

RUNBOOK = (ROOT / "docs/how-to/runbook.md").read_text()


@needs_prometheus
@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules qmgr.rules.test.yml"])
def test_promtool_accepts_config_and_rules(arguments):
    result = subprocess.run(["promtool", *arguments.split()], cwd=PROMETHEUS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_firing_case():
    cases = (PROMETHEUS / "qmgr.rules.test.yml").read_text()
    assert set(re.findall(r"alertname: (\w+)\n +exp_alerts:", cases)) == set(ALERTS)


def test_every_alert_links_to_its_runbook_entry():
    assert re.findall(r"runbook_url: (.*)", RULES) == [f"docs/how-to/runbook.md#{name.lower()}" for name in ALERTS]
    assert sorted(re.findall(r"^### (Qmgr\w+)$", RUNBOOK, re.MULTILINE)) == sorted(ALERTS)


def test_runbook_lists_every_channel_state():
    section = RUNBOOK.partition("## By channel state")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(map(str, State))


@pytest.mark.slow
def test_runbook_commands_succeed(tmp_path):
    output = "".join(
        run_page("docs/how-to/runbook.md", tmp_path, before=(ROOT / "tests/metrics/runbook_setup.sh").read_text())
    )
    for expected in ("Retried 1 message.", "Moved 1 message.", "Added the route"):
        assert expected in output
