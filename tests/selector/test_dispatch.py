"""Gets and listings with selectors, on a broker in this process. `tests/queues/test_model.py` adds random faults."""

from itertools import pairwise

import pytest

import qmgr
from qmgr.api.messaging import Get, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.api.status import Status
from qmgr.broker.session import Call, Session
from qmgr.selector import matching
from qmgr.store.checksums import BLOBS
from tests.harness.in_process import InProcessNode

RED, BLUE = "color = 'red'", "color = 'blue'"


class SelectorNode(InProcessNode):
    """A node with the queue Q, which counts the evaluations of selectors."""

    def __init__(self, directory):
        super().__init__(directory, "insecure = true\n[nodes.HQ.queues.Q]\n")
        self.client = self.create_client()
        self.evaluation_count = 0

    def put_bodies(self, text, **options):
        """Put one batch with a message for each word. Its first letter is the color, and a suffix ":K" the key."""
        messages = []
        for word in text.split():
            body, _, key = word.partition(":")
            headers = {"color": {"r": "red", "b": "blue"}[body[0]]}
            messages.append(qmgr.Outgoing(body.encode(), {"headers": headers, "key": key or None}))
        return self.client.put_many("Q", messages, **options)

    def get_messages(self, selector=None, max_count=100, **options):
        return self.client.decode_deliveries(self.client.call(Get("Q", max_count, selector=selector, **options)))

    def consume_bodies(self, selector=None, max_count=100):
        messages = self.get_messages(selector, max_count)
        if messages:
            self.client.ack(messages)
        return join_bodies(messages)

    def submit_request(self, request):
        """Pass `request` to the broker without running it, and return the list that receives the reply."""
        replies = []
        self.broker.handle_request(request, Call(Session("a test"), replies.append))
        return replies

    def count_evaluations_per_iteration(self, replies):
        """Run iterations until `replies` has an item, and return the number of evaluations in each."""
        totals = [self.evaluation_count]
        while not replies:
            assert len(totals) < 10_000
            self.broker.run_iteration()
            totals.append(self.evaluation_count)
        return [total - previous_total for previous_total, total in pairwise(totals)]


def join_bodies(messages):
    return " ".join(message.body.decode() for message in messages)


@pytest.fixture
def node(tmp_path, monkeypatch):
    node, build_variables = SelectorNode(tmp_path), matching.build_selector_variables

    def count_evaluation(*arguments):
        node.evaluation_count += 1
        return build_variables(*arguments)

    monkeypatch.setattr(matching, "build_selector_variables", count_evaluation)
    yield node
    node.close()


def test_passed_messages_stay_in_order_for_other_consumers(node):
    node.put_bodies("b1 r1 b2")
    node.put_bodies("b3")
    node.put_bodies("r2 b4 r3")
    assert node.consume_bodies(RED, 2) == "r1 r2"
    node.put_bodies("b5")
    assert node.consume_bodies(None, 1) == "b1"
    assert node.consume_bodies(BLUE, 1) == "b2"
    messages = node.get_messages()
    assert join_bodies(messages) == "b3 b4 r3 b5"
    assert {message.attempt for message in messages} == {1}


def test_matches_follow_priority_and_then_retries_precede_fresh_messages(node):
    node.put_bodies("r1 b1 r2 r3")
    first, second = node.get_messages(RED, 2)
    node.client.retry(second, delay=5)
    node.client.settle(first, Verdict.RELEASE)
    node.put_bodies("b2 r4", priority=9)
    node.run_until_idle(5)
    assert node.consume_bodies(RED) == "r4 r2 r1 r3"
    assert node.consume_bodies() == "b2 b1"


@pytest.mark.parametrize("removal", ["ack", "expiry", "delete", "cancel"])
def test_message_that_does_not_match_blocks_its_key_until_it_leaves(node, removal):
    ids = node.put_bodies("b1:K", expiry=10)
    node.put_bodies("r1:K r2:L")
    assert node.consume_bodies(RED) == "r2"
    replies = node.submit_request(Get("Q", 10, wait=60, selector=RED))
    node.run_until_idle()
    assert not replies
    if removal == "ack":
        assert node.consume_bodies(BLUE) == "b1"
    elif removal == "expiry":
        node.run_until_idle(11)
    else:
        node.client.call(ChangeMessages(removal, ids=ids))
    assert join_bodies(node.client.decode_deliveries(replies[0])) == "r1"


