"""Commands against real daemons."""

import pytest

from tests.harness import reserve_port
from tests.harness.files import TWO_NODES


@pytest.fixture(scope="module")
def two_nodes(module_network):
    return module_network(TWO_NODES).start("HQ", "SHOP1")


@pytest.fixture
def runner(two_nodes, create_runner):
    return create_runner(two_nodes[0].network.path)


def test_a_definition_applies_at_once_and_messages_are_deleted_only_on_request(two_nodes, runner):
    hq, _ = two_nodes
    runner.apply("DEF QL(WORK)\nDEF QA(TO_WORK) TARGET(WORK)")
    hq.client.put_many("TO_WORK", [b"1", b"2"])
    queues, status = runner.run("DIS QL(*) WHERE(CURDEPTH GT 0) CURDEPTH\nDIS QS(WORK) TYPE(QUEUE) CURDEPTH")
    assert queues["rows"] == [{"QUEUE": "WORK", "TYPE": "QLOCAL", "CURDEPTH": 2}]
    assert status["rows"] == [{"QUEUE": "WORK", "TYPE": "QUEUE", "CURDEPTH": 2}]

    # The second command is rejected because the alias needs the queue.
    rejected_commands = runner.run("DELETE QL(WORK)\nDELETE QL(WORK) PURGE\nCLEAR QL(WO*)\nCLEAR QL(TO_WORK)")
    assert [command["status"] for command in rejected_commands] == ["failed"] * 4
    runner.apply("CLEAR QL(WORK)\nDELETE QA(TO_WORK)\nDELETE QL(WORK) PURGE", "--dry-run")
    assert hq.get_queue("WORK").depth == 2

    runner.apply("CLEAR QL(WORK)")
    assert hq.get_queue("WORK").depth == 0
    hq.client.put("WORK", b"3")
    runner.apply("DELETE QA(TO_WORK)\nDELETE QL(WORK) PURGE")
    assert runner.run("DIS QS(WORK)")[0]["code"] == "not_found"


def test_a_channel_is_stopped_shown_started_reset_and_pinged(two_nodes, runner):
    hq, shop = two_nodes
    runner.apply("STOP CHL(HQ.TO.SHOP1) MODE(FORCE)")
    hq.wait_for_state("HQ.TO.SHOP1", "stopped")
    hq.client.put("PRICES@SHOP1", b"price")
    assert runner.run("DIS CHS(HQ.*) XQMSGSA")[0]["rows"] == [
        {"CHANNEL": "HQ.TO.SHOP1", "CHLTYPE": "SDR", "STATUS": "STOPPED", "XQMSGSA": 1}
    ]
    runner.apply("START CHL(HQ.TO.SHOP1)")
    assert [message.body for message in shop.consume_messages("PRICES", 1)] == [b"price"]
    reset, ping = runner.run("RESET CHL(HQ.TO.SHOP1) SEQNUM(1)\nPING CHL(HQ.TO.SHOP1)")
    assert (reset["status"], ping["status"]) == ("done", "done")
    assert "no sequence number" in reset["notes"][-1]
    assert "replied in" in ping["notes"][0]


def test_unanswered_ping_fails(runner):
    script = f"DEF CHL(HQ.TO.GONE) CHLTYPE(SDR) CONNAME('127.0.0.1({reserve_port()})')\nPING CHL(HQ.TO.GONE)"
    assert [command["code"] for command in runner.run(script)] == [None, "unreachable"]


@pytest.mark.parametrize("is_file_shared", [True, False], ids=["one file", "a file each"])
def test_ibms_sender_and_receiver_scripts_give_nodes_that_exchange_messages(
    network, create_runner, samples, is_file_shared
):
    sender_network = network("insecure = true\n[nodes.SENDER]\n")
    receiver_network = sender_network if is_file_shared else network("insecure = true\n[nodes.RECEIVER]\n")
    port = str(reserve_port())

    def read_script(role):
        text = (samples / f"ansible-{role}-config.mqsc").read_text()
        return (
            text.replace("<RCVR.QMGR.IP>", "127.0.0.1")
            .replace("PORT(1414)", "PORT(1414) IPADDR(127.0.0.1)")
            .replace("1414", port)
        )

    (sender,) = sender_network.start("SENDER")
    create_runner(sender_network.path).apply(read_script("sender"), node="SENDER")
    sent_id = sender.client.put("REMOTE.Q", b"hello")
    create_runner(receiver_network.path).apply(
        read_script("receiver"), *([] if is_file_shared else ["--peer", "SENDER"]), node="RECEIVER"
    )
    (receiver,) = receiver_network.start("RECEIVER")
    assert [(message.id, message.body) for message in receiver.consume_messages("RCVR.TARGET.Q", 1)] == [
        (sent_id, b"hello")
    ]
    assert receiver.get_channel("SDR.TO.RCVR").messages == 1
