"""Tests of `qmgr put`, `publish`, `request` and `register`."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.terminal import bind_cli, spawn_cli


def test_put_applies_all_options(hq, qmgr):
    options = ["-H", "a=1=2", "-H", "б=", "--key", "k", "--priority", 9, "--reply-to", "R", "--correlation-id", "c"]
    message_id = qmgr("put", "Заказы", "чай", *options, "--expiry", "1h").out.strip()
    assert qmgr("message", "show", message_id, "--json").json[0]["expires_at"]
    (received_message,) = hq.consume_messages("Заказы", 1)
    assert (received_message.id, received_message.body, received_message.headers) == (
        message_id,
        "чай".encode(),
        {"a": "1=2", "б": ""},
    )
    assert (
        received_message.key,
        received_message.priority,
        received_message.reply_to,
        received_message.correlation_id,
    ) == ("k", 9, "R", "c")


def test_body_from_file_or_pipe_is_unchanged(hq, qmgr, tmp_path):
    body = b"\xef\xbb\xbf\r\n" + bytes(range(256)) * 20_000
    (tmp_path / "body").write_bytes(body)
    qmgr("put", "ORDERS", "--file", tmp_path / "body")
    hq.run_cli("put", "ORDERS", input=body)
    assert [message.body for message in hq.consume_messages("ORDERS", 2)] == [body, body]


def test_lines_accept_byte_order_mark_and_crlf(hq, qmgr):
    printed_rows = qmgr("put", "ORDERS", "--lines", "--json", input=b"\xef\xbb\xbfa\r\n\r\n \t\r\n b \r\nc").json_lines
    received_messages = hq.consume_messages("ORDERS", 3)
    assert [message.body for message in received_messages] == [b"a", b" b ", b"c"]
    assert printed_rows == [{"id": message.id} for message in received_messages]


def test_lines_with_dedupe_key_are_idempotent(hq, qmgr):
    first_output = qmgr("put", "ORDERS", "--lines", "--dedupe-key", "day", input=b"a\nb\n").out
    repeated_output = qmgr("put", "ORDERS", "--lines", "--dedupe-key", "day", input=b"a\nb\nc\n").out
    assert repeated_output.startswith(first_output)
    assert hq.get_queue("ORDERS").depth == 3


def test_conflicting_line_is_named_and_other_lines_are_stored(hq, qmgr):
    arguments = "put", "ORDERS", "--lines", "--dedupe-key", "edited"
    first_ids = qmgr(*arguments, input=b"a\nb\n").out.split()
    repeated_result = qmgr(*arguments, input=b"a\nB\nc\n", status=1)
    assert "'edited:2'" in repeated_result.err and first_ids[1] in repeated_result.err
    received_messages = qmgr("get", "ORDERS", "--count", 3, "--json").json_lines
    assert [(item["dedupe_key"], item["body"]) for item in received_messages] == [
        ("edited:1", "a"),
        ("edited:2", "b"),
        ("edited:3", "c"),
    ]
    assert repeated_result.out.split() == [received_messages[0]["id"], received_messages[2]["id"]]


def test_partial_failure_names_last_stored_line(hq, qmgr):
    lines = [b"%d" % number for number in range(30_000)]
    result = qmgr("put", "SMALL", "--lines", input=b"\n".join(lines), status=1)
    stored_count = int(re.search(r"stored up to line ([\d,]+), and no further", result.err)[1].replace(",", ""))
    assert hq.get_queue("SMALL").depth == stored_count
    assert [(message.id, message.body) for message in hq.consume_messages("SMALL", stored_count)] == list(
        zip(result.out.split(), lines, strict=False)
    )
    assert len(result.out.split()) == stored_count


def test_piped_line_is_stored_immediately_and_interrupt_reports_progress(hq):
    with spawn_cli(hq, "put", "ORDERS", "--lines") as process:
        process.stdin.write(b"one\nhalf a li")
        process.stdin.flush()
        message_id = process.stdout.readline().decode().strip()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read() == b"Interrupted. The input is stored up to line 1, and no further.\n"
    assert hq.get_queue("ORDERS").depth == 1
    assert hq.consume_messages("ORDERS", 1)[0].id == message_id


def test_lines_survive_node_restart(hq):
    with spawn_cli(hq, "put", "ORDERS", "--lines") as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        process.stdout.readline()
        hq.kill()
        process.stdin.write(b"two\n")
        process.stdin.close()
        hq.start()
        assert process.wait() == 0
    assert [message.body for message in hq.consume_messages("ORDERS", 2)] == [b"one", b"two"]


@pytest.mark.slow
def test_unconfirmed_lines_are_reported_as_in_doubt(hq):
    with spawn_cli(hq, "put", "ORDERS", "--lines") as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        process.stdout.readline()
        hq.kill()
        stdout, stderr = process.communicate(b"two\nthree\n")
    assert (process.returncode, stdout) == (3, b"")
    assert b"stored up to line 1. Lines 2 to 3 are either all stored or not at all" in stderr


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["ORDRS", "x"], 1, "Did you mean ORDERS?"),
        (["ORDERS@NOWHERE", "x"], 1, "no node NOWHERE"),
        (["ORDERS", "x", "-H", "novalue"], 2, "NAME=VALUE"),
        (["ORDERS", "x", "-H", "a=1", "-H", "a=2"], 2, "twice"),
        (["ORDERS", "x", "-H", "a=\udcff"], 2, "header"),
        (["ORDERS", "x", "--expiry", "soon"], 2, "not a duration"),
        (["ORDERS", "x", "--key", ""], 2, "not empty"),
        (["ORDERS", "x", "--file", __file__], 2, "not both"),
        (["ORDERS", "--file", "no-such-file"], 2, "No such file"),
        (["ORDERS", "--file", "/dev/zero"], 1, "max_message_size"),
        (["\udcff", "x"], 2, "not UTF-8"),
    ],
)
def test_invalid_input_is_reported_and_stores_nothing(hq, qmgr, arguments, status, text):
    result = qmgr("put", *arguments, status=status)
    assert text in result.err
    assert (result.out, hq.get_queue("ORDERS").depth) == ("", 0)


def test_unrouted_publish_warns(qmgr):
    assert qmgr("publish", "price", "--as", "erp", "x").err == ""
    assert "it has no destination" in qmgr("publish", "price", "--as", "erp", "--recipient", "crm", "x").err


def test_request_prints_reply(hq, shop):
    def send_reply():
        (request,) = hq.consume_messages("erp", 1)
        hq.client.reply(request, "price", request.body.upper())

    with ThreadPoolExecutor() as pool:
        pool.submit(send_reply)
        assert bind_cli(shop)("request", "order", "--as", "till1", "tea").out == "TEA"


def test_registration_is_stored_in_outbox(hq, qmgr):
    message_id = qmgr("register", "Order", "4711", "--as", "erp").out.strip()
    assert [(message.id, message.body) for message in hq.consume_messages("erp.OUTBOX", 1)] == [(message_id, b"4711")]
