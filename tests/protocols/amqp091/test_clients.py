"""Real AMQP 0-9-1 clients and the examples, against a real node."""

import os
import subprocess
import sys
from pathlib import Path

import pika
import pytest

from qmgr.api.operating import Trace
from qmgr.api.tokens import RevokeToken
from tests.harness import amqp_clients
from tests.harness.amqp_clients import CHECKOUT
from tests.harness.client_listener import create_login, start_listening_node
from tests.harness.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")]

PROGRAMS = Path(__file__).parent / "programs"
NETWORK = """
insecure = true
[nodes.HQ]
client_listen = "<clients>"
[nodes.HQ.queues.ORDERS]
[nodes.HQ.queues.MIXED]
[systems.erp]
node = "HQ"
"""


@pytest.fixture(scope="module")
def daemon(module_network):
    return start_listening_node(module_network, NETWORK)


def connect(login):
    return pika.BlockingConnection(pika.URLParameters(login.amqp_url))


def test_pika_exchanges_messages_with_the_python_client(daemon):
    with connect(create_login(daemon, system="erp", put=("MIXED",), get=("MIXED",))) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        properties = pika.BasicProperties(content_type="text/plain", headers={"shop": 7}, correlation_id="c")
        channel.basic_publish("", "MIXED", b"from pika", properties)
        (message,) = daemon.consume_messages("MIXED", 1)
        assert (message.body, message.headers, message.correlation_id) == (b"from pika", {"shop": 7}, "c")
        assert message.properties.content_type == "text/plain"

        large_body = os.urandom(5 << 20)
        message_id = daemon.client.put("MIXED", large_body, headers={"total": 2.5})
        method, properties, body = next(channel.consume("MIXED", inactivity_timeout=60))
        assert (body == large_body, properties.headers, properties.message_id) == (True, {"total": 2.5}, message_id)
        channel.basic_ack(method.delivery_tag)
    assert daemon.get_queue("MIXED").depth == 0
    assert daemon.client.call(Trace(message_id))


def test_pika_receives_the_errors_of_the_node(daemon):
    login = create_login(daemon, system="erp", declare=("pika.*",))
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        pika.BlockingConnection(pika.URLParameters(login.amqp_url.replace(login.password, "wrong")))
    with connect(login) as connection, pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
        connection.channel().queue_declare("other")
    connection = connect(login)
    channel = connection.channel()
    channel.confirm_delivery()
    channel.queue_declare("pika.short", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.basic_publish("", "pika.short", b"1")
    with pytest.raises(pika.exceptions.NackError):
        channel.basic_publish("", "pika.short", b"2")
    channel.exchange_declare("pika.events")
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("pika.events", "nobody", b"3", mandatory=True)
    daemon.client.call(RevokeToken(login.user))
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"320.*revoked"):
        connection.sleep(60)


def test_amqplib_example(daemon):
    login = create_login(daemon, system="erp", put=("ORDERS",), get=("ORDERS",))
    output = amqp_clients.run_node_script(CHECKOUT / "examples/node/orders.js", env={"AMQP_URL": login.amqp_url})
    assert output.splitlines() == ["order 1: tea", "order 2: bread", "order 3: milk"]
    assert daemon.get_queue("ORDERS").depth == 0


def test_spring_example(daemon):
    env = {"AMQP_URL": create_login(daemon, system="erp", declare=("shop.*",)).amqp_url}
    output = amqp_clients.run_java_program("spring-rabbit", CHECKOUT / "examples/spring-amqp/Orders.java", env=env)
    assert output.splitlines() == ["reply: accepted 2 x tea", "confirmed: true", "rejected: 0 x tea"]


def test_spring_containers_returns_and_transactions(daemon):
    url = create_login(daemon).amqp_url
    assert amqp_clients.run_java_program("spring-rabbit", PROGRAMS / "SpringFeatures.java", url).splitlines() == [
        "missing queue: null",
        "anonymous queue: [hello]",
        "return: [NO_ROUTE]",
        "transaction: committed",
        "get: null null",
        f"multiple ack: {list(range(10))}",
    ]
    assert daemon.get_queue("spring.input").depth == 0


def test_celery_runs_tasks_and_returns_their_results(daemon, tmp_path):
    env = {"AMQP_URL": create_login(daemon, system="erp", declare=("*",)).amqp_url, "PYTHONPATH": str(PROGRAMS)}
    command = [sys.executable, "-m", "celery", "-A", "celery_app", "worker", "-P", "solo", "-c", "1", "-l", "info"]
    log_path = tmp_path / "worker.log"
    with log_path.open("wb") as log:
        worker = subprocess.Popen([*command, "-n", "worker@shop"], env=os.environ | env, stdout=log, stderr=log)
    try:
        wait_until(lambda: "worker@shop ready" in log_path.read_text(), log_path.read_text)
        output = amqp_clients.run_client([sys.executable, PROGRAMS / "celery_app.py"], env)
    finally:
        worker.kill()
        worker.wait()
    assert output.splitlines() == ["5", "ab", "[{'worker@shop': {'ok': 'pong'}}]"]
    assert "Traceback" not in log_path.read_text()
