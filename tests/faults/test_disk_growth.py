"""The store grows when its disk is enlarged, and fits in a limited address space."""

import resource
from dataclasses import replace

import pytest

import qmgr
from qmgr.queues.local import WAITING_KINDS
from qmgr.store.files import DATA_FILE
from tests.harness.files import ONE_NODE
from tests.harness.in_process import InProcessNode

MIB = 1 << 20
GIB = 1 << 30
BODY = bytes(500_000)


class ResizableDiskNode(InProcessNode):
    disk_bytes = 16 * MIB

    def _start(self):
        self._environment = replace(self._environment, read_free_disk_bytes=self._get_free_bytes)
        super()._start()

    def _get_free_bytes(self, directory):
        return max(self.disk_bytes - (directory / DATA_FILE).stat().st_size, 0)


def put_until_rejected(client):
    """Return the number of accepted messages and the text of the `NoSpace` error."""
    for accepted_count in range(2000):
        try:
            client.put("ORDERS", BODY)
        except qmgr.NoSpace as error:
            return accepted_count, str(error)
    raise AssertionError("none of 2000 puts raised NoSpace")


def build_address_limit_options(size_bytes):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (size_bytes, size_bytes))}


def test_enlarged_disk_is_used_without_restart(tmp_path):
    node = ResizableDiskNode(tmp_path, "insecure = true\n[nodes.HQ.queues.ORDERS]\n")
    client = node.create_client()
    accepted_count, error_text = put_until_rejected(client)
    assert "the disk that holds" in error_text

    # This is larger than both the map and the disk that the test runs on.
    node.disk_bytes = 1 << 42
    for _ in range(3 * accepted_count):
        client.put("ORDERS", BODY)
    assert node.broker.store.capacity.limit_bytes > node.disk_bytes - GIB
    assert node.broker.queues.local_queues["ORDERS"].count_messages(*WAITING_KINDS) == 4 * accepted_count
    node.close()


@pytest.mark.slow
def test_node_runs_and_restarts_with_8_gib_address_space(network):
    options = build_address_limit_options(8 * GIB)
    hq = network(ONE_NODE)["HQ"].start(**options)
    message_id = hq.client.put("ORDERS", bytes(5 * MIB))
    hq.kill()
    hq.start(**options)
    assert hq.get_status().free_bytes < 8 * GIB
    assert [message.id for message in hq.consume_messages("ORDERS", 1)] == [message_id]


def test_store_at_max_map_size_rejects_puts_and_reports_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("qmgr.store.files.get_max_map_size", lambda: 32 * MIB)
    node = InProcessNode(tmp_path, "insecure = true\n[nodes.HQ.queues.ORDERS]\n")
    accepted_count, error_text = put_until_rejected(node.create_client())
    assert "ulimit -v" in error_text
    node.restart()
    client = node.create_client()
    for _ in range(accepted_count):
        client.ack(client.get("ORDERS"))
    node.run_until_idle(1)
    client.put("ORDERS", BODY)
    node.close()
