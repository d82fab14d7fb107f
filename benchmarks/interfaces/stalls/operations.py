"""The long operations. Each runs on copies of the stores that it names, and checks that it has done its work."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from xxhash import xxh3_64, xxh3_64_digest

from benchmarks.interfaces.stalls.nodes import Client, Network
from qmgr.api import ids
from qmgr.api.limits import MAX_GET_COUNT
from qmgr.api.messaging import Batch, Delivery, Get, Put, Settle, Settlement, Target, Upload, Verdict
from qmgr.api.operating import ChangeMessages, GetStatus, ListMessages, ListQueues, ReplayChannels, Trace
from qmgr.api.search import ResendMessages, SearchMessages
from qmgr.api.segment import Segment
from qmgr.api.status import Status
from qmgr.fleet.reporter import compute_backlogs
from qmgr.metrics.node import NodeMetrics
from qmgr.queues.local import WAITING_KINDS
from qmgr_channels.envelope import MAX_BODY

DAY = 86400.0
EXPIRY = 30 * DAY
BODY = bytes(100)
PIPELINED_COUNT = 40_000
#: The most messages that a consumer leases before it settles them or disconnects.
LEASED_COUNT = 50_000


class Operation(NamedTuple):
    """A function of a network and its message count, with the snapshot of each node that it starts with."""

    run: Callable[[Network, int], object]
    snapshots: dict[str, str]


def create_single_message_batch(dedupe_key: str) -> Batch:
    """Return a batch of one message."""
    content = Segment([BODY], dedupe_keys=[dedupe_key]).encode()
    return Batch(ids.generate_batch_id(), 1, xxh3_64_digest(content), len(content), [memoryview(content)], [dedupe_key])


def get_depth(network: Network, queue: str = "ORDERS") -> int:
    """Return the number of messages that wait in `queue` on HQ."""
    return network.nodes["HQ"].broker.queues.get_local_queue(queue).count_messages(*WAITING_KINDS)


def get_backlog(network: Network, peer: str = "HQ") -> int:
    """Return the number of messages that wait on SHOP for `peer`."""
    return network.nodes["SHOP"].broker.queues.get_transmission_queue(peer).depth


def put_backlog(network: Network, count: int) -> None:
    """Put `count` unbatched messages on SHOP."""
    client = Client(network, "SHOP")
    for start in range(0, count, 100):
        batches = [create_single_message_batch(f"order-{number}") for number in range(start, min(start + 100, count))]
        client.call(Put(Target("ORDERS@HQ", expiry=EXPIRY), batches))


def send_backlog(network: Network, count: int) -> None:
    """Run until SHOP has no backlog."""
    network.run_until(lambda: not get_backlog(network))
    assert get_depth(network) == count


def run_background_tasks(network: Network, count: int) -> None:
    network.run_for(20)


def report_status(network: Network, count: int) -> None:
    for name, node in network.nodes.items():
        client = Client(network, name)
        client.call(GetStatus())
        client.call(ListQueues())
        network.measure_call(NodeMetrics(node.broker.context).get_metrics)
    Client(network, "SHOP").call(Trace("order-7"))


def list_messages(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    assert client.call(ListMessages("ORDERS", limit=10_000, body_bytes=100)).messages
    client.call(Get("ORDERS", MAX_GET_COUNT, lease=DAY))
    assert not client.call(ListMessages("ORDERS", Status.AWAITING_PROCESSING, "absent")).messages


def count_matches(client: Client, request: SearchMessages) -> int:
    """Run the whole search `request`, and return its number of matches."""
    match_count = 0
    while True:
        page = client.call(request)
        match_count += len(page.messages)
        if page.next is None:
            return match_count
        request.after = page.next


def search_messages(network: Network, count: int) -> None:
    for name in ("HQ", "SHOP"):
        client = Client(network, name)
        assert count_matches(client, SearchMessages(selector="qmgr_dedupe_key = 'order-7'")) == 1
        assert count_matches(client, SearchMessages(selector="JMSType = 'absent' OR JMSPriority = 0")) == 0
        assert count_matches(client, SearchMessages(contains="absent")) == 0
        assert count_matches(client, SearchMessages(status=Status.ERROR)) == 0
        assert client.call(SearchMessages(limit=10_000, body_bytes=100)).messages


def resend_history(network: Network, count: int) -> None:
    client = Client(network, "SHOP")
    for is_dry_run in (True, False):
        request, copied_count = ResendMessages("ORDERS@HQ", queue="ORDERS", dry_run=is_dry_run), 0
        request.after = client.call(request).next
        while request.after:
            page = client.call(request)
            assert page.error is None
            copied_count, request.after = copied_count + page.count, page.next
        assert copied_count == count
    assert get_backlog(network) == count


def change_all(network: Network, action: Literal["retry", "cancel", "delete", "move"], to: str | None = None) -> int:
    """Apply `action` to every message of ORDERS, and return how many were changed."""
    return Client(network, "HQ").call(ChangeMessages(action, "ORDERS", to=to)).count


def cancel_retry_and_get(network: Network, count: int) -> None:
    assert change_all(network, "cancel") == change_all(network, "retry") == count
    assert Client(network, "HQ").call(Get("ORDERS", wait=DAY))


def move_and_purge(network: Network, count: int) -> None:
    assert change_all(network, "move", "OTHER") == count
    assert Client(network, "HQ").call(ChangeMessages("delete", "OTHER")).count == count


def delete_by_id(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    message_ids = [message.id for message in client.call(ListMessages("ORDERS", limit=10_000)).messages]
    assert client.call(ChangeMessages("delete", ids=message_ids)).count == len(message_ids)


def build_settlement(delivery: Delivery, verdict: Verdict = Verdict.ACK, delay: float = 0) -> Settlement:
    """Return the settlement of all messages of `delivery`."""
    return Settlement(delivery.queue, delivery.lease, delivery.envelope.id, delivery.members, verdict, delay)


def lease_messages(client: Client, count: int) -> list[Settlement]:
    """Lease up to `LEASED_COUNT` of `count` messages with gets of the maximum count, and return their settlements."""
    settlements: list[Settlement] = []
    while len(settlements) < min(count, LEASED_COUNT):
        settlements += map(build_settlement, client.call(Get("ORDERS", MAX_GET_COUNT, lease=DAY)))
    return settlements


def get_and_ack(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    settlements = lease_messages(client, count)
    client.call(Settle(settlements))
    assert get_depth(network) == count - len(settlements)


def return_receipts(network: Network, count: int) -> None:
    shop = network.nodes.pop("SHOP")
    get_and_ack(network, count)
    network.run_for(1)
    network.nodes["SHOP"] = shop
    receipts = network.nodes["HQ"].broker.queues.transmission_queues["SHOP"]
    network.run_until(lambda: not receipts.has_work())


def delay_retries(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    while deliveries := client.call(Get("ORDERS", MAX_GET_COUNT)):
        settlements = [build_settlement(delivery, Verdict.RETRY, delay=DAY) for delivery in deliveries]
        client.call(Settle(settlements))
    network.skip_time(2 * DAY)
    assert client.call(Get("ORDERS"))[0].attempt == 2


def disconnect_with_leases(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    lease_messages(client, count)
    client.close()
    network.run_until(lambda: not network.nodes["HQ"].broker.queues.local_queues["ORDERS"].leases.by_id)


def expire_leases(network: Network, count: int) -> None:
    lease_messages(Client(network, "HQ"), count)
    network.skip_time(DAY)
    network.run_until(lambda: not network.nodes["HQ"].broker.queues.local_queues["ORDERS"].leases.by_id)


def expire_and_archive(network: Network, count: int) -> None:
    network.skip_time(EXPIRY)
    network.run_until(lambda: not get_depth(network))
    network.run_until(lambda: not network.nodes["HQ"].broker.store.db.count_rows("ids"))


def expire_backlog_and_bind(network: Network, count: int) -> None:
    network.skip_time(EXPIRY)
    network.run_until(lambda: not get_backlog(network))
    Client(network, "SHOP").call(Put(Target("ORDERS@HQ"), [create_single_message_batch("late")]))
    assert network.measure_call(lambda: compute_backlogs(network.nodes["SHOP"].broker))
    network.start_node("HQ")
    network.run_until(lambda: not network.nodes["SHOP"].broker.queues.get_transmission_queue("HQ").has_work())


def send_expired_backlog(network: Network, count: int) -> None:
    network.skip_time(EXPIRY)
    network.run_until(lambda: not network.nodes["SHOP"].broker.queues.get_transmission_queue("HQ").has_work())
    assert not get_depth(network)


def reroute_backlog(network: Network, count: int) -> None:
    settings = network.parse_config('via = "HUB"')
    network.measure_call(lambda: network.nodes["SHOP"].broker.apply_config(settings))
    network.run_until(lambda: get_backlog(network, "HUB") == count)


def replay_history(network: Network, count: int) -> None:
    counters = network.nodes["HQ"].broker.queues.counters
    assert Client(network, "SHOP").call(ReplayChannels("SHOP.TO.HQ", datetime.fromtimestamp(0, UTC))).count == count
    network.run_until(lambda: counters.duplicates == count)


def resend_to_restored_peer(network: Network, count: int) -> None:
    network.run_until(lambda: get_depth(network) == count)


def trim_history(network: Network, count: int) -> None:
    store = network.nodes["SHOP"].broker.store
    network.run_until(lambda: not store.db.count_rows("ids"))
    network.skip_time(EXPIRY)
    network.run_until(lambda: not store.db.count_rows("entries", "archive", "key_hashes"))


def transfer_large_message(network: Network, count: int) -> None:
    client, batch_id, chunk = Client(network, "SHOP"), ids.generate_batch_id(), bytes(range(256)) * 4096
    segment, hasher, offset = Segment([b""], dedupe_keys=["large"]).encode(), xxh3_64(), 0
    for data in (segment, *[chunk] * (MAX_BODY // len(chunk))):
        client.call(Upload(batch_id, offset, memoryview(data)))
        hasher.update(data)
        offset += len(data)
    client.call(Put(Target("OTHER@HQ"), [Batch(batch_id, 1, hasher.digest(), len(segment), [], ["large"])]))
    network.run_until(lambda: get_depth(network, "OTHER"))
    consumer = Client(network, "HQ")
    assert count_matches(consumer, SearchMessages(queue="OTHER", contains="absent")) == 0
    (delivery,) = consumer.call(Get("OTHER"))
    consumer.call(Settle([build_settlement(delivery)]))


def pipeline_requests(network: Network, count: int) -> None:
    client = Client(network, "HQ")
    for number in range(PIPELINED_COUNT):
        client.send_request(Put(Target("OTHER", expiry=EXPIRY), [create_single_message_batch(f"other-{number}")]))
    for _ in range(PIPELINED_COUNT):
        client.receive_reply()


#: In the snapshot "before", the messages wait on SHOP and HQ is empty. In "after", they wait on HQ and are in the
#: history of SHOP.
OPERATIONS = {
    "start": Operation(run_background_tasks, {"HQ": "after"}),
    "status": Operation(report_status, {"HQ": "after", "SHOP": "after"}),
    "list": Operation(list_messages, {"HQ": "after"}),
    "search": Operation(search_messages, {"HQ": "after", "SHOP": "after"}),
    "resend": Operation(resend_history, {"SHOP": "after"}),
    "delete-by-id": Operation(delete_by_id, {"HQ": "after"}),
    "get-ack": Operation(get_and_ack, {"HQ": "after"}),
    "receipts": Operation(return_receipts, {"HQ": "after", "SHOP": "after"}),
    "disconnect": Operation(disconnect_with_leases, {"HQ": "after"}),
    "lease-expiry": Operation(expire_leases, {"HQ": "after"}),
    "pipelined-puts": Operation(pipeline_requests, {"HQ": "after"}),
    "large-message": Operation(transfer_large_message, {"HQ": "after", "SHOP": "after"}),
    "restored-sender": Operation(send_backlog, {"HQ": "after", "SHOP": "before"}),
    "expire-bind": Operation(expire_backlog_and_bind, {"SHOP": "before"}),
    "send-expired": Operation(send_expired_backlog, {"HQ": "before", "SHOP": "before"}),
    "cancel-retry": Operation(cancel_retry_and_get, {"HQ": "after"}),
    "delayed-retries": Operation(delay_retries, {"HQ": "after"}),
    "expire-archive": Operation(expire_and_archive, {"HQ": "after"}),
    "trim-history": Operation(trim_history, {"SHOP": "after"}),
    "reroute": Operation(reroute_backlog, {"SHOP": "before"}),
    "move-purge": Operation(move_and_purge, {"HQ": "after"}),
    "replay": Operation(replay_history, {"HQ": "after", "SHOP": "after"}),
    "restored-receiver": Operation(resend_to_restored_peer, {"HQ": "before", "SHOP": "after"}),
}
