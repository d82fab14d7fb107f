"""The transition table, exercised through real channels."""

import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from qmgr_channels import channel as channel_module
from qmgr_channels.ping import Ping
from qmgr_channels.reasons import ChannelReasonCode, create_reason
from qmgr_channels.states import TRANSITIONS, State, render_diagram
from tests.channels.in_memory import TYPE_PAIRS, MemoryNetwork

STOP_TEXT = "stopped by the test"
STOP_REASON = create_reason(ChannelReasonCode.STOPPED_BY_OPERATOR, stored_text=STOP_TEXT)
START_REASON = create_reason(ChannelReasonCode.STARTED_BY_OPERATOR, operator="the test")


def get_state_history(channel):
    return [str(transition.state) for transition in channel.transitions]


def advance_to_state(network, channel, state):
    return network.advance_until(lambda: channel.state == state)


def check_idle_channel_disconnects_and_next_message_starts_it():
    network = MemoryNetwork()
    sender, receiver = network.define_channel("A", "B", disconnect_after=60)
    network["A"].put("B", b"1")
    advance_to_state(network, sender, "running")
    assert advance_to_state(network, sender, "inactive") == pytest.approx(60, abs=0.1)
    advance_to_state(network, receiver, "inactive")
    assert (
        get_state_history(sender)
        == get_state_history(receiver)
        == ["initializing", "starting", "binding", "running", "stopping", "inactive"]
    )
    assert "disconnect_after" in sender.reason and "disconnect_after" in receiver.reason
    network["A"].put("B", b"2")
    network.advance_until(lambda: network["B"].inbounds["A"].received_bodies == [b"1", b"2"], timeout=1)


def check_full_queue_pauses_channel_until_it_has_capacity():
    network = MemoryNetwork()
    sender, _ = network.define_channel("A", "B", message_retry=5)
    network["B"].inbounds["A"].full_queues.add("Q")
    network["A"].put("B", b"1")
    advance_to_state(network, sender, "paused")
    assert sender.reason == "Q is full"
    network.reset_connections()
    advance_to_state(network, sender, "paused")
    network["B"].inbounds["A"].full_queues.clear()
    assert advance_to_state(network, sender, "running") == pytest.approx(5, abs=0.1)


def check_channel_stops_at_retry_limit_until_operator_starts_it():
    network = MemoryNetwork()
    network.refusing_addresses.add("B")
    sender, _ = network.define_channel("A", "B", retry_limit=2)
    network["A"].put("B", b"1")
    advance_to_state(network, sender, "stopped")
    assert get_state_history(sender).count("retrying") == 2
    assert "retry_limit" in sender.reason and "refused" in sender.reason
    network.refusing_addresses.clear()
    sender.restart(START_REASON)
    advance_to_state(network, sender, "running")


def check_stop_persists_from_every_unconnected_state():
    network = MemoryNetwork()
    network["A"].slot_limit = 1
    network.refusing_addresses.add("D")
    ends = [network.define_channel("A", peer)[0] for peer in "BCDE"]
    network["A"].put("D", b"1")
    advance_to_state(network, ends[2], "retrying")
    network.unresponsive_addresses.add("B")
    network["A"].put("B", b"1")
    network["A"].put("C", b"1")
    network.advance_time(0.05)
    assert [end.state for end in ends] == ["binding", "starting", "retrying", "inactive"]
    for end in reversed(ends):
        end.stop(STOP_REASON, force=False)
    network.advance_time(3600)
    assert {(end.state, end.reason) for end in ends} == {("stopped", STOP_TEXT)}


def check_server_uses_requester_connection_without_idle_timeout():
    network = MemoryNetwork()
    server, requester = network.define_channel("A", "B", "server-requester", disconnect_after=5)
    network.advance_time(600)
    assert get_state_history(requester) == ["initializing", "starting", "binding", "requesting", "running"]
    assert server.state == "running"


def check_sender_calls_requester_back():
    network = MemoryNetwork()
    sender, requester = network.define_channel("A", "B", "sender-requester")
    advance_to_state(network, requester, "running")
    assert get_state_history(requester)[-3:] == ["requesting", "binding", "running"]
    assert "called back" in sender.transitions[0].reason


def check_requester_reports_callback_timeout_and_accepts_later_connection():
    network = MemoryNetwork()
    network.refusing_addresses.add("B")
    sender, requester = network.define_channel("A", "B", "sender-requester")
    advance_to_state(network, requester, "retrying")
    assert requester.reason == "A did not call back"
    network.refusing_addresses.clear()
    sender.restart(START_REASON)
    advance_to_state(network, requester, "running")
    assert get_state_history(requester)[-5:] == ["retrying", "initializing", "starting", "binding", "running"]


SCENARIOS = [
    check_idle_channel_disconnects_and_next_message_starts_it,
    check_full_queue_pauses_channel_until_it_has_capacity,
    check_channel_stops_at_retry_limit_until_operator_starts_it,
    check_stop_persists_from_every_unconnected_state,
    check_server_uses_requester_connection_without_idle_timeout,
    check_sender_calls_requester_back,
    check_requester_reports_callback_timeout_and_accepts_later_connection,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario):
    scenario()


