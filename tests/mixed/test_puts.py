"""How a node stores, rejects and delivers the parts of a mixed batch."""

from contextlib import closing

import pytest
from msgspec.structs import replace

import qmgr
from qmgr.api.messaging import Get, Target, TargetPart, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.broker import delivery_runs
from qmgr.client.batch_merge import merge_puts
from qmgr.client.message import DecodedDelivery
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import TargetOptions
from qmgr_channels.envelope import MAX_PARTS
from tests.mixed.network import TILLS, Node, Producer


@pytest.fixture
def hq(tmp_path):
    with closing(Node(tmp_path, "HQ", {})) as node:
        yield node


def build_queue_target(name, priority=None):
    return name, None, None, (), priority, None


def build_route_target(message_class, *recipients):
    return None, message_class, "erp", recipients, None, None


def build_put(*messages):
    """Each message is a target and a body, and optionally its fields."""
    builder = MixedBatchBuilder()
    for target, body, *fields in messages:
        builder.add_targeted_message(target, None, body, dict(*fields))
    return builder.seal_put()


def consume_bodies(node, queue):
    return [message.body for message in node.consume_all(queue)]


def test_classes_and_expiries_share_a_batch_up_to_max_parts(hq):
    producer = Producer(hq)
    producer.put_nowait("LOCAL", b"in flight")
    classes = ["price", "stock", "alert"]
    alternating_puts = [
        producer.publish_nowait(classes[index % 3], b"", source="erp", expiry=index + 1) for index in range(99)
    ]
    assert len({put.batch for put in alternating_puts}) == 1
    producer.complete_all()
    producer.put_nowait("LOCAL", b"in flight")
    distinct_puts = [producer.publish_nowait(f"class {index}", b"", source="erp") for index in range(2 * MAX_PARTS)]
    assert [put.index for put in distinct_puts] == 2 * list(range(MAX_PARTS))


def test_node_of_release_0_1_0_is_sent_no_mixed_batch(hq):
    producer = Producer(hq)
    producer.accumulator.set_welcome(replace(producer.accumulator.welcome, accepts_mixed=False))
    targets = [("price", 5), ("price", 5), ("price", 5), ("price", 6), ("stock", 6)]
    puts = [producer.publish_nowait(name, b"", source="erp", expiry=expiry) for name, expiry in targets]
    assert [put.index for put in puts] == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "options", [{"expiry": -1}, {"expiry": float("nan")}, {"expiry": "1"}, {"recipient": "\ud800"}]
)
def test_invalid_option_fails_only_its_own_call(hq, options):
    producer = Producer(hq)
    for body in (b"1", b"2"):
        producer.publish_nowait("stock", body, source="erp")
    with pytest.raises(qmgr.BadRequest):
        producer.publish_nowait("stock", b"invalid", source="erp", **options)
    producer.complete_all()
    producer.accumulator.raise_failure()
    assert consume_bodies(hq, "crm") == [b"1", b"2"]


def test_flush_reports_a_rejected_part(hq):
    producer = Producer(hq)
    for queue in ("crm", "crm", "MISSING"):
        producer.put_nowait(queue, b"")
    producer.complete_all()
    with pytest.raises(qmgr.NotFound, match="MISSING"):
        producer.accumulator.raise_failure()
    assert len(hq.consume_all("crm")) == 2


def test_resend_repeats_a_rejection_whose_cause_has_ended(hq):
    hq.api.put_many("SMALL", [b"old"] * 5)
    put = build_put((build_queue_target("LOCAL"), b"stored"), (build_queue_target("SMALL"), b"rejected"))
    put_reply = hq.api.send_prepared(put)
    assert [(rejection.packed_mask, rejection.code) for rejection in put_reply.rejections] == [(b"\2", "queue_full")]
    hq.consume_all("SMALL")
    assert consume_bodies(hq, "LOCAL") == [b"stored"]
    hq.advance_time(60)
    assert hq.api.send_prepared(put) == put_reply
    assert hq.consume_all("SMALL") + hq.consume_all("LOCAL") == []


def test_message_is_never_the_duplicate_of_a_rejected_one(hq):
    hq.api.put_many("SMALL", [b"old"] * 5)
    put = build_put(*[(build_queue_target("SMALL", priority), b"", {"dedupe_key": "key"}) for priority in (1, 2)])
    put_reply = hq.api.send_prepared(put)
    assert ([rejection.packed_mask for rejection in put_reply.rejections], put_reply.duplicates) == ([b"\3"], [])


