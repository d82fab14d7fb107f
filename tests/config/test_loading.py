import subprocess
import sys
from pathlib import Path

import pytest

from qmgr.api.address import Address
from qmgr.config import Queue, choose_node, find_config_file, list_warnings, load_network, parse_network
from qmgr.config.loading import MAX_FILE_BYTES
from qmgr.config.template import render_template
from qmgr.errors import ConfigError
from qmgr.routing import Topology

PATH = Path("/srv/net/qmgr.toml")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("QMGR_CONFIG", raising=False)
    monkeypatch.delenv("QMGR_NODE", raising=False)


def test_template_requires_tls_and_gets_all_defaults():
    network = parse_network(render_template(), PATH)
    hq = network.nodes["HQ"]
    assert not network.insecure
    assert list_warnings(network) == []
    assert (hq.listen, hq.data, hq.tls_dir) == ("127.0.0.1:1414", Path("/srv/net/var/HQ"), Path("/srv/net/tls/HQ"))
    assert (hq.history, hq.history_bytes, hq.max_message_size) == (7 * 86400, 1 << 30, 128 << 20)
    assert set(hq.queues) == {"ORDERS", "erp", "erp.OUTBOX", "DEAD"}
    assert parse_network(render_template(insecure=True), PATH).insecure


def test_bom_and_crlf_do_not_change_the_network(tmp_path):
    (tmp_path / "a.toml").write_bytes(render_template().encode())
    (tmp_path / "b.toml").write_bytes(render_template().replace("\n", "\r\n").encode("utf-8-sig"))
    lf_network, crlf_network = load_network(tmp_path / "a.toml"), load_network(tmp_path / "b.toml")
    assert (crlf_network.digest, crlf_network.nodes, crlf_network.routes) == (
        lf_network.digest,
        lf_network.nodes,
        lf_network.routes,
    )
    assert parse_network(render_template() + "#", PATH).digest != lf_network.digest


def test_syntax_error_shows_line_with_invisible_characters_escaped():
    with pytest.raises(ConfigError) as exc_info:
        parse_network('[nodes.HQ]\r\naddress =\xa0"hq:1"\r\n', PATH)
    assert str(exc_info.value).endswith(r"""The line is 'address =\xa0"hq:1"'.""")


def test_defaults_apply_unless_overridden():
    network = parse_network(
        """
        [defaults.node]
        via = "HUB"
        max_bytes = "1GiB"
        [defaults.channel]
        max_rate = "1KiB/s"
        retry_max = "100ms"
        [nodes]
        TOP = {address = "top:1"}
        HUB = {address = "hub:1", via = "TOP", max_bytes = "none"}
        SHOP.channels."SHOP.TO.HUB" = {max_rate = "none", heartbeat = "2s"}
        """,
        PATH,
    )
    assert [(node.via, node.max_bytes) for node in network.nodes.values()] == [
        (None, 1 << 30),
        ("TOP", None),
        ("HUB", 1 << 30),
    ]
    settings = network.nodes["SHOP"].channels["SHOP.TO.HUB"].settings
    assert (settings.max_rate, settings.heartbeat, settings.retry_min, settings.retry_max) == (None, 2, 0.1, 0.1)


def test_unicode_names_inbox_settings_and_alias_chains_are_read():
    network = parse_network(
        """
        [nodes."Офис"]
        address = "hq:1"
        queues."учёт" = {max_depth = 10, put = false}
        queues."Заказ".target = "учёт"
        [nodes."店".queues]
        first.target = "second"
        second.target = "Заказ@Офис"
        [systems."учёт"]
        node = "Офис"
        """,
        PATH,
    )
    assert network.nodes["Офис"].queues["учёт"] == Queue(max_depth=10, put=False)
    assert network.nodes["店"].aliases == dict.fromkeys(["first", "second"], Address("учёт", "Офис"))


def test_names_are_normalized_to_nfc():
    network = parse_network('[nodes.A.queues]\n"cafe\u0301" = {}\nIN.target = "caf\xe9"', PATH)
    assert network.nodes["A"].aliases["IN"].queue == "caf\xe9"


SENDER_SETTINGS = 'type = "sender"\npeer = "HQ"'
KAFKA_SOURCE_TABLE = '[kafka.sources.web]\nbrokers = ["k:9092"]\ntopic = "t"\n'


