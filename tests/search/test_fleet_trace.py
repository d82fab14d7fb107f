"""The manager's trace finds every message with a dedupe key, and shows where each copy really is."""

import itertools

import pytest

from qmgr.api.fleet import TraceFleet
from qmgr.api.operating import ChangeMessages, StartChannels, StopChannels, Trace
from qmgr.fleet.tracing import merge_traces
from tests.harness import wait_until
from tests.search.hub_network import resend_dead_letter, start_nodes

pytestmark = pytest.mark.slow


def get_locations(traces):
    """Return the latest status of each copy, and its node, by message id."""
    return {
        trace.id: [
            ((copy.status == "sent" and copy.remote_status) or copy.status, copy.status_node) for copy in trace.copies
        ]
        for trace in traces
    }


def wait_for_locations(node, key, expected_locations):
    def fetch_locations():
        return get_locations(node.client.call(TraceFleet(key, 3)).traces)

    wait_until(lambda: fetch_locations() == expected_locations, fetch_locations)


def test_dedupe_key_finds_every_message_where_it_is(network):
    hq, hub, shop1, shop2 = start_nodes(network, "HUB", "SHOP1", "SHOP2")
    hub.client.call(StopChannels("HUB.TO.SHOP2", force=True))
    expected_locations = {
        hq.client.put("COPIES", b"own", dedupe_key="4711"): [("new", "HQ")],
        shop1.client.put("ORDERS@HQ", b"order", dedupe_key="4711"): [("awaiting_processing", "HQ")],
        shop1.client.put("PRICES@SHOP3", b"waits at HQ", dedupe_key="4711"): [("awaiting_send", "HQ")],
        shop1.client.put("PRICES@SHOP2", b"waits at HUB", dedupe_key="4711"): [("awaiting_send", "HUB")],
    }
    local_location = {shop1.client.put("PRICES", b"local", dedupe_key="4711"): [("new", "SHOP1")]}
    hub.wait_for_depth("SHOP2", 1)
    wait_for_locations(hq, " 4711\n", expected_locations | local_location)

    hub.client.call(StartChannels("HUB.TO.SHOP2"))
    (delivered_message,) = shop2.consume_messages("PRICES", 1)
    expected_locations[delivered_message.id] = [("processed", "SHOP2")]
    shop1.stop()
    wait_until(lambda: hq.get_channel("HQ.TO.SHOP1").state != "running")
    wait_for_locations(hq, "4711", expected_locations)
    assert [item.node for item in hq.client.call(TraceFleet("4711", 30)).unasked] == ["SHOP1", "SHOP3"]


def test_node_whose_reply_cannot_return_is_reported_with_the_stop(network):
    hq, shop1 = start_nodes(network, "SHOP1")
    hq.client.put("COPIES", b"own", dedupe_key="4711")

    def fetch_reason():
        unasked_nodes = hq.client.call(TraceFleet("4711", 1)).unasked
        return next((item.reason for item in unasked_nodes if item.node == "SHOP1"), "")

    for node, expected_prefix in (shop1, "SHOP1.TO.HQ is stopped at SHOP1: "), (hq, "SHOP1.TO.HQ is stopped: "):
        node.client.call(StopChannels("SHOP1.TO.HQ"))
        wait_until(lambda prefix=expected_prefix: fetch_reason().startswith(prefix), fetch_reason)
        node.client.call(StartChannels("SHOP1.TO.HQ"))
        wait_until(lambda: not fetch_reason(), fetch_reason)


def test_message_that_is_dead_on_hop_is_one_copy_on_every_node(network):
    hq, hub, shop1, shop2 = start_nodes(network, "HUB", "SHOP1", "SHOP2")
    message_id, deleted_id = (shop1.client.put("PRICES@SHOP2", bytes(2000)) for _ in range(2))
    for node in (hub, hq, shop1):
        for dead_id in (message_id, deleted_id):
            hub.wait_for_depth("DEAD", 2)
            wait_for_locations(node, dead_id, {dead_id: [("error", "HUB")]})
    (row,) = [line.split() for line in hq.run_cli("trace", message_id).stdout.splitlines() if "PRICES@SHOP2" in line]
    assert row[:4] == ["PRICES@SHOP2", "SHOP2", "error", "HUB"]
    stale_trace = shop1.client.call(Trace(message_id))[0]

    hub.client.call(ChangeMessages("delete", ids=[deleted_id]))
    resend_dead_letter(hub, shop2, message_id)
    for node in (shop2, hub, hq, shop1):
        wait_for_locations(node, message_id, {message_id: [("processed", "SHOP2")]})
    for node in (hub, hq, shop1):
        wait_for_locations(node, deleted_id, {deleted_id: [("cancelled", "HUB")]})

    # The origin's receipts may be late, and the replies may arrive in any order.
    for nodes in itertools.permutations((hub, shop2)):
        traces = {"SHOP1": stale_trace} | {node.name: node.client.call(Trace(message_id))[0] for node in nodes}
        assert get_locations([merge_traces(traces, "HQ")]) == {message_id: [("processed", "SHOP2")]}
        stale_trace = shop1.client.call(Trace(message_id))[0]
