"""Qpid JMS, plain and under Spring, against a real node. `clients/JmsScenarios.java` has the assertions."""

import re
from pathlib import Path

import pytest

from tests.harness.amqp_clients import run_java_program
from tests.harness.client_listener import create_login, start_listening_node

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "clients" / "JmsScenarios.java"
SCENARIOS = re.findall(r"void (test\w+)\(", SOURCE.read_text())
NETWORK = """
insecure = true
[nodes.HQ]
client_listen = "<clients>"
[nodes.HQ.queues.DEPTH_1]
max_depth = 1
[systems.erp]
node = "HQ"
[systems.tills]
node = "HQ"
[classes.price]
[[routes]]
class = "price"
source = "erp"
destination = "tills"
""" + "".join(f"[nodes.HQ.queues.{name}]\n[nodes.HQ.queues.{name}_out]\n" for name in SCENARIOS)


@pytest.fixture(scope="module")
def node(module_network):
    return start_listening_node(module_network, NETWORK)


@pytest.fixture(scope="module")
def results(node):
    node.client.put(
        "testPythonMessages",
        "заказ".encode(),
        headers={"shop": 7},
        properties={"content_type": "text/plain"},
        correlation_id="request-1",
        reply_to="testPythonMessages_out",
    )
    node.client.put("testPythonMessages", b"\x00\xff")
    operator, system = create_login(node), create_login(node, system="erp")
    url = f"amqp://{operator.host}:{operator.port}"
    output = run_java_program("jms", SOURCE, url, operator.user, operator.password, system.user, system.password)
    return dict(re.findall(r"^RESULT (\w+) (.*)", output, re.MULTILINE))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_passes(results, scenario):
    assert results[scenario] == "passed"


def test_python_reads_a_jms_reply(node, results):
    (reply,) = node.client.get("testPythonMessages_out")
    assert (reply.body.decode(), reply.headers, reply.correlation_id) == ("ответ", {"shop": 8}, "request-1")
