"""An operator's change applies to one copy in one state, and each copy keeps its own history."""

import random

import pytest

import qmgr
from qmgr import config
from qmgr.api.operating import ChangeCopies, ChangeMessages, ListMessages, ShowMessage
from qmgr.api.reasons import Reason, ReasonCode
from qmgr.errors import Conflict
from tests.handlers.bus import change_messages, list_queue_messages, wait_for_copy
from tests.harness.in_process import InProcessNode

#: HQ publishes `price` to two systems on SHOP1, which never runs, and `note` to two local systems.
CONFIG = """insecure = true
[nodes.HQ]
address = "127.0.0.1:1"
[nodes.HQ.queues]
A = {}
B = {}
TO_A = { target = "A" }
[nodes.SHOP1]
[systems]
erp = { node = "HQ" }
crm = { node = "HQ", groups = ["offices"] }
web = { node = "HQ", groups = ["offices"] }
till = { node = "SHOP1", groups = ["devices"] }
scale = { node = "SHOP1", groups = ["devices"] }
[classes]
price = {}
note = {}
[[routes]]
class = "price"
source = "erp"
destination = "devices"
[[routes]]
class = "note"
source = "erp"
destination = "offices"
[[routes]]
class = "note"
source = "erp"
destination = "crm"
"""
ACTIONS = ["retry", "cancel", "delete", "move"]


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG)
    yield node
    node.close()


@pytest.fixture
def client(node):
    return node.create_client()


def list_messages(client, queue):
    return client.call(ListMessages(queue)).messages


def change_row(client, action, row):
    """Send what the console sends for a row of a listing."""
    selectors = {name: getattr(row, name) for name in ("destination", "copy", "status", "attempts")}
    return client.call(ChangeCopies(action, row.queue, [row.id], to="B" if action == "move" else None, **selectors))


def trace_states(client, message_id, destination):
    copies = client.trace(message_id)[0].copies
    return [(copy.status, copy.reason) for copy in copies if copy.destination == destination]


def put_failed_message(client, reason="no such article"):
    message_id = client.put("A", b"tea")
    client.fail(client.get("A"), reason)
    return message_id


def put_two_copies_in_one_queue(client):
    message_id = client.publish("note", b"tea", source="erp")
    for inbox in ("crm", "web"):
        assert client.call(ChangeMessages("move", inbox, to="A")).count == 1
    return message_id


def dead_letter_all(node, peer):
    queues = node.broker.queues
    reason = Reason(ReasonCode.TOO_LARGE, "too large")
    for subqueue in queues.transmission_queues[peer].send_subqueues.values():
        for entry in subqueue.subqueue.iter_entries():
            destination, priority = subqueue.send_state.destination, subqueue.state.priority
            queues.dead_letters.copy_to_dead_letter(entry, entry.live_mask, destination, priority, reason)
            subqueue.remove_messages(entry, entry.live_mask)
    node.run_until_idle()


@pytest.mark.parametrize("action", ["cancel", "delete", "move"])
@pytest.mark.parametrize("destination", ["till@SHOP1", "till"])
def test_destination_selects_one_of_two_copies_for_one_node(client, action, destination):
    message_id = client.publish("price", b"2.40", source="erp")
    change_result = client.call(ChangeCopies(action, ids=[message_id], destination=destination, to="B"))
    assert (change_result.count, change_result.too_late) == (1, 0)
    assert [row.destination for row in list_messages(client, "SHOP1")] == ["scale@SHOP1"]


def test_destination_filters_a_whole_queue(client):
    client.publish_many("price", [b"1", b"2"], source="erp")
    assert client.call(ChangeCopies("cancel", "SHOP1", destination="till@SHOP1")).count == 2
    assert [row.destination for row in list_messages(client, "SHOP1")] == ["scale@SHOP1"] * 2


def test_destination_may_be_an_alias(client):
    message_id = put_failed_message(client)
    assert client.call(ChangeCopies("retry", ids=[message_id], destination="TO_A@HQ")).count == 1