@pytest.mark.parametrize(
    ("appended_text", "expected_error"),
    [
        ('[nodes.X]\nadress = "x:1"', "nodes.X.adress: Unknown key. Did you mean address?"),
        ("[node.X]", "node: Unknown key. Did you mean nodes?"),
        ("insecure = true", "routes[1].insecure: This key belongs at the top"),
        ("[nodes.HQ.queues.DEV.Q1]", 'put it in quotes: [nodes.HQ.queues."DEV.Q1"]'),
        ("[nodes.HQ]", "not valid TOML"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("[nodes.X]\naddress = 1414", "nodes.X.address: Expected text"),
        ('[nodes.X]\naddress = "0.0.0.0:1"', "Peers cannot dial"),
        ('[nodes.X]\nmax_message_size = "129MiB"', "at most 128MiB"),
        ("[nodes.X]\nhistory = 7", "nodes.X.history: '7' is not a duration"),
        ('[nodes.X]\ndata = "~/x"', "Write the path in full"),
        ('[nodes.X]\nvia = "hq"', "nodes.X.via: There is no node hq. Did you mean HQ?"),
        ('[nodes.X]\nvia = "Y"\n[nodes.Y]\nvia = "X"', "loop: X -> Y -> X"),
        ('[nodes.X]\nvia = "SHOP1"', "Neither X nor SHOP1 has an address"),
        ('[nodes."../X"]', "also a directory's"),
        ('[nodes."A.TO.B"]', "cannot contain .TO."),
        ('[nodes."a\\u001bb"]', 'nodes."a\\u001bb": The name'),
        ('[nodes." X"]', "start or end with a space"),
        (f'[nodes."{"я" * 51}"]', "at most 100 bytes"),
        ('[nodes.HQ.queues."A@B"]', "cannot contain '@'"),
        ('[nodes.HQ.queues."A*"]', "cannot contain '*'"),
        ('[nodes.HQ.queues."QMGR.X"]', "reserved for internal queues"),
        ("[nodes.HQ.queues.SHOP1]", "also HQ's transmission queue"),
        ("[nodes.HQ.queues.Q]\nmax_depth = true", "Expected a whole number"),
        ("[nodes.HQ.queues.DEAD]\nput = false", "must accept every undeliverable message"),
        ('[nodes.HQ.queues.erp]\ntarget = "ORDERS"', "cannot be an alias"),
        ('[nodes.HQ.queues.A]\ntarget = "ORDERS"\nput = false', "only a local queue takes"),
        ('[nodes.HQ.queues]\nA.target = "B"\nB.target = "A"', "loop: A@HQ, B@HQ"),
        ('[nodes.SHOP1.queues.A]\ntarget = "ORDER@HQ"', "no queue ORDER on HQ. Did you mean ORDERS?"),
        ("[systems.x]", "systems.x: The key node is missing"),
        ('[systems.DEAD]\nnode = "HQ"', "queue DEAD already exists"),
        ('[systems.x]\nnode = "HQ"\ngroups = ["erp"]', "erp is a system"),
        ("[classes.x]\npriority = 10", "from 0 to 9"),
        ('[classes."a/b/c"]', "company/order"),
        ('[[routes]]\nclass = "ordr"\nsource = "erp"\ndestination = "erp"', "routes[2].class: There is no class ordr"),
        (
            '[systems.x]\nnode = "HQ"\ncompany = "acme"\n'
            '[[routes]]\nclass = "order"\nsource = "erp"\ndestination = "x"',
            "No route crosses companies",
        ),
        ('[defaults.channel]\nretry_min = "9s"\nretry_max = "1s"', "longer than retry_max"),
        ('[nodes.SHOP1.channels."SHOP1.TO.HO"]', "Did you mean SHOP1.TO.HQ?"),
        ('[nodes.SHOP1.channels."HQ.TO.SHOP1"]\ntype = "sender"', "the channel from HQ to SHOP1"),
        ('[nodes.HQ.channels."HQ.TO.SHOP1"]\ntype = "sender"', "dials SHOP1, which has no address"),
        (f'[nodes.SHOP1.channels.C]\n{SENDER_SETTINGS}\n[nodes.HQ.channels.C]\ntype = "server"', "Both ends send"),
        (
            f'[nodes.SHOP1.channels.C]\n{SENDER_SETTINGS}\n[nodes.HQ.channels.D]\ntype = "receiver"',
            "already named C on SHOP1",
        ),
        (
            f"[nodes.SHOP1.channels.C]\n{SENDER_SETTINGS}\n[nodes.X.channels.C]\n{SENDER_SETTINGS}",
            "two channels of this name",
        ),
        (f'[nodes.SHOP1.channels.C]\n{SENDER_SETTINGS}\nxmitq = "till1"', "already has a queue named till1"),
        ('[nodes.HQ.channels."SHOP1.TO.HQ"]\nxmitq = "X"', "has no transmission queue"),
        ('[nodes.X]\nvia = "HQ"\n[nodes.X.channels."X.TO.SHOP1"]', "passes through HQ"),
        (KAFKA_SOURCE_TABLE + 'system = "erp"', "kafka.sources.web: The key class is missing"),
        (KAFKA_SOURCE_TABLE + 'system = "epr"\nclass = "order"', "Did you mean erp?"),
    ],
    ids=lambda text: text[:40],
)
def test_validation_error_names_file_and_key(appended_text, expected_error):
    with pytest.raises(ConfigError) as exc_info:
        parse_network(render_template() + appended_text, PATH)
    assert str(exc_info.value).startswith(str(PATH))
    assert expected_error in str(exc_info.value)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "has no nodes"),
        ("[nodes.A]\n# Заказ".encode("cp1251"), "line 2 is not UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 4MiB"),
        (None, "does not exist"),
    ],
    ids=["empty", "legacy encoding", "huge", "missing"],
)
def test_unreadable_file_error_names_cause(tmp_path, content, expected_error):
    if content is not None:
        (tmp_path / "q.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=expected_error):
        load_network(tmp_path / "q.toml")


def render_unmanaged_template():
    return render_template().replace("\nmanaged_by =", "\n# managed_by =")


@pytest.mark.parametrize(
    ("appended_text", "expected_error"),
    [
        ('[nodes.X.queues.A]\ntarget = "till1@SHOP1"', "nodes.X.queues.A.target: X cannot reach SHOP1"),
        (
            '[nodes.X]\n[systems.x]\nnode = "X"\n[[routes]]\nclass = "order"\nsource = "x"\ndestination = "tills"',
            "routes[2]: X cannot reach SHOP1",
        ),
    ],
    ids=["alias", "route"],
)
def test_path_between_nodes_without_addresses_needs_a_manager(appended_text, expected_error):
    parse_network(render_template() + appended_text, PATH)
    with pytest.raises(ConfigError) as exc_info:
        parse_network(render_unmanaged_template() + appended_text, PATH)
    assert str(exc_info.value).startswith(str(PATH))
    assert expected_error in str(exc_info.value)


def test_warnings_about_300_nodes_are_aggregated():
    shops = "".join(f"[nodes.S{number}]\n" for number in range(300))
    (warning,) = list_warnings(parse_network(render_unmanaged_template() + shops, PATH))
    assert warning.startswith("SHOP1, S0, S1, S2 and 297 more have no address and no via")


def test_file_lookup_prefers_argument_then_environment_then_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qmgr.toml").touch()
    assert find_config_file(None) == tmp_path / "qmgr.toml"
    monkeypatch.setenv("QMGR_CONFIG", "env.toml")
    assert find_config_file(None) == tmp_path / "env.toml"
    assert find_config_file("given.toml") == tmp_path / "given.toml"


def test_node_is_selected_only_when_unambiguous(tmp_path, monkeypatch):
    network = parse_network(render_template(), tmp_path / "qmgr.toml")
    with pytest.raises(ConfigError, match="HQ, SHOP1"):
        choose_node(network, None)
    network.nodes["SHOP1"].data.mkdir(parents=True)
    assert choose_node(network, None) == "SHOP1"
    assert choose_node(parse_network("[nodes.ONLY]", PATH), None) == "ONLY"
    monkeypatch.setenv("QMGR_NODE", "HQ")
    assert choose_node(network, None) == "HQ"
    with pytest.raises(ConfigError, match="Did you mean SHOP1"):
        choose_node(network, "shop1")


def test_loading_imports_no_slow_modules():
    code = "import sys, qmgr.config, qmgr.routing; print({'trio', 'lmdb', 'tomlkit', 'difflib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_setting_at_one_channel_end_applies_to_both_entries():
    network = parse_network(
        """
        [nodes.HQ]
        address = "hq:1"
        channels.LINK = {type = "sender", heartbeat = "1s"}
        [nodes.SHOP]
        address = "shop:1"
        channels.LINK = {type = "requester", heartbeat = "2s", max_rate = "1KiB/s"}
        """,
        PATH,
    )
    ends = [Topology(network, node).channels["LINK"].settings for node in ("HQ", "SHOP")]
    assert [(end.heartbeat, end.max_rate) for end in ends] == [(1, 1024), (2, 1024)]
