"""Tokens that expire, and tokens that may not read bodies."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pika
import pytest

import qmgr
from qmgr.api.operating import ChangeMessages, ListMessages, ShowMessage, Trace
from qmgr.api.tokens import CreateToken, InstallToken, ListTokens, RevokeToken, Scope, hash_secret
from qmgr.broker.redaction import HIDDEN_REASON, hide_reasons
from qmgr.errors import BadRequest, Conflict, Forbidden, Unauthorized
from qmgr.server.authentication import REFUSAL_REPORT_PERIOD, TokenService
from tests.fleet.fixtures import NETWORK_FILE, FleetCluster
from tests.harness import wait_until
from tests.harness.client_listener import create_login
from tests.harness.in_process import InProcessNode
from tests.harness.nodes import QMGR
from tests.protocols.http.fixtures import assert_success, create_http_client, parse_problem

FLEET_FILE = NETWORK_FILE.replace('listen = "<HQ>"', 'listen = "<HQ>"\nhttp = "<http>"\nclient_listen = "<clients>"')
DAY = 86400


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, "insecure = true\n[nodes.HQ.queues.ORDERS]\n")
    yield node
    node.close()


@pytest.fixture(scope="module")
def fleet(module_network):
    return FleetCluster(module_network, "SHOP1", text=FLEET_FILE)


def start_token_service(node):
    service = TokenService(node.broker)
    node.broker.register_handlers(service.get_handlers())
    return service


def connect_before_expiry(node, name):
    """Return the login of a short-lived token, and an AMQP and a Python connection that it has opened."""
    for lifetime in (3, 10, 40):
        login = create_login(node, name, expires_in=lifetime)
        try:
            amqp_connection = pika.BlockingConnection(pika.URLParameters(f"{login.amqp_url}?heartbeat=0"))
            return login, amqp_connection, qmgr.connect(login.qmgr_url, token=login.password)
        except (pika.exceptions.AMQPError, Unauthorized):
            node.client.call(RevokeToken(name))
    raise AssertionError("Every token expired before its connections were open.")


def list_problem_texts(service):
    return [f"{problem.subject}: {problem.text}" for problem in service.get_problems()]


def test_token_is_reported_before_its_expiry_and_refused_after_it(node):
    service, client = start_token_service(node), node.create_client()
    token = client.call(CreateToken("till", Scope.OPERATE, expires_in=90 * DAY))
    assert token.expires - token.created == timedelta(days=90)
    node.run_until_idle(75 * DAY)
    assert list_problem_texts(service) == []
    node.run_until_idle(2 * DAY)
    assert "token till: It expires on" in list_problem_texts(service)[0]
    identity = service.authenticate(token.token.encode())
    node.run_until_idle(13 * DAY)
    assert identity.is_revoked and identity.session.is_ended and list_problem_texts(service) == []
    node.restart()
    service, client = start_token_service(node), node.create_client()
    with pytest.raises(Unauthorized, match="The token till expired on"):
        service.authenticate(token.token.encode())
    assert "a client still presents it" in list_problem_texts(service)[0]
    node.run_until_idle(REFUSAL_REPORT_PERIOD)
    assert list_problem_texts(service) == []
    assert client.call(ListTokens())[0].expires == token.expires
    replacement = client.call(CreateToken("till", Scope.OPERATE))
    assert service.authenticate(replacement.token.encode()).token.expires is None
    assert len(client.call(ListTokens())) == 1


@pytest.mark.parametrize(
    "request_value", [CreateToken("a", Scope.OPERATE, no_bodies=True), CreateToken("a", Scope.READ, expires_in=0)]
)
def test_contradictory_limits_are_refused(node, request_value):
    start_token_service(node)
    with pytest.raises(BadRequest):
        node.create_client().call(request_value)


def test_hash_of_another_or_a_revoked_token_is_refused(node):
    start_token_service(node)
    client = node.create_client()
    secret_hash = hash_secret(client.call(CreateToken("first", Scope.READ)).token.encode())
    with pytest.raises(Conflict):
        client.call(InstallToken("second", Scope.OPERATE, secret_hash=secret_hash))
    client.call(RevokeToken("first"))
    with pytest.raises(Conflict):
        client.call(InstallToken("second", Scope.OPERATE, secret_hash=secret_hash))


@pytest.mark.slow
def test_expiry_ends_open_connections_and_long_polls(fleet):
    hq = fleet.hq
    login, amqp_connection, python_client = connect_before_expiry(hq, "temporary")
    with (
        python_client,
        ThreadPoolExecutor() as executor,
        create_http_client(f"http://{hq.network.get_address('http')}", login.password) as http_client,
    ):
        python_get = executor.submit(python_client.get, "erp", wait=50)
        response = http_client.post("/v1/queues/erp/get", params={"wait": 50})
        assert parse_problem(response) == (401, "unauthorized") and "temporary expired on" in response.text
        with pytest.raises(Unauthorized, match="temporary expired on"):
            python_get.result()
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="temporary expired on"):
        wait_until(lambda: amqp_connection.process_data_events(0.1))
    assert "(expired)" in hq.run_cli("token", "list").stdout


@pytest.mark.slow
@pytest.mark.parametrize(("node_name", "queue"), [("HQ", "ORDERS"), ("SHOP1", "PRICES")])
def test_token_without_bodies_gets_none_over_http(fleet, node_name, queue):
    message_id = fleet[node_name].client.put(queue, b"confidential", headers={"till": 7})
    secret = fleet.hq.run_cli("token", "create", f"helpdesk-{node_name}", "--no-bodies").stdout.strip()
    with create_http_client(f"http://{fleet.hq.network.get_address('http')}", secret) as client:
        assert assert_success(client.get("/v1/token"))["no_bodies"] is True
        for remote in ({}, {"on": "HQ"}) if node_name == "HQ" else ({"on": node_name},):
            for path in (f"/v1/queues/{queue}/messages", f"/v1/messages/{message_id}"):
                response = client.get(path, params=remote | {"body_bytes": 1})
                assert parse_problem(response) == (403, "forbidden") and "--no-bodies" in response.text
                response = client.get(path, params=remote | {"body_bytes": 0})
                assert assert_success(response) and "till" in response.text and "confidential" not in response.text
            for path, query in [
                (f"/v1/messages/{message_id}/body", {}),
                (f"/v1/queues/{queue}/messages", {"contains": "conf"}),
                ("/v1/search", {"contains": "conf"}),
                ("/v1/search", {"body_bytes": 1}),
            ]:
                assert parse_problem(client.get(path, params=remote | query)) == (403, "forbidden")
            response = client.get("/v1/search", params=remote | {"selector": "till = 7"})
            assert message_id in response.text and "confidential" not in response.text
            assert assert_success(client.get(f"/v1/trace/{message_id}", params=remote))
        assert parse_problem(client.get("/v1/nodes/search?contains=conf")) == (403, "forbidden")
        assert parse_problem(client.post(f"/v1/queues/{queue}/get")) == (403, "forbidden")


@pytest.mark.slow
def test_token_without_bodies_gets_none_over_the_python_client(fleet):
    message_id = fleet.hq.client.put("ORDERS", b"confidential")
    login = create_login(fleet.hq, scope="read", no_bodies=True)
    with qmgr.connect(login.qmgr_url, token=login.password) as client:
        for request in (ShowMessage(message_id), ListMessages("ORDERS", body_bytes=1)):
            with pytest.raises(Forbidden, match="--no-bodies"):
                client.call(request)
        assert [info.body for info in client.call(ShowMessage(message_id, 0))] == [b""]
    command = [*QMGR, "-c", login.qmgr_url, "message", "show", message_id, "--no-body"]
    output = subprocess.check_output(command, env=os.environ | {"QMGR_TOKEN": login.password}, text=True)
    assert message_id in output and "confidential" not in output


@pytest.mark.slow
@pytest.mark.parametrize(("node_name", "queue"), [("HQ", "ORDERS"), ("SHOP1", "PRICES")])
def test_token_without_bodies_sees_no_error_that_quotes_a_body(fleet, node_name, queue):
    consumer = fleet[node_name].client
    consumer.call(ChangeMessages("delete", queue))
    message_id = fleet.hq.client.put(f"{queue}@{node_name}", b"confidential")
    consumer.fail(consumer.get(queue, wait=40), "invalid literal for int(): b'confidential'")
    queries = [
        (path, remote)
        for path in (f"/v1/queues/{queue}/messages", f"/v1/messages/{message_id}", "/v1/search")
        for remote in ([{}, {"on": "HQ"}] if node_name == "HQ" else [{"on": node_name}])
    ]
    queries = [(path, remote | {"body_bytes": 0}) for path, remote in queries]
    queries += [(f"/v1/trace/{message_id}", {"on": node_name}), (f"/v1/nodes/trace/{message_id}", {"timeout": 40})]
    if node_name == "HQ":
        queries += [(f"/v1/trace/{message_id}", {}), ("/v1/nodes/search", {})]
    url = f"http://{fleet.hq.network.get_address('http')}"
    for no_bodies in False, True:
        with create_http_client(url, create_login(fleet.hq, scope="read", no_bodies=no_bodies).password) as client:
            for path, query in queries:
                response = client.get(path, params=query)
                assert assert_success(response) and message_id in response.text
                assert (HIDDEN_REASON in response.text, "confidential" in response.text) == (no_bodies, not no_bodies)
    consumer.call(ChangeMessages("delete", queue))


def test_token_without_bodies_sees_why_a_copy_waits_to_be_sent(tmp_path):
    node = InProcessNode(
        tmp_path, 'insecure = true\n[nodes.HQ]\naddress = "127.0.0.1:1"\n[nodes.SHOP1.queues.PRICES]\n'
    )
    try:
        client = node.create_client()
        traces = client.call(Trace(client.put("PRICES@SHOP1", b"price")))
    finally:
        node.close()
    hide_reasons(traces)
    assert "HQ.TO.SHOP1" in traces[0].copies[0].reason