def test_run_ends_before_a_message_that_does_not_match(node):
    node.put_bodies("r1:K r2:K b1:K r3:K r4:L r5:L")
    assert join_bodies(node.get_messages(RED, max_successors=100)) == "r1 r4 r2 r5"


def test_suspected_poison_message_is_isolated_only_from_the_gets_that_it_matches(node):
    node.put_bodies("b1 r1 r2 b2")
    assert join_bodies(node.get_messages(BLUE, 1, lease=1)) == "b1"
    node.run_until_idle(2)
    assert join_bodies(node.get_messages(RED, ahead=True)) == "r1 r2"
    assert node.get_messages(BLUE, ahead=True) == []
    assert join_bodies(node.get_messages(BLUE, past_suspects=True)) == "b2"
    (suspect,) = node.get_messages("JMSXDeliveryCount = 2")
    assert suspect.body == b"b1" and suspect.received.delivery.alone


def test_scheduled_message_matches_only_when_it_is_due(node):
    node.put_bodies("r1", delay=30)
    assert node.consume_bodies(RED) == ""
    node.run_until_idle(31)
    assert node.consume_bodies(RED) == "r1"


def test_waiting_selector_that_matches_nothing_does_not_delay_later_gets(node):
    pending_replies = [node.submit_request(Get("Q", wait=60, selector=text)) for text in ("FALSE", RED, None)]
    node.put_bodies("b1 r1")
    bodies = [
        join_bodies(node.client.decode_deliveries(replies[0])) if replies else None for replies in pending_replies
    ]
    assert bodies == [None, "r1", "b1"]
    node.run_until_idle(60)
    assert pending_replies[0] == [[]]


def test_backlog_is_evaluated_once_across_arrivals_and_gets(node):
    for _ in range(30):
        node.put_bodies("b " * 20)
    replies = node.submit_request(Get("Q", wait=60, selector=RED))
    for _ in range(10):
        node.put_bodies("b")
    node.put_bodies("r1 r2 r3")
    assert join_bodies(node.client.decode_deliveries(replies[0])) == "r1"
    assert [node.consume_bodies(RED, 1) for _ in range(3)] == ["r2", "r3", ""]
    assert node.evaluation_count == 613
    # A message that returns to the head of the queue costs at most its own batch.
    node.client.settle(node.get_messages(None, 1), Verdict.RELEASE)
    assert node.consume_bodies(RED) == ""
    assert node.evaluation_count <= 633


@pytest.mark.parametrize("limit", ["passed_messages.MAX_LOGGED_CHANGES", "selector_scan.MAX_REVISITS"])
def test_scan_that_missed_many_changes_still_finds_every_match(node, monkeypatch, limit):
    monkeypatch.setattr(f"qmgr.queues.{limit}", 2)
    for body in ("r1", "b1", "r2", "r3", "r4", "b2"):
        node.put_bodies(body)
    messages = node.get_messages(RED)
    node.client.settle(messages, Verdict.RELEASE)
    assert node.consume_bodies(BLUE, 1) == "b1"
    assert node.consume_bodies(RED) == "r1 r2 r3 r4"


def test_pending_get_keeps_its_scan_when_the_cache_is_full(node, monkeypatch):
    monkeypatch.setattr("qmgr.queues.selective_dispatch.MAX_CACHED_SCANS", 1)
    pending_replies = [node.submit_request(Get("Q", wait=60, selector=f"n = {number}")) for number in range(5)]
    for _ in range(20):
        node.put_bodies("b")
    node.client.put_many("Q", [qmgr.Outgoing(b"", {"headers": {"n": number}}) for number in range(5)])
    assert all(pending_replies)
    assert node.evaluation_count <= 5 * 25


def test_removed_messages_leave_no_state(node):
    node.put_bodies("b1 b2:K b3:K", expiry=10)
    node.put_bodies("b4")
    assert node.consume_bodies(RED) == ""
    node.run_until_idle(11)
    node.client.call(ChangeMessages("delete", "Q"))
    assert node.consume_bodies(RED) == ""
    dispatcher = node.broker.queues.local_queues["Q"].dispatcher
    assert (dispatcher.selective.passed_messages.base_refs, dispatcher.key_locks.owners) == ({}, {})


