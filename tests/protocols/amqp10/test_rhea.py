"""The JavaScript client rhea against a real node. `clients/rhea_scenarios.js` has the assertions."""

import re
from pathlib import Path

import pytest

from tests.harness.amqp_clients import run_node_script
from tests.harness.client_listener import LISTENING_NODE, create_login, start_listening_node

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parent / "clients" / "rhea_scenarios.js"
SCENARIOS = re.findall(r"async (test\w+)\(", SCRIPT.read_text())


@pytest.fixture(scope="module")
def node(module_network):
    queues = "".join(f"[nodes.HQ.queues.{name}]\n" for name in SCENARIOS)
    return start_listening_node(module_network, LISTENING_NODE + queues)


@pytest.fixture(scope="module")
def results(node):
    login = create_login(node)
    output = run_node_script(SCRIPT, login.host, login.port, login.user, login.password)
    return dict(re.findall(r"^RESULT (\w+) (.*)", output, re.MULTILINE))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_passes(results, scenario):
    assert results[scenario] == "passed"
