"""Dedupe conflicts at the origin, and limits that apply to a request as a whole."""

import pytest

import qmgr
from qmgr.api.messaging import Settle, Verdict
from qmgr.client.prepared import PreparedRequest, prepare_messages
from qmgr.client.targets import build_queue_target, build_route_target
from tests.queues.dedupe.network import DAY


def prepare_put(queue, *bodies, **fields):
    return prepare_messages(build_queue_target(queue, {}), bodies, fields, 1 << 20)


def commit_puts(client, puts):
    """Store puts to several targets in one commit."""
    client.send_request(PreparedRequest(Settle([], [put.request for put in puts]), puts))


def create_keyed_message(body, key):
    return qmgr.Outgoing(body, {"dedupe_key": key})


@pytest.mark.parametrize("prefix", [b"", b"x" * 700_000], ids=["small", "large"])
def test_known_key_with_another_body_is_rejected(network, prefix):
    hq = network.hq
    first_id = hq.api.put("ORDERS", prefix + b"monday", dedupe_key="prices.csv")
    for _ in ("waiting", "archived"):
        with pytest.raises(qmgr.DedupeConflict, match=r"prices\.csv") as raised:
            hq.api.put_many("ORDERS", [b"same batch", create_keyed_message(prefix + b"tuesday", "prices.csv")])
        assert raised.value.original_id == first_id
        assert hq.api.put("ORDERS", prefix + b"monday", dedupe_key="prices.csv", headers={"n": 2}) == first_id
        assert b"same batch" not in [message.body for message in hq.consume_all("ORDERS")]
        hq.advance_time(DAY)


def test_conflict_between_two_puts_of_one_request_stores_neither(network):
    with pytest.raises(qmgr.DedupeConflict):
        commit_puts(network.hq.api, [prepare_put("ORDERS", body, dedupe_key="k") for body in (b"1", b"2")])
    assert network.hq.consume_all("ORDERS") == []


def test_resent_put_reports_the_same_skipped_conflicts(network):
    put = prepare_put(
        "ORDERS",
        create_keyed_message(b"1", "a"),
        create_keyed_message(b"2", "a"),
        create_keyed_message(b"1", "a"),
        create_keyed_message(b"3", "b"),
    )
    put.request.skip_conflicts = True
    put_reply = network.hq.api.send_prepared(put)
    assert [conflict.index for conflict in put_reply.conflicts] == [1]
    assert [duplicate.index for duplicate in put_reply.duplicates] == [2]
    assert network.hq.api.send_prepared(put) == put_reply
    assert [message.body for message in network.hq.consume_all("ORDERS")] == [b"1", b"3"]


def test_max_depth_applies_to_all_puts_of_a_request(network):
    with pytest.raises(qmgr.QueueFull):
        commit_puts(network.hq.api, [prepare_put("SMALL", b"") for _ in range(10)])
    assert network.hq.consume_all("SMALL") == []


def test_ack_frees_depth_for_a_put_in_the_same_request(network):
    hq = network.hq
    hq.api.put_many("SMALL", [b"1", b"2"])
    (message,) = hq.api.get("SMALL")
    for verdict, bodies in ((Verdict.RETRY, [b"3"]), (Verdict.ACK, [b"3", b"4"])):
        with pytest.raises(qmgr.QueueFull):
            hq.api.settle(message, verdict, publishing=[prepare_put("SMALL", body) for body in bodies])
    hq.api.settle(message, Verdict.ACK, publishing=[prepare_put("SMALL", b"3")])
    assert [message.body for message in hq.consume_all("SMALL")] == [b"2", b"3"]


def test_max_bytes_applies_to_all_puts_of_a_request(create_network):
    hq = create_network(max_bytes="4MiB").hq
    with pytest.raises(qmgr.NoSpace):
        commit_puts(hq.api, [prepare_put("ORDERS", bytes(500_000)) for _ in range(10)])
    assert hq.consume_all("ORDERS") == []


def test_ack_frees_space_for_a_publication_in_the_same_request(create_network):
    hq = create_network(max_bytes="4MiB").hq
    body = bytes(100_000)
    with pytest.raises(qmgr.NoSpace):
        for _ in range(50):
            hq.api.publish("note", body, source="erp")
    (message,) = hq.api.get("crm")
    publication = prepare_messages(build_route_target("note", "erp", None, {}), [body], {}, 1 << 20)
    hq.api.settle(message, Verdict.ACK, publishing=[publication])
    assert hq.consume_all("crm")[-1].id == publication.get_message_ids()[0]