def test_unknown_destination_changes_nothing(client):
    message_id = put_failed_message(client)
    with pytest.raises(Conflict, match="no copy with destination=B@HQ"):
        client.call(ChangeCopies("delete", ids=[message_id], destination="B@HQ"))
    assert len(list_messages(client, "A")) == 1


@pytest.mark.parametrize("selector", [{"copy": 0}, {"attempts": 0}])
def test_copy_and_attempts_require_an_id(client, selector):
    with pytest.raises(qmgr.BadRequest, match="Give its id"):
        client.call(ChangeCopies("delete", "A", **selector))


@pytest.mark.parametrize("action", ACTIONS)
def test_change_is_rejected_in_every_later_state(client, action):
    put_failed_message(client)
    (row,) = list_messages(client, "A")

    def assert_rejected(expected):
        rows_before = list_messages(client, "A")
        with pytest.raises(Conflict, match=f"expected status=error, attempts=1, but .* now has {expected}"):
            change_row(client, action, row)
        assert list_messages(client, "A") == rows_before

    change_row(client, "retry", row)
    assert_rejected("status=awaiting_processing")
    delivery = client.get("A")
    assert_rejected("status=processing")
    client.fail(delivery, "out of stock")
    assert_rejected(r"status=error, attempts=2 \(out of stock\)")
    change_row(client, "retry", list_messages(client, "A")[0])
    client.ack(client.get("A"))
    assert_rejected("status=processed")


def test_each_id_is_checked_against_the_status(client):
    failed_id, waiting_id = put_failed_message(client), client.put("A", b"milk")
    change_result = client.call(ChangeMessages("delete", ids=[waiting_id, failed_id], status="error"))
    (conflict,) = change_result.conflicts
    assert (change_result.count, waiting_id in conflict, "status=awaiting_processing" in conflict) == (1, True, True)
    assert [row.id for row in list_messages(client, "A")] == [waiting_id]


def test_cancel_and_delete_keep_the_error_text(client):
    message_id = put_failed_message(client)
    for _ in range(2):
        client.call(ChangeMessages("cancel", ids=[message_id]))
    expected = "cancelled by a test; before that: no such article"
    assert [row.reason for row in list_messages(client, "A")] == [expected]
    client.call(ChangeMessages("delete", ids=[message_id]))
    assert trace_states(client, message_id, "A@HQ") == [("cancelled", f"deleted by a test; before that: {expected}")]


def test_two_routes_to_one_system_make_one_copy(client):
    client.publish("note", b"tea", source="erp")
    assert len(list_messages(client, "crm")) == 1


@pytest.mark.parametrize("fail_first", [True, False])
def test_failed_copy_is_shown_traced_and_retried_after_the_other_is_acked(node, client, fail_first):
    message_id = put_two_copies_in_one_queue(client)
    for should_fail in (fail_first, not fail_first):
        delivery = client.get("A", 1)
        if should_fail:
            client.fail(delivery, "no such article")
        else:
            client.ack(delivery)
    node.restart()
    client = node.create_client()

    (row,) = client.call(ShowMessage(message_id))
    assert (row.status, row.reason, row.body) == ("error", "no such article", b"tea")
    assert sorted(trace_states(client, message_id, "A@HQ")) == [("error", "no such article"), ("processed", None)]
    assert client.call(ChangeCopies("retry", ids=[message_id], destination="A@HQ", status="error")).count == 1
    client.ack(client.get("A"))
    assert trace_states(client, message_id, "A@HQ") == [("processed", None)] * 2


