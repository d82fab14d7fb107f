"""The audit log of an in-process node: its atomicity, its retention, its cost, and a full store."""

from dataclasses import replace
from datetime import timedelta

import pytest

from qmgr.api.audit import RETENTION_DAYS, ListAudit, RecordCommand
from qmgr.api.certificates import RevokeNode
from qmgr.api.operating import ChangeMessages, ListQueues, StartChannels, StopChannels
from qmgr.api.request import Request
from qmgr.api.search import ResendMessages
from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from qmgr.broker import audit, audit_text
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, NoSpace, QmgrError
from qmgr.handlers.audit import MAX_TRACED_RECORDS
from qmgr.handlers.message_admin import SLICE_SIZE
from qmgr.maintenance.verify import verify_database
from qmgr.server.authentication import TokenService
from tests.harness.in_process import InProcessNode

NETWORK = """insecure = true
[nodes.HQ]
address = "127.0.0.1:1"
max_bytes = "16MiB"
queues = { ORDERS = {}, LATER = {} }
[nodes.SHOP1]
queues = { PRICES = {} }
"""
DAY = 86400


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, NETWORK)
    yield node
    node.close()


@pytest.fixture
def client(node):
    return node.create_client()


def list_records(node, **filters):
    return node.create_client().call(ListAudit(**filters)).records


def count_rows(node):
    return node.broker.store.db.count_rows("audit")


def test_later_action_on_a_message_keeps_the_earlier_records(node, client):
    changed_id, other_id = client.put_many("ORDERS", [b"changed", b"untouched"])
    for operator, action, target in [("anna", "cancel", None), ("ben", "retry", None), ("anna", "move", "LATER")]:
        client.session.principal = operator
        client.call(ChangeMessages(action, ids=[changed_id], to=target))
    node.restart()
    client = node.create_client()
    records = client.trace(changed_id)[0].audit
    assert [(record.who, record.action) for record in records] == [
        ("anna", "cancel messages"),
        ("ben", "retry messages"),
        ("anna", "move messages"),
    ]
    assert (records[2].detail, records[2].outcome) == (f"ids={changed_id} to=LATER", "1 changed")
    assert list_records(node, message=changed_id) == records[::-1]
    assert client.trace(other_id)[0].audit == []
    assert verify_database(node.broker.store.db).findings == []


def test_request_that_changes_nothing_leaves_no_record(node, client):
    assert client.call(ChangeMessages("delete", "ORDERS")).count == 0
    with pytest.raises(QmgrError):
        client.call(StopChannels("MISSING"))
    client.call(ListQueues())
    client.put("ORDERS", b"order")
    client.ack(client.get("ORDERS"))
    assert count_rows(node) == 0


def test_crash_in_a_bulk_action_leaves_a_record_of_exactly_the_changed_messages(node, client):
    message_ids = [client.put("ORDERS", b"order") for _ in range(SLICE_SIZE + 10)]
    node.broker.handle_request(ChangeMessages("delete", "ORDERS"), Call(Session("anna"), lambda reply: None))
    node.broker.commit()
    node.restart()
    client = node.create_client()
    (record,) = list_records(node)
    assert (record.who, record.action, record.outcome) == ("anna", "delete messages", None)
    remaining_ids = {message.id for message in client.get("ORDERS", 1000)}
    assert len(remaining_ids) == 10
    assert {id for id in message_ids if not client.trace(id)[0].audit} == remaining_ids


def test_crash_before_the_commit_leaves_neither_the_change_nor_the_record(node, client):
    client.put("ORDERS", b"order")
    node.broker.handle_request(ChangeMessages("delete", "ORDERS"), Call(Session("anna"), lambda reply: None))
    node.restart()
    assert list_records(node) == []
    assert len(node.create_client().get("ORDERS")) == 1


def test_bulk_action_writes_few_rows(node, client):
    for _ in range(2 * SLICE_SIZE + 1):
        last_id = client.put_many("ORDERS", [b"x"] * 40)[-1]
    count = client.call(ChangeMessages("delete", "ORDERS")).count
    (record,) = client.trace(last_id)[0].audit
    assert record.outcome == f"{count:,} changed"
    # The action, its outcome, and one row for each of three steps, or two if a step's ids span two buckets.
    assert count > 10_000 and count_rows(node) <= 8


@pytest.mark.slow
def test_flood_of_actions_removes_no_record(node, client):
    message_id = client.put("ORDERS", b"order")
    client.call(RecordCommand("first action"))
    for _ in range(600):
        for action in ("cancel", "retry"):
            node.broker.handle_request(ChangeMessages(action, ids=[message_id]), Call(client.session, lambda _: None))
    node.run_until_idle(2 * audit.EXPIRY_INTERVAL)
    assert len(list_records(node, action="first")) == 1
    assert len(client.trace(message_id)[0].audit) == MAX_TRACED_RECORDS
    numbers, before = [], None
    while not numbers or before:
        page = client.call(ListAudit(message=message_id, before=before, limit=1000))
        numbers, before = numbers + [record.number for record in page.records], page.next
    assert len(numbers) == 1200 and numbers == sorted(set(numbers), reverse=True)


