import os

import pytest

from qmgr.api.address import Address
from qmgr.config import Queue, loading
from qmgr.mqsc.addresses import format_conname
from qmgr.routing import Topology
from qmgr_channels.spec import ChannelSettings


def test_definitions_preserve_comments(runner):
    original_text = runner.path.read_text()
    queues = (
        runner.apply("""
        DEF QL(A) MAXDEPTH(5) PUT(DISABLED) BOTHRESH(2) DESCR('one')
        DEF QL(B) LIKE(A) MAXDEPTH(6)
        ALT QL(B) PUT(ENABLED)
        DEF QL(A) REPLACE DESCR('two')
        """)
        .nodes["HQ"]
        .queues
    )
    assert queues["A"] == Queue(description="two")
    assert queues["B"] == Queue(max_depth=6, max_attempts=2, description="one")
    runner.apply("DELETE QL(A)\nDELETE QL(B) NOPURGE")
    assert runner.path.read_text() == original_text


def test_forward_references_are_resolved(runner):
    network = runner.apply("""
        DEF QA(IN) TARGQ(OUT)
        ALT QA(IN) DESCR('first')
        DEF QR(OUT) RNAME(Q) RQMNAME(FAR) XMITQ(TO.HUB)
        DEF CHL(HQ.TO.HUB) CHLTYPE(SDR) CONNAME('hub') XMITQ(TO.HUB)
        DEF QL(TO.HUB) USAGE(XMITQ)
    """)
    topology = Topology(network, "HQ")
    assert topology.resolve_target("IN") == Address("Q", "FAR")
    assert topology.get_next_hop("FAR") == "HUB"
    assert (topology.channels["HQ.TO.HUB"].addresses, topology.channels["HQ.TO.HUB"].xmitq) == (("hub:1414",), "TO.HUB")


def test_failed_command_changes_nothing_and_script_continues(runner):
    report = runner.run("DEF QL(A)\nDEF QA(B) TARGET(NOWHERE)\nnonsense\nDEF QL(C)\nDELETE QL(D)\nDEF QL(D)")
    assert [command["status"] for command in report] == ["done", "failed", "failed", "done", "failed", "done"]
    hq = runner.apply("").nodes["HQ"]
    assert ({"A", "C", "D"} <= set(hq.queues), hq.aliases) == (True, {})


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("DEF QL(A)", "Add REPLACE"),
        ("DEF QL('erp')", "Add REPLACE"),
        ("DEF QA(A) TARGET(B) REPLACE", "A is a QLOCAL, not a QALIAS"),
        ("DEF QL(B) MAXDEPHT(5)", "Did you mean MAXDEPTH"),
        ("DEF QL(B) MAXDEPTH(5,000)", "one value"),
        ("DEF QL(B) MAXDEPTH(-1)", "whole number"),
        ("DEF QL(B) LIKE(C)", "LIKE names C"),
        ("DEF QL(B*)", "cannot contain '*'"),
        ("DEF QL(+ENV+.Q)", "+ENV+ is not substituted"),
        ("DEF QL(SHOP)", "transmission queue"),
        ("DEF QL", "needs a name"),
        ("DEF QA(B)", "needs TARGET"),
        ("DEF QR(B) RNAME(Q) RQMNAME(SHOPP)", "Did you mean SHOP"),
        ("ALT QL(ERP) MAXDEPTH(1)", "Did you mean erp"),
        ("DELETE QL(A)", "nodes.HQ.queues.TO_A.target"),
        ("DELETE QL(DEAD)", "cannot be deleted"),
        ("DEF CHL(C)", "needs CHLTYPE"),
        ("DEF CHL(C) CHLTYPE(SDR) XMITQ(X) CONNAME('x:1414')", "'host(port)'"),
        ("DEF CHL(C) CHLTYPE(SDR) XMITQ(X) CONNAME('x') TRPTYPE(LU62)", "TCP"),
        ("DEF CHL(C) CHLTYPE(SDR) XMITQ(SHOP)", "has no address"),
        ("DEF CHL(C) CHLTYPE(RQSTR) CONNAME('x')", "--peer"),
        ("ALT CHL(HQ.TO.SHOP) CHLTYPE(RCVR)", "is a server"),
        ("DELETE CHL(HQ.TO.SHOP)", "is derived"),
        ("START CHL(HQ.TO.SHIP)", "Did you mean HQ.TO.SHOP"),
        ("DIS QL(*A)", "generic name"),
        ("DIS QL(*) WHERE(MAXDEPTH GT X)", "is a number"),
    ],
)
def test_rejected_command_reports_reason_and_leaves_file_unchanged(runner, command, expected_error):
    original_text = runner.apply("DEF QL(A)\nDEF QA(TO_A) TARGET(A)").text
    result = runner.invoke(command)
    assert expected_error in result.stdout
    assert (result.exit_code, runner.path.read_text()) == (1, original_text)