def test_rejected_part_fails_a_settlement_as_a_whole(hq):
    hq.api.put("LOCAL", b"input")
    leased_messages = hq.api.get("LOCAL")
    put = build_put((build_queue_target("crm"), b"output"), (build_queue_target("CLOSED"), b"output"))
    with pytest.raises(qmgr.PutInhibited):
        hq.api.settle(leased_messages, Verdict.ACK, publishing=[put])
    assert hq.consume_all("crm") == []
    hq.api.ack(leased_messages)


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [TargetPart(Target("LOCAL"), b"\1")],
        [TargetPart(Target("LOCAL"), b"\7")],
        [TargetPart(Target("LOCAL"), b"\3"), TargetPart(Target("crm"), b"")],
        [TargetPart(Target("LOCAL"), b"\1")] * 3,
        [TargetPart(Target("LOCAL"), b"\1"), TargetPart(Target("crm", expiry=1), b"\2")],
        [TargetPart(Target(None, "stock", "erp", awaits=True), b"\3")],
    ],
)
def test_malformed_parts_are_refused(hq, parts):
    put = build_put((build_queue_target("LOCAL"), b"1"), (build_queue_target("crm"), b"2"))
    with pytest.raises(qmgr.BadRequest, match="Invalid put"):
        hq.api.call(replace(put.request, parts=parts))
    assert hq.consume_all("LOCAL") == []


def test_large_broadcast_among_unicasts_is_stored_once(hq):
    unicasts = [(build_route_target("price", till), till.encode()) for till in TILLS]
    hq.api.send(build_put(*unicasts, (build_route_target("price"), bytes(200_000)), *unicasts))
    subqueues = hq.store.subqueues.by_number.values()
    sizes = {entry.blob: entry.envelope.size for subqueue in subqueues for entry in subqueue.iter_entries()}
    assert 200_000 < sum(sizes.values()) < 202_000


def test_moved_message_keeps_its_class(hq):
    message_ids = hq.api.send(
        build_put((build_queue_target("crm"), b"put"), (build_route_target("stock", "crm"), b"published"))
    )
    assert hq.api.call(ChangeMessages("move", queue="crm", message_class="stock", to="LOCAL")).count == 1
    for queue, expected in [("crm", (message_ids[0], None, None)), ("LOCAL", (message_ids[1], "stock", "erp"))]:
        assert [(message.id, message.message_class, message.source) for message in hq.consume_all(queue)] == [expected]


def test_client_of_release_0_1_0_gets_runs_of_one_class(hq, monkeypatch):
    monkeypatch.setattr(delivery_runs, "MAX_RUNS", 3)
    put, publish = (build_queue_target("crm"), b"put"), (build_route_target("stock", "crm"), b"published")
    for _ in range(2):
        hq.api.send(build_put(put, publish, publish, put))
    for _ in range(2):
        deliveries = hq.api.call(Get("crm", 100))
        runs = [DecodedDelivery(delivery).create_messages() for delivery in deliveries]
        assert [delivery.envelope.message_class for delivery in deliveries] == [None, "stock", None]
        assert [[message.body for message in run] for run in runs] == [[b"put"], [b"published"] * 2, [b"put"]]
        assert {delivery.attempt for delivery in deliveries} == {1}
        for run in runs:
            hq.api.ack(run)
    assert hq.consume_all("crm") == []


@pytest.mark.parametrize(("may_mix", "expected_count"), [(True, 1), (False, 3)])
def test_merged_puts_keep_order_class_expiry_and_fields(hq, may_mix, expected_count):
    queue_target = TargetOptions("crm", None, None, (), None, None)
    route_target = TargetOptions(None, "stock", "erp", (), None, 60)
    puts = [
        prepare_messages(target, [b"%d" % index], {"dedupe_key": f"key {index}", "headers": {"n": index}}, 100)
        for index, target in enumerate([queue_target, route_target, route_target, queue_target])
    ]
    merged_puts = merge_puts(puts, may_mix=may_mix)
    assert len(merged_puts) == expected_count
    message_ids = [message_id for put in merged_puts for message_id in hq.api.send(put)]
    listed_messages = hq.api.call(ListMessages("crm")).messages
    assert [info.expires_at and (info.expires_at - info.stored_at).seconds for info in listed_messages] == [
        None,
        60,
        60,
        None,
    ]
    received_rows = [
        (item.id, item.message_class, item.body, item.dedupe_key, item.headers) for item in hq.consume_all("crm")
    ]
    assert received_rows == [
        (message_ids[index], message_class, b"%d" % index, f"key {index}", {"n": index})
        for index, message_class in enumerate([None, "stock", "stock", None])
    ]


def test_message_that_is_moved_to_another_node_takes_no_other_body(fleet):
    fleet.hq.api.send(
        build_put((build_queue_target("crm"), b"stays here"), (build_route_target("stock", "crm"), b"moves"))
    )
    fleet.hq.api.call(ChangeMessages("move", queue="crm", message_class="stock", to="IN@SHOP1"))
    (transfer,) = fleet.send_to_shops()["SHOP1"]
    assert b"stays here" not in bytes(transfer.data)
    assert [(message.body, message.message_class) for message in fleet.shops[1].consume_all("IN")] == [
        (b"moves", "stock")
    ]


def test_put_waits_behind_messages_that_overflowed(hq):
    hq.reconfigure(crm_max_depth=3)
    queue_target, route_target = build_queue_target("crm"), build_route_target("stock", "crm")
    puts = [build_put((queue_target, b"1"), *[(route_target, b"2")] * 3), build_put((queue_target, b"3"))]
    hq.api.put("LOCAL", b"input")
    hq.api.settle(hq.api.get("LOCAL"), Verdict.ACK, publishing=puts)
    assert consume_bodies(hq, "crm") == [b"1", b"2", b"2", b"2", b"3"]
