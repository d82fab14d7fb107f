"""`qmgr get` into a pipe acks only the messages that the reader has read."""

import os
import signal

import pytest

from qmgr.platform.pipes import get_unread_size
from tests.harness import wait_until
from tests.harness.terminal import spawn_cli

BODIES = [b"%09d" % number for number in range(100)]
LINE_SIZE = 10


def read_exactly(pipe, size):
    """Read exactly `size` bytes from the descriptor of `pipe`, bypassing its buffer."""
    data = b""
    while len(data) < size:
        chunk = os.read(pipe.fileno(), size - len(data))
        assert chunk, data
        data += chunk
    return data


def consume_bodies(hq):
    return [message.body for message in hq.consume_messages("ORDERS", hq.get_queue("ORDERS").depth)]


@pytest.mark.parametrize(("read_size", "acked_count"), [(0, 0), (LINE_SIZE, 1), (4 * LINE_SIZE + 3, 4)])
def test_unread_messages_stay_queued_in_order_when_reader_closes(hq, read_size, acked_count):
    hq.client.put_many("ORDERS", BODIES)
    with spawn_cli(hq, "get", "ORDERS", "--all") as process:
        read_exactly(process.stdout, read_size)
        wait_until(lambda: get_unread_size(process.stdout.fileno()))
        process.stdout.close()
        assert process.wait() == 141
        assert b"The queue keeps" in process.stderr.read()
    assert consume_bodies(hq) == BODIES[acked_count:]


@pytest.mark.slow
def test_stalled_reader_of_full_pipe_loses_nothing(hq):
    bodies = [b"%0999d" % number for number in range(1000)]
    hq.client.put_many("ORDERS", bodies)
    with spawn_cli(hq, "get", "ORDERS", "--all") as process:
        wait_until(lambda: get_unread_size(process.stdout.fileno()) > 40_000)
        read_exactly(process.stdout, 5000)
        process.stdout.close()
        assert process.wait() == 141
    assert consume_bodies(hq) == bodies[5:]


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "one ordering key"])
def test_reader_that_reads_only_after_exit_gets_all_messages(hq, key):
    hq.client.put_many("ORDERS", BODIES, key=key)
    with spawn_cli(hq, "get", "ORDERS", "--all") as process:
        assert process.wait(30) == 0
        assert process.stdout.read().split() == BODIES
    assert hq.get_queue("ORDERS").depth == 0


@pytest.mark.slow
def test_reader_that_reads_only_after_interrupt_gets_each_message_once(hq):
    hq.client.put_many("ORDERS", BODIES)
    with spawn_cli(hq, "get", "ORDERS", "--follow") as process:
        wait_until(lambda: get_unread_size(process.stdout.fileno()))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stdout.read().split() + consume_bodies(hq) == BODIES


def test_reader_that_closes_after_last_message_causes_no_error(hq):
    hq.client.put_many("ORDERS", BODIES)
    with spawn_cli(hq, "get", "ORDERS", "--all") as process:
        assert read_exactly(process.stdout, len(BODIES) * LINE_SIZE).split() == BODIES
        process.stdout.close()
        assert process.wait() == 0
    assert hq.get_queue("ORDERS").depth == 0
