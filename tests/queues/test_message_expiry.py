"""Each message of a batch expires by its own TTL, in every subqueue and on every node."""

import shutil
from contextlib import closing
from itertools import count

import pytest

from qmgr.api import ids
from qmgr.api.address import DEAD
from qmgr.api.messaging import Target, Verdict
from qmgr.api.operating import ChangeMessages, ListMessages
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.handlers import salvage
from qmgr.maintenance.salvage import salvage_store
from qmgr.queues.expiry import REMOVAL_INTERVAL
from qmgr.store.database import REPAIR_FILE
from tests.queues.dedupe.network import Network
from tests.simulation.clients import create_put
from tests.simulation.simulation import create_temporary_directory

_batch_numbers = count(1)


@pytest.fixture
def network():
    directory = create_temporary_directory()
    with closing(Network(directory, {})) as network:
        yield network
        network.hq.assert_store_valid()
        network.shop.assert_store_valid()
    shutil.rmtree(directory)


@pytest.fixture
def hq(network):
    return network.hq


def put_batch(node, expiries, queue="ORDERS"):
    """Put one batch with a message for each of `expiries`, whose body is its index."""
    targets = [Target(queue, expiry=expiry) for expiry in expiries]
    bodies = [b"%d" % index + b" " * 100 for index in range(len(expiries))]
    node.api.call(create_put(ids.build_batch_id(1, next(_batch_numbers)), targets, bodies))


def get_indexes(messages):
    return [int(message.body) for message in messages]


def list_ttls(node, queue="ORDERS"):
    """Return the remaining TTL of each listed message in seconds, by index."""
    messages, now = node.api.call(ListMessages(queue, body_bytes=10)).messages, 1.8e9 + node.now
    return {int(info.body): info.expires_at and round(info.expires_at.timestamp() - now, 1) for info in messages}


def test_background_task_removes_only_the_messages_that_are_due(hq):
    put_batch(hq, [30, None, 10, 20])
    assert list_ttls(hq) == {0: 30, 1: None, 2: 10, 3: 20}
    hq.run_until_idle(9.99)
    assert hq.broker.queues.counters.expired == 0
    hq.run_until_idle(0.11)
    assert list_ttls(hq) == {0: 19.9, 1: None, 3: 9.9}
    hq.restart()
    hq.run_until_idle(10)
    assert list_ttls(hq) == {0: 9.9, 1: None}
    hq.run_until_idle(1e6)
    assert list_ttls(hq) == {1: None}
    assert hq.store.subqueues.find_earliest_deadline() is None


def test_removals_are_coalesced_but_delivery_is_exact(hq):
    put_batch(hq, [10 + index / 1000 for index in range(500)])
    for _ in range(26):
        hq.run_until_idle(0.01 if hq.broker.queues.counters.expired else 10.0005)
    assert REMOVAL_INTERVAL > 250
    assert hq.broker.queues.counters.expired == 1
    assert get_indexes(hq.api.get("ORDERS", 500)) == list(range(251, 500))
    assert hq.broker.queues.counters.expired == 251


def test_leased_message_outlives_its_deadline_until_it_is_released(hq):
    put_batch(hq, [10, 30, 20, None])
    messages = hq.api.get("ORDERS", 2, lease=100)
    hq.run_until_idle(11)
    hq.run_until_idle(10)
    assert list(list_ttls(hq)) == [0, 1, 3]
    hq.api.settle(messages, Verdict.RELEASE)
    assert list(list_ttls(hq)) == [1, 3]
    hq.run_until_idle(10)
    assert get_indexes(hq.consume_all("ORDERS")) == [3]


def test_released_message_that_expires_between_removals_is_not_delivered(hq):
    put_batch(hq, [10, None, 10.2, None])
    hq.api.settle(hq.api.get("ORDERS", 4), Verdict.RELEASE)
    hq.run_until_idle(10.1)
    hq.run_until_idle(0.2)
    assert get_indexes(hq.consume_all("ORDERS")) == [1, 3]


def test_message_that_expired_under_a_lease_is_removed_after_a_restart(hq):
    put_batch(hq, [10, None])
    hq.api.get("ORDERS", 2, lease=100)
    hq.run_until_idle(11)
    hq.broker.write_checkpoint()
    hq.restart()
    hq.run_until_idle()
    assert hq.broker.queues.counters.expired == 1