@pytest.mark.parametrize("action", ACTIONS)
def test_two_failed_copies_in_one_queue_are_changed_separately(client, action):
    message_id = put_two_copies_in_one_queue(client)
    for reason in ("first error", "second error"):
        client.fail(client.get("A", 1), reason)
    first_row, second_row = list_messages(client, "A")
    with pytest.raises(Conflict, match=f"2 copies match.*copy {first_row.copy} .*copy {second_row.copy} "):
        client.call(ChangeCopies(action, ids=[message_id], destination="A@HQ", status="error", to="B"))

    assert change_row(client, action, second_row).count == 1
    assert [row for row in list_messages(client, "A") if row.status == "error"] == [first_row]
    with pytest.raises(Conflict, match=f"copy {second_row.copy} "):
        change_row(client, action, second_row)


def test_two_dead_copies_keep_their_own_history(node, client):
    message_id = client.publish("price", b"2.40", source="erp")
    dead_letter_all(node, "SHOP1")
    for row in list_messages(client, "DEAD"):
        assert change_row(client, "cancel", row).count == 1
    rows = client.call(ShowMessage(message_id))
    expected = "cancelled by a test; before that: too large"
    assert {row.destination: row.reason for row in rows} == {"scale@SHOP1": expected, "till@SHOP1": expected}

    assert client.call(ChangeCopies("move", "DEAD", [message_id], destination="till@SHOP1")).count == 1
    assert [row.destination for row in list_messages(client, "DEAD")] == ["scale@SHOP1"]
    assert [status for status, _ in trace_states(client, message_id, "till")] == ["awaiting_send"]
    assert trace_states(client, message_id, "scale") == [("error", "dead on HQ: too large")]


def test_origin_traces_two_copies_in_one_remote_queue(nodes):
    hq, shop, _ = nodes
    message_id = hq.client.publish("note", b"", source="crm")
    for inbox in ("small", "erp"):
        change_messages(hq, "move", inbox, to="till1@SHOP1")
    shop.wait_for_depth("till1", 2)
    shop.client.fail(shop.client.get("till1", 1), "no such article")
    shop.consume_messages("till1", 1)
    wait_for_copy(hq, message_id, "till1", remote_status="processed")
    copies = [copy for copy in hq.client.trace(message_id)[0].copies if copy.destination == "till1"]
    assert [(copy.remote_status, copy.reason) for copy in copies] == [("error", "no such article"), ("processed", None)]
    assert [row.copy for row in list_queue_messages(shop, "till1")] == [copies[0].copy]


def test_retry_of_a_batch_keeps_the_attempt_count_of_each_message(client):
    first_id, second_id = client.put_many("A", [b"1", b"2"])
    client.retry(client.get("A", 2), delay=0)
    client.fail(client.get("A", 1), "no such article")
    client.call(ChangeMessages("cancel", "A"))
    client.call(ChangeMessages("retry", "A"))
    assert {row.id: row.attempts for row in list_messages(client, "A")} == {first_id: 2, second_id: 1}


@pytest.mark.parametrize("action", ["retry", "cancel", "move"])
def test_full_store_rejects_change_but_not_delete(node, client, action):
    # Changing one message of a batch adds an entry. Changing a whole entry only replaces it.
    message_id, _ = client.put_many("A", [b"tea", b"milk"])
    client.fail(client.get("A", 2), "no such article")
    for _ in range(30):
        client.put("B", random.randbytes(100_000))
    node.broker.write_checkpoint()
    node.network = config.parse_network(
        CONFIG.replace("[nodes.HQ]", '[nodes.HQ]\nmax_bytes = "1MiB"'), node.network.path
    )
    node.broker.apply_config(node.network)
    rows = list_messages(client, "A")
    with pytest.raises(qmgr.NoSpace):
        change_row(client, action, rows[0])
    assert list_messages(client, "A") == rows
    assert client.call(ChangeMessages("delete", ids=[message_id])).count == 1


def test_listing_shows_the_dedupe_key_of_each_message(client):
    client.put_many("A", [qmgr.Outgoing(b"tea", {"dedupe_key": "order-17"}), b"milk"])
    assert [row.dedupe_key for row in list_messages(client, "A")] == ["order-17", None]
