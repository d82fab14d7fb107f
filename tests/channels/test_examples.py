"""Runs the commands at the top of each file in conf/networks."""

import re
import shlex
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "conf/networks"
#: For each example: the name of one channel, and that channel's type on each of its two nodes.
EXPECTED_ENDS = {
    "sender-receiver": ("SHOP1.TO.HQ", {"SHOP1": "sender", "HQ": "receiver"}),
    "server-receiver": ("ORDERS_IN", {"SHOP1": "server", "HQ": "receiver"}),
    "server-requester": ("HQ.TO.SHOP1", {"HQ": "server", "SHOP1": "requester"}),
    "sender-requester": ("HQ.TO.SHOP1", {"HQ": "sender", "SHOP1": "requester"}),
    "hop": ("REGION.TO.HQ", {"REGION": "sender", "HQ": "receiver"}),
    "head-office": ("HQ.TO.SHOP2", {"HQ": "server", "SHOP2": "requester"}),
}


@pytest.mark.parametrize("path", sorted(EXAMPLES_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_example_commands_deliver_message(network, path):
    text = path.read_text("utf-8")
    cluster = network(re.sub(r"127\.0\.0\.1:(\d+)", r"<port\1>", text))
    commands = re.findall(rf"^#   qmgr -c {path.name} -n (\w+) (.+)$", text, re.MULTILINE)
    cluster.start(*(node for node, command in commands if command == "run"))
    for node, command in commands:
        if command.startswith("get"):
            assert (
                cluster[node].run_cli(*shlex.split(command.replace("--wait 5", "--wait 40"))).stdout.strip() == "hello"
            )
        elif command != "run":
            cluster[node].run_cli(*shlex.split(command))
    assert commands[-1][1].startswith("get")
    name, expected_types = EXPECTED_ENDS[path.stem]
    assert {node: cluster[node].wait_for_state(name, "running").type for node in expected_types} == expected_types
