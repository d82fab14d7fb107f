"""The metric for the time of the last successful backup."""

import os
from datetime import datetime

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from qmgr.maintenance.last_backup import FILE_NAME
from tests.harness.stores import flip_bit
from tests.harness.terminal import bind_cli

CONFIG = 'insecure = true\n[nodes.HQ]\nhttp = "<HTTP>"\n[nodes.HQ.queues.ORDERS]\n'


def scrape_timestamps(node):
    text = httpx.get(f"http://{node.network.get_address('HTTP')}/metrics", trust_env=False).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return [sample.value for sample in families["qmgr_last_backup_timestamp_seconds"].samples]


@pytest.mark.slow
def test_metric_has_time_of_last_backup_that_succeeded(network, tmp_path):
    (hq,) = network(CONFIG).start("HQ")
    hq.client.put("ORDERS", b"marker of the body")
    assert scrape_timestamps(hq) == []
    taken_at = datetime.fromisoformat(bind_cli(hq)("backup", tmp_path / "monday", "--json").json["taken_at"])
    assert scrape_timestamps(hq) == [taken_at.timestamp()]

    hq.stop()
    flip_bit(hq.data / "store.mdb", b"marker of the body")
    os.utime(hq.data / FILE_NAME, (1000, 1000))
    bind_cli(hq)("backup", tmp_path / "tuesday", status=1)
    hq.start()
    assert scrape_timestamps(hq) == [1000]
