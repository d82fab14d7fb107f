"""A system-call trace of a real daemon shows the sync before each kind of confirmation."""

import pytest

from qmgr_channels import wire
from qmgr_channels.framing import FrameReader
from tests.harness.files import FAST_RETRIES, TWO_NODES
from tests.harness.sync_traces import SLOW_SYNC_OPTIONS, assert_synced_before_reply, stop_and_read_trace
from tests.harness.syscalls import build_io_trace_prefix, needs_strace

pytestmark = needs_strace

#: The first size is written to the journal, and the second directly to LMDB.
BODY_SIZES = (0, 200_000)


@pytest.fixture(
    scope="module", params=[(), pytest.param(SLOW_SYNC_OPTIONS, marks=pytest.mark.slow)], ids=["fast", "slow"]
)
def trace(module_network, request):
    net = module_network(TWO_NODES.replace(FAST_RETRIES, f'{FAST_RETRIES}compression = "off"\n'))
    trace_path = net.directory / "trace"
    hq = net["HQ"].launch(prefix=build_io_trace_prefix(trace_path, *request.param))
    (shop,) = net.start("SHOP1")
    hq.wait_until_up()
    for size in BODY_SIZES:
        hq.client.put("ORDERS", b"." * size + b"<put %d>" % size)
        shop.client.put("ORDERS@HQ", b"." * size + b"<sent %d>" % size)
        shop.wait_for_depth("HQ", 0)
    hq.consume_messages("ORDERS", 4)
    return stop_and_read_trace(hq, trace_path)


@pytest.mark.parametrize("size", BODY_SIZES)
def test_put_is_synced_before_reply(trace, size):
    marker = b"<put %d>" % size
    assert_synced_before_reply(trace, marker, marker)


@pytest.mark.parametrize("size", BODY_SIZES)
def test_transfer_is_synced_before_confirmation(trace, size):
    def is_confirmation(data):
        messages = [message for frame in FrameReader(wire.MAX_FRAME).feed(data) for message in wire.decode(frame)]
        subqueues = [
            subqueue for message in messages if isinstance(message, wire.Confirm) for subqueue in message.subqueues
        ]
        return any(subqueue.position.seq == BODY_SIZES.index(size) + 1 for subqueue in subqueues)

    marker = b"<sent %d>" % size
    assert_synced_before_reply(trace, marker, marker, is_confirmation)


def test_ack_is_synced_before_reply(trace):
    assert_synced_before_reply(trace, b"Settle", b"processed")
