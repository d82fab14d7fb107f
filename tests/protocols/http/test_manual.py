"""The examples in the HTTP manual run, and the manual lists every endpoint and metric."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qmgr.api.tokens import CreateToken, Scope
from qmgr.config.template import render_template
from qmgr.protocols.http.routes import build_endpoints
from tests.protocols.http.fixtures import create_http_client

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def hq(module_network):
    test_network = module_network(
        render_template().replace("127.0.0.1:1414", "<HQ>").replace("127.0.0.1:9414", "<http>")
    )
    test_network.issue_certificates()
    return test_network.start("HQ")[0]


def run_command(hq, *command, **variables):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"} | variables
    result = subprocess.run(command, cwd=hq.network.directory, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not shutil.which("javac"), reason="no JDK is installed")
@pytest.mark.slow
def test_java_example_puts_gets_and_acks(hq):
    token = hq.client.call(CreateToken("java", Scope.SYSTEM, "erp", ("ORDERS",), ("ORDERS",))).token
    url = f"http://{hq.network.get_address('http')}"
    output = run_command(hq, "java", REPOSITORY_ROOT / "examples/java/Exchange.java", QMGR_URL=url, QMGR_TOKEN=token)
    message_id = re.fullmatch(r'put {"id":"([^"]+)","duplicate":false}\ngot \1 {"order": 17}\nacked \1\n', output)[1]
    assert hq.client.trace(message_id)[0].copies[0].status == "processed"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_example_produces_documented_output(hq):
    script = re.search(r"```sh\n(.*?)```", (REPOSITORY_ROOT / "docs/reference/http.md").read_text(), re.DOTALL)[1]
    output = run_command(hq, "sh", "-ec", script.replace("127.0.0.1:9414", hq.network.get_address("http")))
    assert (hq.network.directory / "order.txt").read_text() == "two coffees"
    assert all(text in output for text in ('"status":"processed"', '"body":"tea"', '"body_base64":"/wA="'))


def test_manual_lists_every_endpoint():
    paths = set()
    for row in re.findall(r"^\| (`.*?) \|", (REPOSITORY_ROOT / "docs/reference/http.md").read_text(), re.MULTILINE):
        path = ""
        for span in re.findall(r"`(?:[A-Z]+ )?([/a-z][^`?]*)[^`]*`", row):
            # A word without a slash replaces the last segment of the previous path.
            path = span if span.startswith("/") else f"{path.rpartition('/')[0]}/{span}"
            paths.add(path)
    assert {item.path.removeprefix("/v1") for item in build_endpoints() if item.is_documented} - paths == set()


def test_manual_lists_every_node_metric(hq):
    with create_http_client(f"http://{hq.network.get_address('http')}") as client:
        metric_names = set(re.findall(r"# TYPE (?!qmgr_peer_)(\S+)", client.get("/metrics").text))
    manual = (REPOSITORY_ROOT / "docs/reference/metrics.md").read_text()
    assert len(metric_names) > 30 and metric_names <= set(re.findall(r"`(qmgr_\w+)", manual))
