"""The directory that contains the data directory, and with it the commit file, is restored from a plain copy."""

import shutil

import pytest

from qmgr.api.incidents import ListIncidents


@pytest.mark.slow
def test_restored_parent_directory_is_reported_once_and_marks_messages_replayed(network, tmp_path_factory):
    (node,) = network("insecure = true\n[nodes.HQ.queues.ORDERS]\n").start("HQ")
    node.client.put("ORDERS", b"waiting")
    node.stop()
    backup = shutil.copytree(node.data.parent, tmp_path_factory.mktemp("backup") / "var")
    node.start()
    assert [message.replayed for message in node.consume_messages("ORDERS", 1)] == [False]
    node.stop()
    shutil.rmtree(node.data.parent)
    shutil.copytree(backup, node.data.parent)
    node.start()
    assert [message.replayed for message in node.consume_messages("ORDERS", 1)] == [True]
    node.stop()
    node.start()
    assert [incident.kind for incident in node.client.call(ListIncidents())] == ["restored"]
