"""Tests of `qmgr get`."""

import base64
import os
import signal
from datetime import UTC, datetime

import pytest

from tests.harness.terminal import spawn_cli


def test_empty_queue_exits_with_4(qmgr):
    assert qmgr("get", "ORDERS", status=4).out == ""


def test_single_body_is_exact_and_multiple_bodies_are_lines(hq, qmgr):
    hq.client.put_many("ORDERS", [b"\x00\xff", b"b", b"c", b"d", b"e"])
    assert qmgr("get", "ORDERS").data == b"\x00\xff"
    assert qmgr("get", "ORDERS", "--count", 2).data == b"b\nc\n"
    assert qmgr("get", "ORDERS", "--all").data == b"d\ne\n"
    assert hq.get_queue("ORDERS").depth == 0


@pytest.mark.parametrize("repeat_count", [1, 500_000])
def test_json_encodes_non_utf8_body_as_base64(hq, qmgr, repeat_count):
    text = 'ж"\n\x9bé' * repeat_count
    truncated_body = text.encode()[:-1]
    ids = hq.client.put_many(
        "ORDERS", [text.encode(), truncated_body], headers={"n": 1, "at": datetime(2030, 1, 2, tzinfo=UTC)}
    )
    text_message, binary_message = qmgr("get", "ORDERS", "--count", 2, "--json").json_lines
    assert [text_message["id"], binary_message["id"]] == ids
    assert text_message["headers"] == {"n": 1, "at": "2030-01-02T00:00:00Z"}
    assert text_message["body"] == text
    assert "body" not in binary_message
    assert base64.b64decode(binary_message["body_base64"], validate=True) == truncated_body


@pytest.mark.parametrize("unbuffered_setting", ["", "1"])
def test_messages_stay_queued_in_order_when_output_disk_is_full(hq, unbuffered_setting):
    ids = hq.client.put_many("ORDERS", [b"a", b"b", b"c"])
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered_setting}
    with (
        open("/dev/full", "wb") as full_device,
        spawn_cli(hq, "get", "ORDERS", "--all", stdout=full_device, env=environment) as process,
    ):
        assert process.wait() == 1
        assert process.stderr.read().startswith(b"No space left on device. The queue keeps")
    assert [message.id for message in hq.consume_messages("ORDERS", 3)] == ids


def test_large_message_stays_queued_when_pipe_closes(hq):
    message_id = hq.client.put("ORDERS", bytes(3 << 20))
    with spawn_cli(hq, "get", "ORDERS") as process:
        process.stdout.read(10)
        process.stdout.close()
        assert process.wait() == 141
        assert b"Traceback" not in process.stderr.read()
    assert hq.consume_messages("ORDERS", 1)[0].id == message_id


def test_interrupt_leaves_each_message_written_or_queued(hq):
    bodies = [b"%0500d" % number for number in range(3000)]
    hq.client.put_many("ORDERS", bodies)
    with spawn_cli(hq, "get", "ORDERS", "--follow", env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        initial_output = process.stdout.read(200_000)
        process.send_signal(signal.SIGINT)
        written_bodies = (initial_output + process.stdout.read()).split()
        assert process.wait() == 130
    assert (
        written_bodies + [message.body for message in hq.consume_messages("ORDERS", hq.get_queue("ORDERS").depth)]
        == bodies
    )
