"""A disk whose syncs are slow, or hang."""

import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest
import trio
import trio.testing

from qmgr import config
from qmgr.api import ids, local_socket
from qmgr.api.messaging import Put, Target
from qmgr.api.operating import ListQueues
from qmgr.broker.session import Session
from qmgr.daemon import lifecycle
from qmgr.server.commit_threads import MAX_INLINE_INTERVAL
from qmgr.server.input_queue import MAX_DEFERRED_BYTES
from qmgr.server.transport import READ_SIZE
from qmgr.store.database import MAX_TRANSACTION_BYTES
from tests.harness import wait_until
from tests.harness.commits import block_commits
from tests.harness.files import FAST_RETRIES, ONE_NODE, TWO_NODES
from tests.harness.syscalls import needs_strace
from tests.simulation.clients import create_batch, encode_request

#: In seconds. The delay is longer than the three heartbeat intervals after which a connection is closed.
SYNC_DELAY = 2
SHORT_HEARTBEAT_NETWORK = TWO_NODES.replace(FAST_RETRIES, f'{FAST_RETRIES}heartbeat = "500ms"\n').replace(
    'address = "<HQ>"', 'address = "<HQ>"\nhttp = "<http>"'
)


@contextmanager
def delay_syncs(node):
    """Add `SYNC_DELAY` to each sync of the running `node`."""
    injection = f"inject=fdatasync:delay_enter={SYNC_DELAY}s"
    command = ["strace", "-f", "-p", str(node.process.pid), "-o", "/dev/null", "-e", "fdatasync", "-e", injection]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            assert "attached" in strace.stderr.readline()
            yield
        finally:
            strace.kill()


@pytest.mark.slow
@needs_strace
def test_health_checks_and_heartbeats_are_served_during_slow_syncs(network):
    net = network(SHORT_HEARTBEAT_NETWORK)
    hq, shop = net.start("HQ", "SHOP1")
    shop.client.put("ORDERS@HQ", b"binds the channel")
    hq.client.put("PRICES@SHOP1", b"binds the channel")
    shop.wait_for_depth("PRICES", 1)
    hq.wait_for_depth("ORDERS", 1)
    # A node that has just had a fast commit syncs the next one inline, and cannot answer until that sync returns.
    last_commit_at = time.monotonic()
    wait_until(lambda: time.monotonic() > last_commit_at + MAX_INLINE_INTERVAL)
    channel_events = [node.read_log_events("channel") for node in (hq, shop)]
    with delay_syncs(hq), httpx.Client(base_url=f"http://{net.get_address('http')}", timeout=SYNC_DELAY / 2) as http:
        started_at = time.monotonic()
        # The small put goes to the journal. The large message is checkpointed, while its remaining chunks are deferred.
        pending_put = hq.client.put_nowait("PRICES@SHOP1", b"small")
        shop.client.put("ORDERS@HQ", bytes(200_000))
        while shop.get_channel("SHOP1.TO.HQ").pending or shop.get_queue("PRICES").depth < 2:
            assert http.get("/healthz").status_code == 200
            assert time.monotonic() - started_at < 20 * SYNC_DELAY
        assert time.monotonic() - started_at > SYNC_DELAY
    assert pending_put.result()
    assert [node.read_log_events("channel") for node in (hq, shop)] == channel_events


@pytest.fixture
async def runtime(network, nursery):
    return await nursery.start(lifecycle.serve_node, config.load_network(network(ONE_NODE).path), "HQ", trio.Event())


@pytest.mark.slow
async def test_hung_disk_stops_reading_at_a_bound_and_loses_no_input(runtime, nursery):
    body, put_count = bytes(100_000), 500
    sent_count = 0
    stream = await trio.open_unix_socket(runtime.broker.queues.config.data / local_socket.NAME)

    async def send_puts():
        nonlocal sent_count
        for number in range(1, put_count + 1):
            batch = create_batch(ids.build_batch_id(int(time.time() * 1000), number), [body])
            await stream.send_all(encode_request(number, Put(Target("ORDERS"), [batch])))
            sent_count = number

    async with stream:
        with block_commits() as blocked_event:
            nursery.start_soon(send_puts)
            await blocked_event.wait()
            await trio.testing.wait_all_tasks_blocked(cushion=0.02)
            assert 0 < sent_count * len(body) < MAX_TRANSACTION_BYTES + MAX_DEFERRED_BYTES + 2 * READ_SIZE
            with trio.move_on_after(0.05):
                pytest.fail(f"a reply preceded its sync: {await stream.receive_some()}")
        with trio.fail_after(20):
            while (await runtime.driver.call_handler(ListQueues("ORDERS"), Session("a test")))[0].depth < put_count:
                pass


async def test_requests_during_a_checkpoint_wait_without_blocking_and_can_be_cancelled(runtime, nursery):
    client = runtime.driver.create_client(Session("a test"))
    with block_commits() as blocked_event:
        runtime.broker.store.begin_commit(checkpoint=True)
        await blocked_event.wait()
        with trio.move_on_after(0.01) as scope:
            await client.put("ORDERS", b"cancelled")
        assert scope.cancelled_caught
        nursery.start_soon(client.put, "ORDERS", b"deferred")
        await trio.testing.wait_all_tasks_blocked()
    assert [message.body for message in await client.get("ORDERS", 10, wait=10)] == [b"deferred"]
