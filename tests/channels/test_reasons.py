"""Reason codes, and the text that is rendered from them."""

from collections import defaultdict

import pytest

from qmgr_channels.reasons import ChannelReason, ChannelReasonCode
from tests.channels.in_memory import MemoryNetwork


@pytest.mark.parametrize("code", ChannelReasonCode)
def test_every_code_has_a_template(code):
    assert str(ChannelReason(code, defaultdict(lambda: 1)))


def test_rejection_code_is_kept_during_next_attempt():
    network = MemoryNetwork()
    sender, _ = network.define_channel("A", "B")
    network["B"].stored_stops["A.TO.B"] = "stopped {by} an operator"
    network["B"].restart_process()
    network["B"].apply_specs()
    network["A"].put("B", b"1")
    network.advance_until(lambda: sender.state == "retrying")
    assert sender.reason == "B refused: A.TO.B is stopped on B (stopped {by} an operator)"
    assert sender.reason_code is ChannelReasonCode.REJECTED_BY_PEER
    network.advance_until(lambda: sender.state == "binding")
    assert sender.reason_code is ChannelReasonCode.REJECTED_BY_PEER
    assert network["B"].initiator.channels["A.TO.B"].reason_code is ChannelReasonCode.STOPPED_BY_OPERATOR
    assert network["B"].rejection_texts == []


def test_refused_tcp_connection_is_not_a_rejection_by_peer():
    network = MemoryNetwork()
    network.refusing_addresses.add("B")
    sender, _ = network.define_channel("A", "B")
    network["A"].put("B", b"1")
    network.advance_until(lambda: sender.state == "retrying")
    assert (sender.reason_code, sender.reason) == (ChannelReasonCode.TRANSPORT_FAILED, "B refused the connection")
