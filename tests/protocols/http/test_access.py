"""Authentication and authorization, through the HTTP API."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import qmgr
from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from qmgr.protocols.http import routes
from tests.harness import wait_until
from tests.protocols.http.fixtures import (
    assert_success,
    create_http_client,
    lease_messages,
    parse_problem,
    settle_messages,
)

ALL_TOKENS, NO_TOKEN = {"erp", "reader", "operator"}, {"anonymous"}
#: Independent of `routes`, so that each new endpoint must be added here deliberately. The first match applies.
ALLOWED_CLIENTS = [
    (r"GET /(healthz|readyz|metrics)", ALL_TOKENS | NO_TOKEN),
    (r"GET /(openapi.json|v1/token|v1/trace/\S+)", ALL_TOKENS),
    (r"POST /v1/(queues/\S+/(messages|batch|get|get/raw)|(publish|register|request|reply)/\S+)", {"erp", "operator"}),
    (r"GET /v1/queues/\S+/fields", {"erp", "operator"}),
    (r"POST /v1/(ack|retry|fail|extend|transactions)|\w+ /v1/ids/\S+", {"erp", "operator"}),
    (r"GET /v1/(status|ha|routes|bridges|incidents|(channels|queues|messages|nodes)\S*)", {"reader", "operator"}),
    (r"GET /v1/(audit|config/edits|connections|consumers|declared-queues|exchanges|bindings)", {"reader", "operator"}),
    (r"GET /v1/search", {"reader", "operator"}),
    (r"POST /v1/resend", {"operator"}),
    (r"DELETE /v1/(incidents|connections|declared-queues|exchanges|bindings)/\S+", {"operator"}),
    (r"POST /v1/(reload|config/push|messages|(channels|bridges)/\S+)|\w+ /v1/(routes/\S+|tokens\S*)", {"operator"}),
]
DOCUMENTED_ENDPOINTS = [item for item in routes.build_endpoints() if item.is_documented]


@pytest.mark.parametrize("endpoint", DOCUMENTED_ENDPOINTS, ids=lambda item: f"{item.method} {item.path}")
def test_each_scope_against_each_endpoint(server, endpoint):
    allowed_clients = next(
        clients for pattern, clients in ALLOWED_CLIENTS if re.fullmatch(pattern, f"{endpoint.method} {endpoint.path}")
    )
    path = re.sub(r"{\w+}", "nothing", endpoint.path.replace("{system}", "erp"))
    for client_name in ALL_TOKENS | NO_TOKEN:
        response = getattr(server, client_name).request(endpoint.method, path)
        if client_name in allowed_clients:
            assert response.status_code in (200, 204, 400, 404, 422), (client_name, response.text)
        else:
            assert parse_problem(response) == (
                (401, "unauthorized") if client_name == "anonymous" else (403, "forbidden")
            ), client_name


@pytest.mark.parametrize(
    "request_line",
    [
        *(f"POST /v1/{verb}/order?source=web" for verb in ("publish", "register", "request")),
        *(f"POST /v1/queues/{queue}/messages" for queue in ("erp", "erp@HQ", "TO_ERP", "TO_TILL", "till@SHOP1", "crm")),
        *(f"POST /v1/queues/{queue}/messages" for queue in ("web.OUTBOX", "DEAD", "DEAD@SHOP1", "QMGR.RECEIPTS")),
        *(f"POST /v1/queues/{queue}/get" for queue in ("erp", "erp@HQ", "TO_ERP", "web.OUTBOX", "DEAD")),
        "POST /v1/queues/erp/get/raw",
        "GET /v1/ids/erp/a/b",
        "DELETE /v1/ids/erp/a/b",
    ],
)
def test_system_cannot_access_another_system(server, request_line):
    assert parse_problem(server.crm.request(*request_line.split())) == (403, "forbidden")


@pytest.mark.parametrize("path", ["publish/order/batch?source=web", "register/A/batch?source=web", "queues/erp/batch"])
def test_batch_endpoints_enforce_authorization(server, path):
    assert parse_problem(server.crm.post(f"/v1/{path}", json={"messages": [{"body": "x"}]})) == (403, "forbidden")


def test_receipt_is_forbidden_to_another_system(server):
    assert_success(server.web.post("/v1/publish/order"))
    leased_messages = lease_messages(server.erp, "erp")
    for verb, fields in {"ack": {}, "retry": {}, "extend": {}, "fail": {"reason": "x"}}.items():
        assert parse_problem(settle_messages(server.crm, verb, leased_messages, **fields)) == (403, "forbidden")
    assert parse_problem(server.crm.post("/v1/reply/stock", params={"receipt": leased_messages[0]["receipt"]})) == (
        403,
        "forbidden",
    )
    assert_success(settle_messages(server.erp, "ack", leased_messages))


def test_system_traces_only_its_own_copies(server):
    def get_destinations(client, key):
        return {
            copy["destination"] for trace in assert_success(client.get(f"/v1/trace/{key}")) for copy in trace["copies"]
        }

    assert_success(server.web.post("/v1/publish/order", headers={"Idempotency-Key": "o-1"}))
    assert get_destinations(server.web, "o-1") == get_destinations(server.reader, "o-1") == {"erp", "till"}
    assert get_destinations(server.erp, "o-1") == {"erp"}
    assert get_destinations(server.crm, server.node.client.put("ORDERS", b"")) == {"ORDERS@HQ"}
    hidden_responses = [
        server.crm.get(f"/v1/trace/{key}") for key in ("o-1", server.node.client.put("erp", b""), "never used")
    ]
    assert {(parse_problem(response), response.text) for response in hidden_responses} == {
        ((404, "not_found"), hidden_responses[0].text)
    }


def test_plain_queue_access_follows_token_grants(server):
    server.clear_queues()
    client_without_grants, producer, consumer = (
        server.create_client(Scope.SYSTEM, "crm", put=put, get=get)
        for put, get in [((), ()), (("ORDERS",), ()), ((), ("ORDERS@HQ",))]
    )
    message_id = assert_success(producer.post("/v1/queues/ORDERS@HQ/messages"))["id"]
    for client in client_without_grants, consumer:
        assert parse_problem(response := client.post("/v1/queues/ORDERS/messages")) == (403, "forbidden")
        assert "--put ORDERS@HQ" in response.text
    assert parse_problem(producer.post("/v1/queues/PRICES@SHOP1/messages")) == (403, "forbidden")
    assert [
        item.get(f"/v1/trace/{message_id}").status_code for item in (client_without_grants, producer, consumer)
    ] == [
        404,
        200,
        200,
    ]
    leased_messages = lease_messages(consumer, "ORDERS")
    for client in client_without_grants, producer:
        assert parse_problem(client.post("/v1/queues/ORDERS/get")) == (403, "forbidden")
        assert parse_problem(settle_messages(client, "ack", leased_messages)) == (403, "forbidden")
    assert_success(settle_messages(consumer, "ack", leased_messages))


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"put": ("TO_ERP",)}, "erp@HQ is not a plain queue"),
        ({"get": ("DEAD",)}, "not a plain queue"),
        ({"get": ("PRICES@SHOP1",)}, "is read on SHOP1"),
        ({"put": ("ORDRES",)}, "Did you mean ORDERS"),
        ({"scope": Scope.OPERATE, "system": None, "put": ("ORDERS",)}, "Only a system's"),
    ],
)
def test_token_grants_must_be_plain_queues(server, fields, expected_text):
    with pytest.raises(qmgr.QmgrError, match=expected_text):
        server.node.client.call(CreateToken("t", **{"scope": Scope.SYSTEM, "system": "crm"} | fields))


def test_grant_is_void_once_queue_becomes_inbox(server):
    text = server.network.text
    server.network.write(text + '[systems.SMALL]\nnode = "HQ"\n')
    server.node.reload()
    assert parse_problem(server.erp.post("/v1/queues/SMALL/get")) == (403, "forbidden")
    server.network.write(text)
    server.node.reload()


def test_inbox_of_removed_system_stays_forbidden(server):
    server.node.client.put("crm", b"private")
    text = server.network.text
    server.network.write(text.replace('[systems.crm]\nnode = "HQ"\n', ""))
    server.node.reload()
    assert parse_problem(server.erp.post("/v1/queues/crm/get")) == (403, "forbidden")
    server.network.write(text)
    server.node.reload()


def test_revocation_ends_long_poll_without_leasing(server):
    client = server.create_client(Scope.SYSTEM, "erp")
    with ThreadPoolExecutor() as pool:
        poll_future = pool.submit(client.post, "/v1/queues/SMALL/get?wait=30")
        wait_until(lambda: server.node.get_queue("SMALL").consumers)
        server.node.client.call(RevokeToken(assert_success(client.get("/v1/token"))["name"]))
        server.node.client.put("SMALL", b"x")
        assert parse_problem(poll_future.result()) == (401, "unauthorized")
    assert server.node.consume_messages("SMALL", 1)[0].attempt == 1


def test_token_survives_crash_as_digest_until_revoked(server):
    node = server.node
    secret = node.run_cli("token", "create", "касса", "--system", "erp").stdout.strip()
    node.kill()
    node.start()
    with create_http_client(server.url, secret) as client:
        assert assert_success(client.get("/v1/token"))["system"] == "erp"
        listing = node.run_cli("token", "list", "--json").stdout
        assert "касса" in [token["name"] for token in json.loads(listing)] and secret not in listing
        stored_paths = [path for path in (*node.data.iterdir(), node.log_path) if path.is_file()]
        assert not any(secret.encode() in path.read_bytes() for path in stored_paths)
        node.run_cli("token", "revoke", "касса")
        assert parse_problem(response := client.get("/v1/token")) == (401, "unauthorized")
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_token_requires_one_scope_and_local_system(server):
    assert "exactly one" in server.node.run_cli("token", "create", "t", status=2).stderr
    assert "is on SHOP1" in server.node.run_cli("token", "create", "t", "--system", "till", status=1).stderr
