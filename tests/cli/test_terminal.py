"""Tests of terminal output: escaping, tables and progress bars."""

import os
import pty
import sys

import click
import pytest

from qmgr.cli.progress import Progress
from qmgr.cli.tables import format_table
from tests.harness.terminal import run_on_terminal

UNSAFE_TEXT = "[red]<b>\x1b]0;title\x07\x9b2J\r\nFORGED\u202e"
ESCAPED_PREFIX = r"[red]<b>\x1b]0;title\x07\x9b2J\r"


def assert_escaped(output):
    assert "[red]<b>" in output
    assert output.replace("\n", "").isprintable(), output


def test_user_text_is_escaped_in_every_listing(hq, qmgr):
    fields = {
        "headers": {UNSAFE_TEXT: UNSAFE_TEXT},
        "key": UNSAFE_TEXT,
        "dedupe_key": UNSAFE_TEXT,
        "reply_to": UNSAFE_TEXT,
    }
    message_id = hq.client.put("ORDERS", UNSAFE_TEXT.encode(), **fields)
    hq.client.fail(hq.client.get("ORDERS"), UNSAFE_TEXT)
    for command in (["queue", "browse", "ORDERS"], ["message", "list", "ORDERS"], ["trace", UNSAFE_TEXT]):
        for format_options in ([], ["--json"]):
            assert_escaped(output := qmgr(*command, *format_options).out)
            assert "\nFORGED" not in output
    assert_escaped(qmgr("message", "show", message_id).out)
    assert qmgr("message", "show", message_id, "--json").json[0]["headers"] == {UNSAFE_TEXT: UNSAFE_TEXT}


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["get", UNSAFE_TEXT], 1),
        (["channel", "show", UNSAFE_TEXT], 1),
        (["message", "delete", UNSAFE_TEXT], 2),
        (["put", "ORDERS", "--file", UNSAFE_TEXT], 2),
        (["status", UNSAFE_TEXT], 2),
        ([UNSAFE_TEXT], 2),
    ],
)
def test_user_text_is_escaped_in_errors(qmgr, command, status):
    assert_escaped(output := qmgr(*command, status=status).err)
    assert "\nFORGED" not in output


def test_body_is_escaped_on_terminal(hq):
    hq.client.put("ORDERS", UNSAFE_TEXT.encode() + b"\xff")
    assert run_on_terminal(hq, "get", "ORDERS") == (0, f"{ESCAPED_PREFIX}\r\nFORGED\\u202e\\xff\r\n")


def test_columns_align_with_wide_characters():
    lines = format_table(["QUEUE", "EMPTY", "DEPTH"], [("注文", None, 1204), ("Заказы", "", 7)])
    assert [click.unstyle(line) for line in lines] == ["QUEUE   DEPTH", "注文    1,204", "Заказы      7"]


def test_progress_bar_is_shown_on_terminal(monkeypatch):
    master_fd, terminal_fd = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal_fd, "w") as terminal, open(master_fd, "rb", 0), monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with Progress("[b]Copying", 2000) as bar:
            bar.advance(1204)
            output = b""
            while b"1,204 of 2,000" not in output:
                output += os.read(master_fd, 4096)
    assert b"[b]Copying" in output
