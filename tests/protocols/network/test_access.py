"""Each token scope against each operation of the Python client over the network."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest

import qmgr
from qmgr.api import objects
from qmgr.api.certificates import InviteNode
from qmgr.api.connections import CloseConnections, ListConnections
from qmgr.api.fleet import OnNode
from qmgr.api.messaging import GetAnswer, GetMatching, Put, ReadBody, Target, Verdict
from qmgr.api.operating import ChangeMessages, GetStatus, ListMessages, Reload
from qmgr.api.request import Request
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.api.tokens import CreateToken, ListTokens, RevokeToken, Scope, TokenInfo
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import build_queue_target
from qmgr.protocols.network.request_authorization import authorize_request
from qmgr.server.authentication import Identity
from tests.harness import wait_until
from tests.harness.client_listener import create_login
from tests.protocols.network.fixtures import connect_remote, list_connections

LARGE_BODY = bytes(3 << 20)


def lease_message(local, queue, body=b"x"):
    """Return a message of `queue` that the local client `local` has leased."""
    local.put(queue, body)
    return local.get(queue, stream=True)[0]


def prepare_put(queue):
    return prepare_messages(build_queue_target(queue, {}), [b"x"], {}, 100)


def read_large_body(client, message):
    delivery = message.received.delivery
    return client.call(ReadBody(delivery.queue, delivery.lease, 0))


def use_declared_queue(client, queue):
    client.call(objects.DeclareQueue(queue))
    client.put(queue, b"x")
    (message,) = client.get(queue)
    client.ack(message)
    client.call(objects.DeleteQueue(queue))


def put_in_transaction(client, queue):
    with client.transaction() as transaction:
        transaction.put(queue, b"x")


def settle_in_transaction(client, message):
    with client.transaction() as transaction:
        transaction.ack(message)


#: Each operation of the remote client `c`, and the scopes that may perform it.
#: The system's token is till's, with --put and --get ORDERS, and --declare "till.*".
OPERATIONS = {
    "put granted": (lambda c, local: c.put("ORDERS", b"x"), "system operate"),
    "put": (lambda c, local: c.put("SECRET", b"x"), "operate"),
    "put by alias": (lambda c, local: c.put("SHORTCUT", b"x"), "operate"),
    "put to inbox": (lambda c, local: c.put("erp", b"x"), "operate"),
    "put many": (lambda c, local: c.put_many("SECRET", [b"x", b"y"]), "operate"),
    "put file granted": (lambda c, local: c.put("ORDERS", io.BytesIO(LARGE_BODY)), "system operate"),
    "put file": (lambda c, local: c.put("SECRET", io.BytesIO(LARGE_BODY)), "operate"),
    "put reserved": (lambda c, local: c.put("QMGR.COMMANDS@HQ", b"x"), ""),
    "publish own": (lambda c, local: c.publish("order", b"x", source="till"), "system operate"),
    "publish": (lambda c, local: c.publish("payslip", b"x", source="hr"), "operate"),
    "register own": (lambda c, local: c.register("order", b"x", source="till"), "system operate"),
    "register": (lambda c, local: c.register("order", b"x", source="hr"), "operate"),
    "get granted": (lambda c, local: c.get("ORDERS"), "system operate"),
    "get own inbox": (lambda c, local: c.get("till"), "system operate"),
    "get": (lambda c, local: c.get("SECRET"), "operate"),
    "get by alias": (lambda c, local: c.get("SHORTCUT"), "operate"),
    "get other inbox": (lambda c, local: c.get("erp"), "operate"),
    "get with selector": (lambda c, local: c.call(GetMatching("SECRET", selector="a = 1")), "operate"),
    "get dead letters": (lambda c, local: c.get("DEAD"), "operate"),
    "consume": (lambda c, local: list(c.consume("SECRET", idle=0)), "operate"),
    "ack granted": (lambda c, local: c.ack(lease_message(local, "ORDERS")), "system operate"),
    "ack": (lambda c, local: c.ack(lease_message(local, "SECRET")), "operate"),
    "fail": (lambda c, local: c.fail(lease_message(local, "SECRET"), "no"), "operate"),
    "extend": (lambda c, local: c.extend(lease_message(local, "SECRET")), "operate"),
    "read body": (lambda c, local: read_large_body(c, lease_message(local, "SECRET", LARGE_BODY)), "operate"),
    "ack with put": (
        lambda c, local: c.settle(lease_message(local, "ORDERS"), Verdict.ACK, publishing=[prepare_put("SECRET")]),
        "operate",
    ),
    "transaction granted": (lambda c, local: put_in_transaction(c, "ORDERS"), "system operate"),
    "transaction put": (lambda c, local: put_in_transaction(c, "SECRET"), "operate"),
    "transaction ack": (lambda c, local: settle_in_transaction(c, lease_message(local, "SECRET")), "operate"),
    "own id map": (lambda c, local: (c.map_id("till", "a", "1", "2"), c.local_id("till", "a", "1")), "system operate"),
    "write id map": (lambda c, local: c.map_id("hr", "a", "1", "2"), "operate"),
    "read id map": (lambda c, local: c.local_id("hr", "a", "1"), "operate"),
    "declare queue": (lambda c, local: c.call(objects.DeclareQueue("scratch")), "operate"),
    "use own declared queue": (lambda c, local: use_declared_queue(c, "till.scratch"), "system operate"),
    "purge as a client": (lambda c, local: c.call(objects.PurgeQueue("SECRET")), "operate"),
    "bind": (lambda c, local: c.call(objects.Bind("amq.fanout", "SECRET")), "operate"),
    "list objects": (lambda c, local: c.call(objects.ListObjects()), "read operate"),
    "status": (lambda c, local: c.call(GetStatus()), "read operate"),
    "browse": (lambda c, local: c.call(ListMessages("ORDERS")), "read operate"),
    "list connections": (lambda c, local: c.call(ListConnections()), "read operate"),
    "purge": (lambda c, local: c.call(ChangeMessages("delete", "hr")), "operate"),
    "reload": (lambda c, local: c.call(Reload()), "operate"),
    "list tokens": (lambda c, local: c.call(ListTokens()), "operate"),
    "invite node": (lambda c, local: c.call(InviteNode("HQ")), ""),
    "invite node through the fleet": (lambda c, local: c.call(OnNode.from_request("HQ", InviteNode("HQ"))), ""),
    "create token": (lambda c, local: c.call(CreateToken("another", Scope.OPERATE)), ""),
    "create token through the fleet": (
        lambda c, local: c.call(OnNode.from_request("HQ", CreateToken("another", Scope.OPERATE))),
        "",
    ),
}


def create_till_login(node):
    return create_login(node, system="till", put=("ORDERS",), get=("ORDERS",), declare=("till.*",))


@pytest.mark.slow
@pytest.mark.parametrize("scope", list(Scope))
def test_scope_allows_exactly_its_operations(node, scope):
    allowed_names = set()
    login = create_till_login(node) if scope == "system" else create_login(node, scope=scope)
    with connect_remote(login) as client, node.connect() as local:
        for name, (operation, _) in OPERATIONS.items():
            try:
                operation(client, local)
                allowed_names.add(name)
            except qmgr.Forbidden:
                pass
            for queue in ("ORDERS", "SECRET"):
                local.ack(local.get(queue, 10, stream=True))
    assert allowed_names == {name for name, (_, scopes) in OPERATIONS.items() if scope in scopes.split()}


@pytest.mark.parametrize("scope", list(Scope))
def test_unlisted_and_salvage_requests_are_forbidden_to_every_scope(scope):
    class UnlistedRequest(Request[None]):
        access = "use"

    identity = Identity.from_token(TokenInfo("t", scope, None, None))
    for request_type in (UnlistedRequest, BeginSalvage, SalvageEntries, FinishSalvage):
        request = request_type(**dict.fromkeys(request_type.__struct_fields__))
        with pytest.raises(qmgr.Forbidden, match="only on the node's local socket"):
            authorize_request(identity, None, request)


@pytest.mark.slow
def test_forbidden_target_fails_only_its_own_messages_of_a_mixed_batch(node):
    client = connect_remote(create_till_login(node))
    with client.accumulator.connection.lock:
        # No reply is handled meanwhile, so the puts after the first share a batch.
        client.put_nowait("ORDERS", b"first")
        forbidden_put = client.publish_nowait("payslip", b"forbidden", source="hr")
        allowed_put = client.publish_nowait("order", b"allowed", source="till")
    assert forbidden_put.batch is allowed_put.batch
    with pytest.raises(qmgr.Forbidden, match="cannot act as another system"):
        client.close()
    assert [(message.id, message.body) for message in node.consume_messages("erp", 1)] == [
        (allowed_put.result(), b"allowed")
    ]
    assert node.get_queue("erp").depth == 0


@pytest.mark.slow
def test_client_cannot_name_routed_queues(node):
    with connect_remote(create_till_login(node)) as client, pytest.raises((qmgr.Forbidden, qmgr.BadRequest)):
        client.call(Put(Target(queues=("SECRET",)), prepare_put("SECRET").request.batches))
    assert node.get_queue("SECRET").depth == 0


@pytest.mark.slow
def test_system_traces_only_its_own_messages(node):
    other_id = node.client.publish("payslip", b"x", source="hr", dedupe_key="march")
    with connect_remote(create_till_login(node)) as client:
        own_id = client.publish("order", b"x", source="till")
        assert [trace.id for trace in client.trace(own_id)] == [own_id]
        errors = set()
        for key in (other_id, "march", "unknown"):
            with pytest.raises(qmgr.NotFound) as error:
                client.trace(key)
            errors.add(str(error.value))
        assert len(errors) == 1
    with connect_remote(create_login(node, scope="read")) as client:
        assert [trace.id for trace in client.trace("march")] == [other_id]


@pytest.mark.slow
def test_only_the_requester_can_get_a_reply(node):
    with (
        connect_remote(create_till_login(node)) as till,
        connect_remote(create_login(node, system="erp")) as erp,
        connect_remote(create_login(node, system="hr")) as hr,
        ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(till.request, "order", b"question", source="till", timeout=60)
        (request,) = erp.get("erp", wait=40)
        with pytest.raises(qmgr.NotFound, match="from hr"):
            hr.call(GetAnswer(request.received.delivery.envelope.id, 0))
        with pytest.raises(qmgr.Forbidden):
            hr.reply(request, "answer", b"forged")
        erp.reply(request, "answer", b"answer")
        erp.ack(request)
        assert future.result().body == b"answer"


@pytest.mark.slow
def test_revocation_ends_a_waiting_get_and_releases_leases(node):
    login = create_till_login(node)
    node.client.put("ORDERS", b"leased")
    with connect_remote(login) as client, ThreadPoolExecutor(1) as pool:
        assert client.get("ORDERS", lease=600)
        future = pool.submit(client.get, "till", wait=600)
        wait_until(lambda: node.get_queue("till").consumers)
        node.client.call(RevokeToken(login.user))
        with pytest.raises(qmgr.Unauthorized, match="revoked"):
            future.result(40)
        with pytest.raises(qmgr.Unauthorized):
            client.put("ORDERS", b"refused")
    assert [(message.body, message.attempt) for message in node.consume_messages("ORDERS", 1)] == [(b"leased", 2)]
    assert node.get_queue("ORDERS").depth == 0


@pytest.mark.slow
def test_client_reconnects_after_an_operator_closes_its_connection(node):
    login = create_login(node)
    with connect_remote(login) as client:
        (info,) = node.client.call(CloseConnections(token=login.user))
        client.put("ORDERS", b"x")
        assert [new_info.id > info.id for new_info in list_connections(node, login)] == [True]
