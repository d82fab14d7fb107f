"""Tests of `qmgr init`, `qmgr check`, the help and shell completion."""

import pytest

from qmgr import config
from qmgr.cli import COMMANDS
from qmgr.tls import nodes
from tests.harness.files import TWO_NODES
from tests.harness.terminal import run_cli


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QMGR_CONFIG", raising=False)
    monkeypatch.delenv("QMGR_NODE", raising=False)
    return tmp_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_init_creates_tls_network_that_passes_strict_check():
    run_cli("init")
    network = config.load_network("qmgr.toml")
    assert not network.insecure
    assert sorted(item.node for item in nodes.list_certificates(network)) == ["HQ", "SHOP1"]
    channels = run_cli("check", "--strict", "--json").json["channels"]
    assert [(item["name"], item["sending"], item["receiving"], item["dialled_by"]) for item in channels] == [
        ("HQ.TO.SHOP1", "server", "requester", "SHOP1"),
        ("SHOP1.TO.HQ", "sender", "receiver", "SHOP1"),
    ]


def test_insecure_init_creates_no_certificates_and_check_warns(directory):
    run_cli("-c", "new/net.toml", "init", "--insecure")
    assert list(read_files(directory)) == [directory / "new/net.toml"]
    assert "plain TCP" in run_cli("-c", "new/net.toml", "check", "--strict", status=1).err


def test_init_overwrites_nothing(directory):
    run_cli("init")
    original_files = read_files(directory)
    assert "already exists" in run_cli("init", "--insecure", status=1).err
    (directory / "qmgr.toml").unlink()
    run_cli("init")
    assert read_files(directory) == original_files


def test_failed_init_leaves_no_file(directory):
    (directory / "tls").write_text("not a directory")
    assert "tls" in run_cli("init", status=2).err
    assert list(read_files(directory)) == [directory / "tls"]


def test_check_warns_of_missing_certificate(directory):
    (directory / "qmgr.toml").write_text("[nodes.HQ]")
    assert "No certificate is here for HQ" in run_cli("-n", "HQ", "check").err


def test_invalid_network_file_exits_with_2(directory):
    (directory / "qmgr.toml").write_text("[nodes.HQ]\nadress = 'a:1'")
    assert "Did you mean address?" in run_cli("check", status=2).err
    assert run_cli("check", "--json", status=2).err.startswith('{"error":{"code":"bad_config"')


@pytest.mark.parametrize("command", ["status", "reload", "get Q", "put Q x", "channel list", "trace x"])
def test_stopped_node_exits_with_3(directory, command):
    (directory / "qmgr.toml").write_text("[nodes.HQ]")
    assert run_cli(*command.split(), status=3).err == "Node HQ is not running. Start it with: qmgr -n HQ run\n"


def test_every_command_loads_and_is_listed_in_help():
    help_text = run_cli("--help").out
    for entry in (entry for entries in COMMANDS.values() for entry in entries):
        assert f"  {entry.name} " in help_text
        assert f"Usage: qmgr {entry.name}" in run_cli(entry.name, "--help").out
    assert "Did you mean status?" in run_cli("staus", status=2).err


@pytest.mark.parametrize(
    ("typed_text", "expected"),
    [
        ("chan", ["channel"]),
        ("-n S", ["SHOP1"]),
        ("-n HQ get O", ["ORDERS"]),
        ("-n HQ put P", ["PRICES@SHOP1"]),
        ("-n HQ channel stop ", ["HQ.TO.SHOP1", "SHOP1.TO.HQ"]),
        ("-c missing.toml get O", []),
    ],
)
def test_shell_completes_names(network, monkeypatch, typed_text, expected):
    monkeypatch.chdir(network(TWO_NODES).directory)
    monkeypatch.setenv("_QMGR_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"qmgr {typed_text}")
    monkeypatch.setenv("COMP_CWORD", str(typed_text.count(" ") + 1))
    assert [line.removeprefix("plain,") for line in run_cli().out.split()] == expected
