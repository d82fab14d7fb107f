"""A node of release 0.1.0 has no selectors, so it must reject a request that has one."""

import pytest

import qmgr
from tests.compatibility.fleet import MixedVersionFleet


@pytest.mark.slow
def test_released_node_rejects_a_selector_instead_of_ignoring_it(network, release_directory):
    fleet = MixedVersionFleet(network("insecure = true\n[nodes.OLD.queues.ORDERS]\n"), release_directory)
    fleet.start("OLD")
    node = fleet.network["OLD"]
    node.client.put("ORDERS", b"order", headers={"n": 1})
    with pytest.raises(qmgr.BadRequest, match="GetMatching"):
        node.client.get("ORDERS", selector="n = 2")
    with pytest.raises(qmgr.BadRequest, match="GetMatching"):
        next(node.client.consume("ORDERS", selector="n = 2"))
    assert "ListMatchingMessages" in node.run_cli("message", "list", "ORDERS", "--where", "n = 2", status=2).stderr
    assert [message.body for message in node.client.get("ORDERS")] == [b"order"]
