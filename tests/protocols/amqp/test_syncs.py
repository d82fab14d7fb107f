"""A system-call trace of a real daemon shows the sync before each AMQP confirm and commit."""

from contextlib import closing

import pytest

from tests.harness.client_listener import LISTENING_NODE, create_login
from tests.harness.sync_traces import SLOW_SYNC_OPTIONS, assert_synced_before_reply, stop_and_read_trace
from tests.harness.syscalls import build_io_trace_prefix, needs_strace
from tests.protocols.amqp.blocking_clients import CLIENT_CLASSES, Amqp091Client, Amqp10Client

pytestmark = [needs_strace, pytest.mark.slow]

BASIC_ACK, TX_COMMIT_OK = b"\x00\x3c\x00\x50", b"\x00\x5a\x00\x15"
DISPOSITION, TRANSACTIONAL_STATE = b"\x00\x53\x15", b"\x00\x53\x34"


def is_final_disposition(data):
    """A transfer within a transaction gets a provisional disposition, which promises nothing."""
    return data.count(DISPOSITION) > data.count(TRANSACTIONAL_STATE)


#: By client class and by whether it is transactional: whether a write to the socket contains the confirmation.
REPLY_PREDICATES = {
    (Amqp091Client, False): lambda data: BASIC_ACK in data,
    (Amqp091Client, True): lambda data: TX_COMMIT_OK in data,
    (Amqp10Client, False): is_final_disposition,
    (Amqp10Client, True): is_final_disposition,
}


def create_marker(client_class, is_transactional):
    return f"<{client_class.__name__} {is_transactional}>".encode()


@pytest.fixture(scope="module", params=[(), SLOW_SYNC_OPTIONS], ids=["fast", "slow"])
def trace(module_network, request):
    net = module_network(LISTENING_NODE)
    trace_path = net.directory / "trace"
    hq = net["HQ"].start(prefix=build_io_trace_prefix(trace_path, *request.param))
    login = create_login(hq)
    for client_class, is_transactional in REPLY_PREDICATES:
        with closing(client_class(login, is_transactional=is_transactional)) as client:
            client.send_message("ORDERS", create_marker(client_class, is_transactional))
            if is_transactional:
                client.commit()
    return stop_and_read_trace(hq, trace_path)


@pytest.mark.parametrize("is_transactional", [False, True], ids=["confirm", "commit"])
@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_message_is_synced_before_its_confirmation(trace, client_class, is_transactional):
    marker = create_marker(client_class, is_transactional)
    assert_synced_before_reply(trace, marker, marker, REPLY_PREDICATES[client_class, is_transactional])
