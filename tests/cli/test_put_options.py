"""Tests of `--delay`, `--deliver-at` and `--atomic`."""

from datetime import UTC, datetime, timedelta

import pytest

from qmgr.cli.parameters import parse_delivery_time


def test_scheduled_messages_are_shown_and_retry_delivers_one_now(hq, qmgr):
    message_id = qmgr("put", "ORDERS", "early", "--deliver-at", "2100-01-01T08:00+03:00").out.strip()
    qmgr("put", "ORDERS", "--lines", "--delay", "1h", input=b"a\nb\n")
    assert "3 scheduled" in qmgr("status").out
    assert "SCHEDULED" in qmgr("queue", "list").out
    assert "scheduled for 2100-01-01 05:00:00 UTC" in qmgr("trace", message_id).out
    assert "deliver at" in qmgr("message", "show", message_id).out
    qmgr("message", "retry", message_id)
    assert [message.body for message in hq.consume_messages("ORDERS", 1)] == [b"early"]
    assert hq.get_queue("ORDERS").scheduled == 2


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [(["--deliver-at", "soon"], "is not a time"), (["--delay", "1h", "--deliver-at", "08:00"], "not both")],
)
def test_invalid_schedule_is_a_usage_error(qmgr, options, expected_text):
    assert expected_text in qmgr("put", "ORDERS", "x", *options, status=2).err


@pytest.mark.parametrize("hours", [-3, 3])
def test_time_of_day_is_its_next_occurrence(hours):
    time = (datetime.now(UTC) + timedelta(hours=hours)).replace(microsecond=0)
    assert parse_delivery_time(f"{time:%H:%M:%S}Z") == time + timedelta(days=hours < 0)


def test_atomic_stores_all_lines_or_none(hq, qmgr):
    assert "is full" in qmgr("put", "SMALL", "--lines", "--atomic", input=b"x\n" * 20_001, status=1).err
    assert hq.get_queue("SMALL").depth == 0
    arguments = "put", "SMALL", "--lines", "--atomic", "--dedupe-key", "atomic"
    message_ids = qmgr(*arguments, input=b"a\n\nb\n").out.split()
    assert qmgr(*arguments, input=b"a\n\nb\n").out.split() == message_ids
    assert [(message.id, message.body) for message in hq.consume_messages("SMALL", 2)] == list(
        zip(message_ids, (b"a", b"b"), strict=True)
    )
    assert "no lines" in qmgr("put", "SMALL", "--lines", "--atomic", input=b"\n").err
