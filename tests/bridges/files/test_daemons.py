"""File bridges between real daemons, operated with the real commands."""

import json
import os
import urllib.request

import pytest

from qmgr.api.operating import StartChannels, StopChannels
from tests.bridges.files.fixtures import drop_file, read_files
from tests.harness.nodes import Network
from tests.harness.pages import run_page
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow

NETWORK = """
insecure = true
[nodes.HQ]
address = "<hq>"
[nodes.SHOP1]
http = "<http>"
max_message_size = "8MiB"
[systems.erp]
node = "HQ"
[systems.till1]
node = "SHOP1"
groups = ["tills"]
[classes.sale]
[classes.prices]
supersede = true
[[routes]]
class = "prices"
source = "erp"
destination = "tills"
[files.sources.prices]
system = "erp"
class = "prices"
directory = "prices"
key = "{filename}"
[[routes]]
class = "sale"
source = "tills"
destination = "erp"
[files.sources.sales]
system = "tills"
class = "sale"
directory = "out/{system}"
settle_time = "100ms"
[files.destinations.import]
system = "erp"
directory = "вход 'erp'"
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("files"), NETWORK)
    try:
        for node in network.start("HQ", "SHOP1"):
            wait_until(lambda node=node: all(part.state == "running" for part in node.get_status().parts))
        yield network
    finally:
        network.close()


def take_files(network, count):
    directory = network.directory / "вход 'erp'"
    wait_until(lambda: len(read_files(directory)) >= count)
    files = read_files(directory)
    for name in files:
        (directory / name).unlink()
    return files


def test_files_of_any_name_and_size_arrive_unchanged(network):
    files = {
        "чек \"№1\" 'a'; $(b).xml": b"<sale/>",
        os.fsdecode(b"caf\xe9\n.csv"): b"\0\xff",
        "empty": b"",
        "large.bin": os.urandom(5 << 20),
    }
    for name, body in files.items():
        drop_file(network.directory / "out/till1", name, body)
    assert take_files(network, len(files)) == files
    wait_until(lambda: not os.listdir(network.directory / "out/till1"))


def test_stopped_source_leaves_files_until_it_is_started(network):
    shop = network["SHOP1"]
    shop.run_cli("files", "stop", "sales/*")
    wait_until(lambda: shop.get_status().parts[0].state == "stopped")
    drop_file(network.directory / "out/till1", "late.xml", b"late")
    (bridge,) = json.loads(shop.run_cli("files", "list", "--json").stdout)
    assert (bridge["name"], bridge["kind"], bridge["state"]) == ("sales/till1", "file source", "stopped")
    assert read_files(network.directory / "out/till1") == {"late.xml": b"late"}
    shop.run_cli("files", "start", "sales/till1")
    assert take_files(network, 1) == {"late.xml": b"late"}


def test_rejected_file_is_in_status_and_metrics_until_it_is_deleted(network):
    shop, directory = network["SHOP1"], network.directory / "out/till1"
    drop_file(directory, "huge.xml", bytes((8 << 20) + 1))
    wait_until(lambda: shop.get_status().parts[0].rejected)
    (problem,) = (problem for problem in shop.get_status().problems if problem.subject == "sales/till1")
    assert "'huge.xml' was rejected: its size 8,388,609 exceeds max_message_size=8,388,608" in problem.text
    with urllib.request.urlopen(f"http://{network.get_address('http')}/metrics") as response:
        lines = response.read().decode().splitlines()
    assert [float(line.split()[-1]) for line in lines if line.startswith("qmgr_part_rejected_inputs{")] == [1]
    (directory / ".qmgr-rejected/huge.xml").unlink()
    wait_until(lambda: shop.get_status().parts[0].rejected == 0)
    (directory / ".qmgr-rejected/.qmgr-reasons").rmdir()
    (directory / ".qmgr-rejected").rmdir()


def test_price_list_supersedes_unsent_ones_with_its_name(network):
    head_office, directory = network["HQ"], network.directory / "prices"
    head_office.client.call(StopChannels("HQ.TO.SHOP1"))
    head_office.wait_for_state("HQ.TO.SHOP1", "stopped")
    for name, body in [("tea.csv", b"1"), ("milk.csv", b"2"), ("tea.csv", b"3")]:
        drop_file(directory, name, body)
        wait_until(lambda: not os.listdir(directory))
    head_office.wait_for_depth("SHOP1", 2)
    head_office.client.call(StartChannels("HQ.TO.SHOP1"))
    assert [message.body for message in network["SHOP1"].consume_messages("till1", 2)] == [b"2", b"3"]


def test_example_of_the_manual(tmp_path):
    (output,) = run_page("docs/how-to/files.md", tmp_path)
    assert "<sale/>" in output
    assert "sales/till1" in output