def test_filters_and_paging(node, client):
    for operator, request in [("Anna", StopChannels("HQ.*")), ("ben", StartChannels("*")), ("ben", RecordCommand("x"))]:
        client.session.principal = operator
        client.call(request)
        node.run_until_idle(60)
    third, second, first = list_records(node)
    assert (first.action, first.detail, first.outcome) == ("stop channels", "pattern=HQ.*", "changed HQ.TO.SHOP1")
    assert list_records(node, who="anna") == list_records(node, action="STOP") == [first]
    assert list_records(node, text="shop1.to.hq") == [second]
    assert list_records(node, since=second.at, until=second.at + timedelta(seconds=1)) == [second]
    page = client.call(ListAudit(limit=2))
    assert (page.records, page.next) == ([third, second], second.number)
    page = client.call(ListAudit(before=page.next, limit=1))
    assert (page.records, page.next) == ([first], None)
    assert list_records(node, before=0) == []
    with pytest.raises(BadRequest, match="not a message id"):
        list_records(node, message="order-17")


def test_records_outlast_history_and_expire_after_the_retention(node, client):
    message_id = client.put("ORDERS", b"order")
    client.call(ChangeMessages("delete", "ORDERS"))
    node.run_until_idle((RETENTION_DAYS - 1) * DAY)
    client.call(RecordCommand("recent action"))
    assert len(list_records(node, message=message_id)) == 1
    node.run_until_idle(2 * DAY)
    assert [record.action for record in list_records(node)] == ["recent action"]
    assert count_rows(node) == 1


def test_later_messages_of_a_bulk_action_expire_with_history(node, client, monkeypatch):
    monkeypatch.setattr("qmgr.store.audit.FULLY_RETAINED_STEPS", 1)
    message_ids = [client.put("ORDERS", b"order") for _ in range(SLICE_SIZE + 1)]
    client.call(ChangeMessages("delete", "ORDERS"))
    node.run_until_idle(6 * DAY)
    assert len(list_records(node, message=message_ids[-1])) == 1
    node.run_until_idle(2 * DAY)
    assert list_records(node, message=message_ids[-1]) == []
    assert list_records(node, message=message_ids[0])[0].outcome == f"{SLICE_SIZE + 1} changed"


def test_resend_is_recorded_without_its_search_text_and_its_dry_run(node, client):
    message_id = client.put("ORDERS", b"card 4111")
    for dry_run in (True, False):
        request = ResendMessages("LATER", queue="ORDERS", contains="4111", dry_run=dry_run)
        while cursor := client.call(request).next:
            request.after = cursor
        assert bool(count_rows(node)) != dry_run
    (record,) = client.trace(message_id)[0].audit
    assert (record.detail, record.outcome) == ("to=LATER queue=ORDERS contains=(hidden)", "1 copied")


def test_wall_clock_jump_erases_nothing(node, client):
    client.call(RecordCommand("first action"))
    node._environment = replace(node._environment, read_wall_time=lambda: 3e9 + node.now)
    node.restart()
    node.run_until_idle(2 * audit.EXPIRY_INTERVAL)
    assert len(list_records(node)) == 1


@pytest.mark.slow
def test_actions_on_a_full_store_are_recorded(node, client):
    for size in (100_000, 1000):
        with pytest.raises(NoSpace):
            while True:
                client.put("ORDERS", bytes(size))
    client.call(StopChannels("*"))
    assert client.call(ChangeMessages("delete", "ORDERS")).count
    assert [record.action for record in list_records(node)] == ["delete messages", "stop channels"]


def test_flood_on_a_full_disk_is_refused_but_deletions_run(node, client, monkeypatch):
    client.put("ORDERS", b"order")
    monkeypatch.setattr(audit, "MAX_REQUESTS_WITHOUT_SPACE", 3)
    with monkeypatch.context() as patch:
        patch.setattr(node.broker.store.capacity, "has_file_space", lambda size_bytes: False)
        for _ in range(3):
            client.call(StartChannels("*"))
        with pytest.raises(NoSpace, match="audit record"):
            client.call(StopChannels("*"))
        assert client.call(ChangeMessages("delete", "ORDERS")).count == 1
    client.call(StopChannels("*"))
    assert len(list_records(node)) == 5


def test_token_is_revoked_after_a_flood_on_a_full_disk(node, client, monkeypatch):
    node.broker.register_handlers(TokenService(node.broker).get_handlers())
    client.call(CreateToken("script", Scope.OPERATE))
    monkeypatch.setattr(audit, "MAX_REQUESTS_WITHOUT_SPACE", 0)
    monkeypatch.setattr(node.broker.store.capacity, "has_file_space", lambda size_bytes: False)
    client.call(RevokeToken("script"))
    assert list_records(node)[0].action == "revoke token"


def test_revocation_of_a_node_without_renewals_is_not_recorded_as_no_change(node, client):
    node.broker.register_handlers({RevokeNode: lambda context, request, call: []})
    client.call(RevokeNode("SHOP1"))
    assert [(record.action, record.outcome) for record in list_records(node)] == [("revoke node", "done")]


def test_new_request_type_is_recorded_without_secrets_and_bodies(node, client):
    class RotateWidget(Request[None]):
        name: str
        password: str
        contains: str
        content: bytes
        parts: list[list[bytes]]
        force: bool = False

    node.broker.register_handlers({RotateWidget: lambda context, request, call: None})
    client.call(RotateWidget("left", "hunter2", "card number", b"private", [[b"private"]]))
    (record,) = list_records(node)
    assert record.action == "rotate widget"
    assert record.detail == "name=left password=(hidden) contains=(hidden) content=(hidden) parts=(hidden)"


def test_long_parameters_are_abbreviated():
    detail = audit_text.describe_parameters(ChangeMessages("retry", ids=[str(number) for number in range(5000)]))
    assert detail.endswith(",19 and 4,980 more")