def test_channel_parameters_become_settings_and_a_derived_channel_can_be_altered(runner):
    network = runner.apply(
        "ALT CHL(SHOP.TO.HQ) CHLTYPE(SDR) CONNAME('fd00::1(15),spare') HBINT(5) DISCINT(0) SHORTTMR(2) LONGTMR(60) +\n"
        "SHORTRTY(3) LONGRTY(4) MRTMR(500) COMPMSG(ZLIBFAST,RLE)",
        node="SHOP",
    )
    channel = Topology(network, "SHOP").channels["SHOP.TO.HQ"]
    assert (channel.addresses, network.nodes["HQ"].addresses) == (("[fd00::1]:15", "spare:1414"), ("hq:1414",))
    assert channel.settings == ChannelSettings(
        heartbeat=5,
        disconnect_after=3650 * 86400,
        retry_min=2,
        retry_max=60,
        retry_limit=7,
        message_retry=0.5,
        compression="on",
    )


def test_peer_is_matched_by_address(runner):
    script = "DEF CHL(UP) CHLTYPE(SDR) CONNAME('HQ(1414)') XMITQ(QM1)\nDEF QR(OUT) RNAME('erp') RQMNAME(QM1)"
    network = runner.apply(script, node="SHOP")
    assert list(network.nodes) == ["HQ", "SHOP"]
    assert network.nodes["SHOP"].aliases == {"OUT": Address("erp", "HQ")}


def test_peer_definition_replaces_assumed_queue(runner):
    runner.apply("DEF QR(OUT) RNAME(Q) RQMNAME(HQ)", node="SHOP")
    assert runner.apply("DEF QL(Q) MAXDEPTH(3)").nodes["HQ"].queues["Q"] == Queue(max_depth=3)


def test_dry_run_prints_diff_and_changes_nothing(runner):
    original_text = runner.path.read_text()
    result = runner.invoke("DEF QL(A) MAXDEPTH(5)\nDIS QL(A) MAXDEPTH\nCLEAR QL(A)", "--dry-run")
    assert "+[nodes.HQ.queues.A]\n+max_depth = 5\n" in result.stdout
    assert "QUEUE(A) TYPE(QLOCAL) MAXDEPTH(5)" in result.stdout
    assert (result.exit_code, runner.path.read_text()) == (0, original_text)


def test_display_takes_generic_names_types_and_filters(runner):
    runner.apply("DEF QL(A.1) MAXDEPTH(5)\nDEF QL(A.2) MAXDEPTH(50)\nDEF QA(A.3) TARGET(A.1)\nDEF QL(B)")
    report = runner.run(
        "DIS Q(A*)\nDIS Q(*) TYPE(QA)\nDIS QL(*) WHERE(MAXDEPTH LT 10)\nDIS QL(*) WHERE(USAGE EQ XMITQ)"
    )
    assert [[row["QUEUE"] for row in command["rows"]] for command in report] == [
        ["A.1", "A.2", "A.3"],
        ["A.3"],
        ["A.1"],
        ["SHOP"],
    ]
    assert runner.run("DIS CHL(*) CHLTYPE(SVR) XMITQ")[0]["rows"] == [
        {"CHANNEL": "HQ.TO.SHOP", "CHLTYPE": "SVR", "XMITQ": "SHOP"}
    ]


def test_ignored_commands_and_unenforced_restrictions_are_reported(runner):
    script = (
        "DEF QL(A) DEFPSIST(NO) QDEPTHHI(80) GET(DISABLED)\nDEF TOPIC(T)\nSET CHLAUTH('*') TYPE(BLOCKUSER)\n"
        "DEF CHL(C) CHLTYPE(SVRCONN) PASSWORD('secret')\nALTER QMGR CHLAUTH(DISABLED) CONNAUTH(' ')"
    )
    result = runner.invoke(script)
    assert "DEFPSIST is ignored: every message is persistent" in result.stdout
    assert "ignored: QDEPTHHI" in result.stdout
    assert "line 2: ignored  DEFINE TOPIC(T)" in result.stdout
    assert "SECURITY: access is NOT restricted as the script asks. Lines: 1, 3, 4." in result.stderr
    assert "secret" not in result.output
    assert (result.exit_code, runner.invoke("SET AUTHREC", "--strict").exit_code) == (0, 1)


