"""IBM's own sample scripts."""

import csv
from collections import Counter

import pytest

from qmgr.api.address import Address
from qmgr.routing import Topology

CHANNEL_TYPES = {"SDR": "sender", "RCVR": "receiver", "SVR": "server", "RQSTR": "requester"}


def format_column(command):
    if command["kind"] == "CHANNEL":
        return f"CHANNEL_{command['channel_type']}"
    return command["kind"] if command["kind"] in ("QLOCAL", "QREMOTE", "QALIAS") else "OTHER_DEFINE"


def test_each_sample_gives_the_expected_objects(runner, samples):
    with (samples / "EXPECTED.tsv").open() as file:
        expectations = list(csv.DictReader(file, delimiter="\t"))
    assert len(expectations) == len(list(samples.glob("*.mqsc")))
    original_text = runner.path.read_text()
    for expected in expectations:
        runner.path.write_text(original_text)
        report = runner.run((samples / expected["file"]).read_bytes())
        assert [command for command in report if command["status"] == "failed"] == []
        assert all(command["notes"] for command in report if command["status"] != "done")
        counts = Counter(format_column(command) for command in report if command["verb"] == "DEFINE")
        assert counts == Counter({key: int(value) for key, value in expected.items() if value.isdigit()})

        node = runner.apply("").nodes["HQ"]
        declared_queues = set(node.queues) - {"DEAD", "erp", "erp.OUTBOX"}
        assert len(declared_queues) + len(node.declared_xmitqs) == counts["QLOCAL"]
        assert len(node.aliases) == counts["QREMOTE"] + counts["QALIAS"]
        for word, kind in CHANNEL_TYPES.items():
            channel_names = [entry.name for entry in node.channels.values() if entry.type == kind]
            assert (",".join(channel_names) or "-") == expected[f"{word}_names"]


@pytest.mark.parametrize(
    ("files", "order", "options"),
    [
        ({"SENDER": "[nodes.SENDER]"}, ["SENDER", "RECEIVER"], []),
        ({"SENDER": "[nodes.SENDER]\n[nodes.RECEIVER]"}, ["RECEIVER", "SENDER"], []),
        ({"SENDER": "[nodes.SENDER]\n[nodes.RECEIVER]\n[nodes.THIRD]"}, ["RECEIVER", "SENDER"], []),
        ({"SENDER": "[nodes.SENDER]", "RECEIVER": "[nodes.RECEIVER]"}, ["SENDER", "RECEIVER"], ["--peer", "SENDER"]),
        ({"SENDER": "[nodes.SENDER]", "RECEIVER": "[nodes.RECEIVER]\n[nodes.SENDER]"}, ["SENDER", "RECEIVER"], []),
    ],
    ids=["one file", "receiver first", "a third node", "a file each, with --peer", "a file each"],
)
def test_the_sender_and_receiver_scripts_give_ends_that_pair(tmp_path, create_runner, samples, files, order, options):
    for owner, text in files.items():
        (tmp_path / owner).write_text(text)
    runners = {node: create_runner(tmp_path / (node if node in files else "SENDER")) for node in order}
    for node in order:
        script = (samples / f"ansible-{node.lower()}-config.mqsc").read_text().replace("<RCVR.QMGR.IP>", "10.0.0.7")
        runners[node].apply(script, *(options if node == "RECEIVER" else []), node=node)
    sender, receiver = (Topology(runners[node].apply("", node=node), node) for node in ("SENDER", "RECEIVER"))
    assert (
        sender.resolve_target("REMOTE.Q")
        == receiver.resolve_target("RCVR.TARGET.Q")
        == Address("RCVR.TARGET.Q", "RECEIVER")
    )
    assert {name: (end.type, ",".join(end.addresses) or None) for name, end in sender.channels.items()} == {
        "SDR.TO.RCVR": ("sender", "10.0.0.7:1414"),
        "RECEIVER.TO.SENDER": ("requester", "10.0.0.7:1414"),
    }
    assert {name: end.type for name, end in receiver.channels.items() if end.peer == "SENDER"} == {
        "SDR.TO.RCVR": "receiver",
        "RECEIVER.TO.SENDER": "server",
    }