@pytest.mark.parametrize("request_type", [Get, ListMessages])
def test_costly_selector_is_evaluated_in_steps_within_one_batch(node, request_type):
    selector = " OR ".join(f"n={number}" for number in range(1000, 1200))
    node.client.put_many(
        "Q", [qmgr.Outgoing(b"%d" % number, {"headers": {"n": number}}) for number in range(700, 1001)]
    )
    replies = node.submit_request(request_type("Q", selector=selector))
    is_get = request_type is Get
    assert node.evaluation_count <= 100
    assert max(node.count_evaluations_per_iteration(replies)) <= 100
    messages = node.client.decode_deliveries(replies[0]) if is_get else replies[0].messages
    assert len(messages) == 1 and node.evaluation_count == 301


def test_long_scans_share_one_budget_and_let_other_gets_proceed(node):
    node.put_bodies("b " * 300)
    selector = " OR ".join(f"n={number}" for number in range(200))
    scan_replies = [node.submit_request(Get("Q", selector=f"{selector} OR m={number}")) for number in range(3)]
    plain_replies = node.submit_request(Get("Q"))
    counts = node.count_evaluations_per_iteration(plain_replies)
    assert not any(scan_replies)
    counts += node.count_evaluations_per_iteration(scan_replies[2])
    assert max(counts) <= 200


def test_listing_pages_through_matches_without_leasing_them(node):
    node.put_bodies("r1 b1 r2 r3")
    node.put_bodies("b2 r4")
    node.client.fail(node.get_messages(RED, 1), "broken")
    first_page = node.client.call(ListMessages("Q", limit=2, body_bytes=10, selector=RED))
    second_page = node.client.call(ListMessages("Q", after=first_page.next, body_bytes=10, selector=RED))
    assert [join_bodies(page.messages) for page in (first_page, second_page)] == ["r2 r3", "r4 r1"]
    assert join_bodies(node.client.call(ListMessages("Q", Status.ERROR, body_bytes=10, selector=RED)).messages) == "r1"
    assert node.consume_bodies() == "b1 r2 r3 b2 r4"


def test_listing_omits_messages_that_are_removed_between_its_steps(node):
    node.put_bodies("r " * 300)
    selector = " OR ".join([*(f"n={number}" for number in range(200)), RED])
    replies = node.submit_request(ListMessages("Q", limit=1000, selector=selector))
    messages = node.submit_request(ChangeMessages("delete", "Q"))
    node.run_until_idle()
    assert messages[0].count == 300 and replies[0].messages == []


@pytest.mark.parametrize("request_type", [Get, ListMessages])
def test_invalid_selector_fails_only_its_request(node, request_type):
    node.put_bodies("r1")
    with pytest.raises(qmgr.BadRequest, match="Invalid selector: unexpected end"):
        node.client.call(request_type("Q", selector="color ="))
    assert node.consume_bodies("") == "r1"


@pytest.mark.parametrize("selector", [None, BLUE])
def test_get_that_skips_many_suspects_finishes_while_another_selector_waits(node, monkeypatch, selector):
    for _ in range(20):
        node.put_bodies("b1")
    node.get_messages(lease=1)
    node.run_until_idle(2)
    node.put_bodies("b2")
    monkeypatch.setattr("qmgr.queues.dispatch.SCAN_LIMIT", 100)
    node.submit_request(Get("Q", wait=60, selector=RED))
    replies = node.submit_request(Get("Q", past_suspects=True, selector=selector))
    node.count_evaluations_per_iteration(replies)
    assert join_bodies(node.client.decode_deliveries(replies[0])) == "b2"
    assert node.consume_bodies(selector) == "b1"


def test_trace_explains_a_message_that_no_waiting_selector_matches(node):
    (message_id,) = node.put_bodies("b1")
    node.submit_request(Get("Q", wait=60, selector=RED))
    node.run_until_idle()
    (copy,) = node.client.trace(message_id)[0].copies
    assert copy.reason == "it matches the selector of no waiting consumer"
    node.get_messages(BLUE)
    assert node.client.trace(message_id)[0].copies[0].reason is None


def test_damaged_message_is_dead_lettered_and_not_delivered_or_listed(node):
    for body in ("b1", "r1"):
        node.put_bodies(body)
    db = node.broker.store.db
    blob_key, content = next(iter(db.txn.cursor(db.trees["blobs"])))
    db.write(BLOBS, blob_key, content[:-1] + b"\xff")
    assert join_bodies(node.client.call(ListMessages("Q", body_bytes=10, selector="TRUE")).messages) == "r1"
    assert node.consume_bodies(RED) == "r1"
    assert [len(node.client.call(ListMessages(queue)).messages) for queue in ("Q", "DEAD")] == [0, 1]