def test_script_with_bom_and_crlf_runs_until_end_command(runner):
    script = "* Заказы\r\nDEF QL('Заказ') +\r\n MAXDEPTH(2)\r\nend\r\nDEF QL(LATE)\r\n".encode("utf-8-sig")
    queues = runner.apply(script).nodes["HQ"].queues
    assert (queues["Заказ"].max_depth, "LATE" in queues) == (2, False)


def test_control_characters_in_script_are_escaped(runner):
    assert "\x07" not in runner.invoke("DEF QL(A) DESCR('\x07')\nDIS QL(A)\nDEF TOPIC('\x07')", "--dry-run").output


def test_a_command_that_needs_a_stopped_node_exits_with_3(runner):
    assert runner.invoke("DIS CHS(*)").exit_code == 3


def test_at_a_prompt_each_command_takes_effect_before_the_next_is_typed(runner, monkeypatch):
    def iter_typed_lines():
        yield "DEF QL(A) +"
        yield "MAXDEPTH(3)"
        assert "max_depth = 3" in runner.path.read_text()
        yield "DIS QL(A) MAXDEPTH"
        yield "END"

    lines = iter_typed_lines()
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    master_fd, terminal_fd = os.openpty()
    try:
        assert "QUEUE(A) TYPE(QLOCAL) MAXDEPTH(3)" in runner.invoke("", os.ttyname(terminal_fd)).stdout
    finally:
        os.close(master_fd)
        os.close(terminal_fd)


@pytest.mark.parametrize(
    "invalid_line",
    ["DEF QA(A{n}) TARGET(NOWHERE)", "DEF CHL(AGAIN{n}) CHLTYPE(SDR) XMITQ(S{n})", "START CHL(HQ.TO.NOWHERE{n})"],
)
def test_invalid_line_in_long_script_fails_alone_with_few_validations(runner, monkeypatch, invalid_line):
    check_results, check_paths = [], loading.check_paths
    monkeypatch.setattr(loading, "check_paths", lambda network: check_results.append(check_paths(network)))
    shop_commands = (
        "DEF CHL(HQ.TO.S{n}) CHLTYPE(SDR) CONNAME('s{n}')\nDEF QR(P{n}) RNAME(P) RQMNAME(S{n})\nSTA CHL(HQ.TO.S{n})\n"
    )
    script = "".join((shop_commands + f"{invalid_line}\n" * (n == 20)).format(n=n) for n in range(50))
    assert [command["line"] for command in runner.run(script) if command["status"] == "failed"] == [64]
    assert len(check_results) <= 9
    assert len(loading.load_network(runner.path).nodes["HQ"].aliases) == 50


def test_a_channel_that_is_started_and_then_deleted_is_started_first(runner):
    script = "DEF CHL(LINK) CHLTYPE(SVR) XMITQ(SHOP)\nSTART CHL(LINK)\nDELETE CHL(LINK)"
    assert [command["status"] for command in runner.run(script)] == ["done", "skipped", "done"]


def test_conname_list_is_the_addresses_of_the_peer_and_is_displayed_as_a_list(runner):
    network = runner.apply("DEF CHL(HQ.TO.HUB) CHLTYPE(SDR) XMITQ(HUB) CONNAME('hub-a(1415), HUB-B')")
    spec = Topology(network, "HQ").channels["HQ.TO.HUB"]
    assert network.nodes["HUB"].addresses == spec.addresses == ("hub-a:1415", "hub-b:1414")
    assert format_conname(spec.addresses) == "hub-a(1415),hub-b(1414)"
    network = runner.apply("ALT CHL(HQ.TO.HUB) CONNAME('hub-b,hub-c')")
    assert Topology(network, "HQ").channels["HQ.TO.HUB"].addresses == ("hub-b:1414", "hub-c:1414")
    assert network.nodes["HUB"].addresses == spec.addresses
