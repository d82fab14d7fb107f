"""The store fails in a service task that catches errors, as the HTTP server does. The node runs in process."""

from contextlib import suppress

import lmdb
import pytest
import trio

from qmgr import config
from qmgr.api.messaging import Put
from qmgr.broker import commit_pipeline
from qmgr.broker.session import Session
from qmgr.daemon import lifecycle
from qmgr.errors import StoreFailed
from qmgr.store.database import MAX_TRANSACTION_BYTES
from tests.harness.files import TWO_NODES
from tests.harness.stores import assert_store_valid


class FailingCommit:
    """Wraps an LMDB transaction so that `commit` rolls back and raises an I/O error."""

    def __init__(self, txn):
        self._txn = txn

    def __getattr__(self, name):
        return getattr(self._txn, name)

    def commit(self):
        self._txn.abort()
        raise lmdb.Error("Input/output error")


def inject_checkpoint_failure(node):
    node.store.db._txn = FailingCommit(node.store.db.txn)


def inject_mid_write_failure(node):
    def put_partially(node, request, call):
        node.store.blobs.write(node.store.allocate_number(), 0, b"half of a put")
        raise ZeroDivisionError

    node.register_handlers({Put: put_partially})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_failure", "expected_text"),
    [(inject_checkpoint_failure, "could not be written to disk"), (inject_mid_write_failure, "in mid-write")],
)
async def test_store_failure_caught_by_service_still_stops_node(network, monkeypatch, inject_failure, expected_text):
    monkeypatch.setattr(commit_pipeline, "CHECKPOINT_DELAY", 3600)
    net = network(TWO_NODES)
    with pytest.raises(ExceptionGroup) as exc_info, trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            runtime = await nursery.start(lifecycle.serve_node, config.load_network(net.path), "HQ", trio.Event())
            client = runtime.driver.create_client(Session("service"))
            confirmed_id = await client.put("ORDERS", b"only in the journal")
            inject_failure(runtime.broker)
            with suppress(Exception):
                await client.put("ORDERS", bytes(MAX_TRANSACTION_BYTES + (4 << 20)))
    assert exc_info.group_contains(StoreFailed, match=expected_text)
    hq = net["HQ"].start()
    assert [message.id for message in hq.client.get("ORDERS", 10)] == [confirmed_id]
    assert_store_valid(hq)
