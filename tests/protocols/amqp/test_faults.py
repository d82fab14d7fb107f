"""Over both AMQP versions, a real node loses nothing that it confirmed and applies no transaction in part."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from random import Random
from threading import Event

import httpx
import pytest

from qmgr.api.connections import ListConsumers
from qmgr.config.units import split_address
from tests.harness import wait_until
from tests.harness.client_listener import create_login, start_listening_node
from tests.harness.delivery_checker import DeliveryChecker
from tests.harness.fault_proxy import FaultProxy
from tests.protocols.amqp.blocking_clients import CLIENT_CLASSES, Amqp091Client, RefusedError

pytestmark = pytest.mark.slow

CONFIG = """
insecure = true
[nodes.HQ]
client_listen = "<clients>"
http = "<http>"
[nodes.HQ.queues]
ORDERS = {}
INPUT = { max_attempts = 1000 }
LEFT = {}
RIGHT = {}
"""
FAULT_COUNTS = {"kill": 2, "cut": 8}


def drain_bodies(node, queue):
    bodies = []
    while messages := node.client.get(queue, 10_000):
        node.client.ack(messages)
        bodies += [message.body for message in messages]
    return bodies


def run_with_reconnects(create_client, perform_step, stop_event):
    """Call `perform_step(client)` until `stop_event` is set, with a new client after each lost connection."""
    while not stop_event.is_set():
        with suppress(OSError), closing(create_client()) as client:
            while not stop_event.is_set():
                perform_step(client)
        stop_event.wait(0.05)


@pytest.mark.parametrize("fault", FAULT_COUNTS)
@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_faults_lose_no_confirmed_message_and_split_no_transaction(network, client_class, fault):
    hq = start_listening_node(network, CONFIG)
    direct_login, proxy_address = create_login(hq), hq.network.get_address("proxy")
    login = replace(direct_login, port=split_address(proxy_address)[1])
    checker, random, stop_event = DeliveryChecker(), Random(0), Event()
    input_numbers, committed_bodies, connection_streams = count(), [], {}

    def send_message(client):
        # Order holds within a connection. A lost connection's last message may arrive after the next one's first.
        body = checker.create_body(
            connection_streams.setdefault(client, len(connection_streams)), random.randrange(2000)
        )
        checker.record_outcome(body, "unknown")
        client.send_message("ORDERS", body)
        checker.record_outcome(body, "accepted")

    def create_mover():
        client = client_class(login, is_transactional=True)
        client.open_consumer("INPUT")
        return client

    def move_message(client):
        """Replace one input message by a new one and two copies, in one transaction."""
        handle, body = client.receive_message("INPUT")
        client.send_message("LEFT", body)
        client.ack_message(handle)
        client.send_message("INPUT", b"%d" % next(input_numbers))
        client.send_message("RIGHT", body)
        client.commit()
        committed_bodies.append(body)

    def wait_for_progress():
        sent_count, committed_count = len(checker.outcomes), len(committed_bodies)
        step_count = random.randrange(3, 15)
        wait_until(
            lambda: (
                any(future.done() for future in futures)
                or min(len(checker.outcomes) - sent_count, len(committed_bodies) - committed_count) >= step_count
            )
        )

    hq.client.put_many("INPUT", [b"%d" % next(input_numbers) for _ in range(5)])
    with ThreadPoolExecutor() as pool, FaultProxy(proxy_address, hq.network.get_address("clients")) as proxy:
        futures = [
            pool.submit(run_with_reconnects, lambda: client_class(login), send_message, stop_event),
            pool.submit(run_with_reconnects, create_mover, move_message, stop_event),
        ]
        try:
            for _ in range(FAULT_COUNTS[fault]):
                wait_for_progress()
                if fault == "kill":
                    hq.kill()
                    hq.start()
                else:
                    proxy.cut_connections()
            wait_for_progress()
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    hq.kill()
    hq.start()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
    left_bodies, right_bodies, input_bodies = (drain_bodies(hq, queue) for queue in ("LEFT", "RIGHT", "INPUT"))
    assert left_bodies == right_bodies
    assert set(committed_bodies) <= set(left_bodies)
    assert len(input_bodies) == 5
    assert set(Counter(left_bodies + input_bodies).values()) == {1}


@pytest.fixture(scope="module")
def hq(module_network):
    return start_listening_node(module_network, CONFIG)


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_operator_lists_and_closes_a_connection(hq, client_class):
    login = create_login(hq)
    hq.client.put("ORDERS", b"1")
    with closing(client_class(login)) as client:
        client.open_consumer("ORDERS")
        client.receive_message("ORDERS")
        (connection,) = json.loads(hq.run_cli("connection", "list", "--json").stdout)
        assert (connection["token"], connection["consumers"], connection["unacked"]) == (login.user, 1, 1)
        assert connection["address"] in hq.run_cli("connection", "list").stdout
        assert hq.run_cli("consumer", "list", "ORD*").stdout.splitlines()[1].split()[:3] == [
            *("ORDERS", str(connection["id"]), login.user)
        ]
        hq.run_cli("connection", "close", connection["id"])
        with pytest.raises(RefusedError, match="An operator of HQ closed the connection"):
            client.receive_message("ORDERS")
    assert [message.attempt for message in hq.consume_messages("ORDERS", 1)] == [2]


def test_http_lists_and_closes_a_connection(hq):
    login = create_login(hq)
    base_url, headers = f"http://{hq.network.get_address('http')}", {"Authorization": f"Bearer {login.password}"}
    with (
        closing(Amqp091Client(login)) as client,
        httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False) as http,
    ):
        client.open_consumer("RIGHT")
        (connection,) = http.get("/v1/connections").json()
        assert [consumer["connection"] for consumer in http.get("/v1/consumers?pattern=RIGHT").json()] == [
            connection["id"]
        ]
        assert 'qmgr_client_connections{protocol="amqp091"} 1' in http.get("/metrics").text
        assert [http.delete(f"/v1/connections/{connection['id']}").status_code for _ in range(2)] == [200, 404]
        with pytest.raises(RefusedError, match="closed the connection"):
            client.receive_message("RIGHT")


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_deliveries_pause_until_the_client_reads_its_socket(hq, client_class):
    def is_paused():
        return any(
            info.paused == "the client is not reading its connection" for info in hq.client.call(ListConsumers())
        )

    message_count = 600
    hq.client.put_many("LEFT", [bytes(60_000)] * message_count)
    with closing(client_class(create_login(hq))) as client:
        client.open_consumer("LEFT")
        wait_until(is_paused)
        assert hq.client.call(ListConsumers())[0].delivered < message_count
        for _ in range(message_count):
            client.ack_message(client.receive_message("LEFT")[0])
    hq.wait_for_depth("LEFT", 0)
