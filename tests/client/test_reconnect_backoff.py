"""The waits between a network client's rounds of attempts to connect."""

from qmgr.client import remote_connection
from qmgr.client.node_url import parse_node_url
from qmgr.client.remote_connection import MAX_BACKOFF, RemoteConnection


def test_wait_adds_a_small_part_to_the_outage_and_reaches_its_maximum(monkeypatch):
    connection = RemoteConnection(parse_node_url("qmgr://127.0.0.1:1,127.0.0.1:2"), "token", None, None, 30)
    outage_seconds = wait_seconds = 0.0
    with monkeypatch.context() as patches:
        patches.setattr(remote_connection, "time", type("Clock", (), {"monotonic": lambda: 0.0}))
        for _ in range(100):
            connection._finish_dialing(None)
            wait_seconds = connection._reconnect_at
            assert wait_seconds <= min(0.051 + outage_seconds / 5, MAX_BACKOFF)
            outage_seconds += wait_seconds
    connection.close()
    assert wait_seconds >= MAX_BACKOFF / 2