def test_retries_keep_their_own_deadlines_when_merged_and_compacted(hq):
    put_batch(hq, [None, 30, 10, 20, *[5] * 20])
    messages = hq.api.get("ORDERS", 24)
    for message in messages[:4]:
        hq.api.retry(message, delay=100)
    hq.api.ack(messages[4:])
    hq.run_until_idle(2)
    ((_, entry, _),) = hq.broker.queues.find_entries(ids.parse_message_id(messages[0].id)[0])
    assert entry.envelope.reduced_checksum
    assert list_ttls(hq) == {0: None, 1: 28, 2: 8, 3: 18}
    hq.run_until_idle(9)
    assert list(list_ttls(hq)) == [0, 1, 3]
    hq.run_until_idle(100)
    assert get_indexes(hq.consume_all("ORDERS")) == [0]


def test_failed_messages_no_longer_expire(hq):
    put_batch(hq, [10, 20])
    hq.api.fail(hq.api.get("ORDERS", 2), "out of stock")
    hq.run_until_idle(100)
    assert list_ttls(hq) == {0: None, 1: None}
    hq.api.call(ChangeMessages("retry", "ORDERS"))
    assert get_indexes(hq.consume_all("ORDERS")) == [0, 1]


def test_moved_messages_keep_their_own_deadlines(hq):
    put_batch(hq, [10, None, 20])
    hq.run_until_idle(4)
    hq.api.call(ChangeMessages("move", "ORDERS", to="OTHER"))
    assert list_ttls(hq, "OTHER") == {0: 6, 1: None, 2: 16}
    hq.run_until_idle(7)
    assert get_indexes(hq.consume_all("OTHER")) == [1, 2]


def test_transfer_carries_each_remaining_ttl_to_a_younger_store(network):
    shop, hq = network.shop, network.hq
    put_batch(shop, [5000, 5000.2, None, 6000, 7000], "ORDERS@HQ")
    shop.run_until_idle(5000.1)
    shop.run_until_idle(0.9)
    network.send_to_hq()
    assert shop.broker.queues.counters.expired == 2
    assert list_ttls(hq) == {2: None, 3: 999, 4: 1999}
    hq.run_until_idle(1000)
    assert list(list_ttls(hq)) == [2, 4]


def test_dead_letters_never_expire(network):
    put_batch(network.shop, [10, 20], "ORDERS@HQ")
    network.send_to_hq(checksum=bytes(8))
    network.hq.run_until_idle(100)
    assert network.hq.broker.queues.counters.expired == 0
    assert network.hq.api.call(ChangeMessages("delete", DEAD)).count == 2


def test_repair_keeps_the_deadlines(hq):
    put_batch(hq, [10, 20, None])
    hq.run_until_idle(11)
    hq.store.db.txn.drop(hq.store.db.trees["expiry"], delete=False)
    hq.broker.write_checkpoint()
    (hq.store.db.directory / REPAIR_FILE).touch()
    hq.restart()
    hq.run_until_idle(10)
    assert list(list_ttls(hq)) == [2]


def test_salvage_keeps_each_remaining_ttl_and_counts_the_expired(network, tmp_path, monkeypatch):
    shop, hq = network.shop, network.hq
    put_batch(shop, [3000, 3000.2, None, 6000], "ORDERS@HQ")
    shop.run_until_idle(3000.1)
    shop.run_until_idle(0.4)
    shop.broker.write_checkpoint()
    source = shutil.copytree(shop.store.db.directory, tmp_path / "copy")
    hq.broker.register_handlers(
        {
            BeginSalvage: salvage.begin_salvage,
            SalvageEntries: salvage.store_entries,
            FinishSalvage: lambda context, request, call: None,
        }
    )
    # The source must be read with its simulated clock, or its TTLs depend on the uptime of the host.
    monkeypatch.setattr("qmgr.maintenance.salvage_source.Environment", lambda: shop.store.environment)
    result = salvage_store(hq.api, source)
    assert (result.salvaged, result.expired, result.duplicates, result.findings) == (2, 1, 0, [])
    assert list_ttls(hq) == {2: None, 3: 2999.5}