def test_scenarios_cover_every_transition(monkeypatch):
    used_transitions = set()

    class RecordingTable(dict):
        def __getitem__(self, key):
            used_transitions.add(key)
            return super().__getitem__(key)

    monkeypatch.setattr(channel_module, "TRANSITIONS", RecordingTable(TRANSITIONS))
    for scenario in SCENARIOS:
        scenario()
    assert used_transitions == set(TRANSITIONS)


@pytest.mark.parametrize("initial_state", State)
def test_every_state_is_reachable_from_every_other(initial_state):
    reachable_states = {initial_state}
    for _ in State:
        reachable_states |= {target for (state, _), target in TRANSITIONS.items() if state in reachable_states}
    assert reachable_states == set(State)


def test_manual_diagram_matches_transition_table():
    page = (Path(__file__).parents[2] / "docs/concepts/channels.md").read_text("utf-8")
    assert f"```mermaid\n{render_diagram()}\n```" in page


PEERS = "BCD"
ACTIONS = [
    *["put", "put large", "stop", "force", "start", "ping", "redefine", "remove", "slots"],
    *["reset", "drop frames", "refuse", "ignore dials", "fill", "clear faults", "restart"],
]
STEP_STRATEGY = st.tuples(
    st.sampled_from(ACTIONS), st.sampled_from(PEERS), st.booleans(), st.sampled_from([0, 0.01, 0.02, 0.05, 0.4, 4, 25])
)


def apply_action(network, action, peer, node, ping_results):
    name, hub = f"A.TO.{peer}", network["A"]
    channel = node.initiator.channels[name]
    match action:
        case "put" | "put large":
            hub.put(peer, b"%f" % network.now + bytes(100_000 if action == "put large" else 0))
        case "stop" | "force":
            node.stored_stops[name] = STOP_TEXT
            channel.stop(STOP_REASON, force=action == "force")
        case "start":
            node.stored_stops.pop(name, None)
            channel.restart(START_REASON)
        case "ping":
            ping_results.append(results := [])
            Ping(channel, results.append)
        case "redefine":
            new_settings = replace(channel.spec.settings, message_retry=3 - channel.spec.settings.message_retry)
            node.specs[name] = replace(channel.spec, settings=new_settings)
            node.apply_specs()
        case "remove":
            spec = node.specs.pop(name)
            node.apply_specs()
            network.advance_time(0.3)
            node.specs[name] = spec
            node.apply_specs()
        case "slots":
            hub.slot_limit = PEERS.index(peer) + 1
            hub.apply_specs()
        case "reset":
            network.reset_connections()
        case "drop frames":
            network.drop_frames()
        case "refuse":
            network.refusing_addresses.add(node.name)
        case "ignore dials":
            network.unresponsive_addresses.add(node.name)
        case "fill":
            network[peer].inbounds["A"].full_queues.add("Q")
        case "clear faults":
            clear_faults(network)
        case "restart":
            network.reset_connections()
            network.pending_dials.clear()
            ping_results.clear()
            node.restart_process()
            node.apply_specs()


def clear_faults(network):
    network.refusing_addresses.clear()
    network.unresponsive_addresses.clear()
    for peer in PEERS:
        network[peer].inbounds["A"].full_queues.clear()


def check_state_invariants(network):
    for node in network.nodes.values():
        for name, channel in node.initiator.channels.items():
            assert channel.reason and channel.state_entered_at <= network.now
            if channel.state == "retrying":
                assert channel.timer.deadline <= network.now + channel.spec.settings.retry_max
            else:
                assert channel.state == "requesting" or channel.timer.deadline == math.inf
            if channel.state in ("running", "paused"):
                assert channel.connection and not channel.connection.closed and name not in node.stored_stops
            if channel.state in ("inactive", "retrying", "stopped"):
                assert channel.connection is None
            assert name in node.stored_stops or channel.reason != STOP_TEXT
        active_ends = [
            end
            for end in node.initiator.sending_ends.values()
            if end.state in ("binding", "running", "paused", "stopping")
        ]
        assert node.context.slots.used_count == len(active_ends)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(list(TYPE_PAIRS)), min_size=3, max_size=3),
    st.integers(1, 3),
    st.lists(STEP_STRATEGY, max_size=40),
)
def test_random_events_cause_no_stuck_channel_slot_leak_or_message_loss(pairs, slot_limit, steps):
    network, ping_results = MemoryNetwork(bandwidth=1e6), []
    network["A"].slot_limit = slot_limit
    for peer, pair in zip(PEERS, pairs, strict=True):
        network.define_channel("A", peer, pair, disconnect_after=20, retry_limit=8 if peer == "D" else None)
    for action, peer, is_at_hub, duration in steps:
        apply_action(network, action, peer, network["A" if is_at_hub else peer], ping_results)
        if duration:
            network.advance_time(duration, lambda: check_state_invariants(network))
    clear_faults(network)
    network.advance_time(60)
    for peer in PEERS:
        for action, node in (("start", "A"), ("start", peer), ("put", "A")):
            apply_action(network, action, peer, network[node], ping_results)
    network.advance_until(lambda: not any(queue.has_work() for queue in network["A"].outbounds.values()), timeout=90)
    check_state_invariants(network)
    for peer in PEERS:
        assert network[peer].inbounds["A"].bodies_by_key == network["A"].outbounds[peer].bodies_by_key
    assert all(len(results) == 1 for results in ping_results)
