"""The key `address` as a list."""

from pathlib import Path

import pytest
from cryptography import x509

from qmgr.config import edit, list_warnings, load_network, parse_network
from qmgr.errors import ConfigError
from qmgr.routing import Topology

PATH = Path("/srv/net/qmgr.toml")
HA = 'ha.postgres.env = "DSN"'


@pytest.mark.parametrize(
    ("keys", "expected_listen"),
    [
        ('address = ["a:1"]', "a:1"),
        ('address = ["a:1", "a:1"]', "a:1"),
        ('address = ["a:1", "b:2"]', "0.0.0.0:1"),
        ('address = ["a:1", "[fd00::1]:1"]', "[::]:1"),
        ('address = ["127.0.0.1:1", "localhost:2", "[::1]:3"]', "127.0.0.1:1"),
        ('address = ["a:1", "b:1"]\nlisten = "c:3"', "c:3"),
        (f'address = "a:1"\n{HA}', "0.0.0.0:1"),
        (HA, None),
    ],
)
def test_default_listen_can_be_bound_on_every_machine(keys, expected_listen):
    assert parse_network(f"[nodes.HQ]\n{keys}", PATH).nodes["HQ"].listen == expected_listen


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("[]", "Expected 1 to 8 addresses, not 0"),
        (str([f"a:{port}" for port in range(1, 10)]), "Expected 1 to 8 addresses, not 9"),
        ('["a:1", 2]', "Expected text"),
        ('[["a:1"]]', "Expected text"),
        ('["a:1", "b"]', "'b' is not an address"),
        ('["a:1", "0.0.0.0:1"]', "Peers cannot dial 0.0.0.0:1"),
        ('"a:1,b:1"', "'a:1,b:1' is not one address. Write a list"),
    ],
)
def test_invalid_list_is_rejected(value, expected_error):
    with pytest.raises(ConfigError, match=f"nodes.HQ.address: {expected_error}"):
        parse_network(f"[nodes.HQ]\naddress = {value}", PATH)


@pytest.mark.parametrize(
    ("hq_keys", "shop_keys", "expected"),
    [
        ('address = "a:1"', "", (("a:1",), False)),
        (f'address = "a:1"\n{HA}', "", (("a:1",), True)),
        ('address = ["b:1", "a:1"]', "", (("b:1", "a:1"), True)),
        ('address = "a:1"', 'channels."SHOP.TO.HQ".address = ["c:1", "d:1"]', (("c:1", "d:1"), True)),
    ],
)
def test_channel_dials_its_own_addresses_or_else_its_peers(hq_keys, shop_keys, expected):
    network = parse_network(f"[nodes.HQ]\n{hq_keys}\n[nodes.SHOP]\n{shop_keys}", PATH)
    spec = Topology(network, "SHOP").channels["SHOP.TO.HQ"]
    assert (spec.addresses, spec.can_fail_over) == expected


def test_address_in_two_lists_is_a_warning():
    network = parse_network('[nodes]\nA.address = ["a:1", "x:1"]\nB.address = ["x:1", "b:1"]', PATH)
    (warning,) = list_warnings(network)
    assert "have the same address, x:1" in warning


def test_added_node_has_a_list_only_for_several_addresses_and_its_certificate_names_all(network):
    test_network = network("[nodes.HQ]\n")
    edit.add_node(test_network.path, "ONE", addresses=["a:1"])
    edit.add_node(test_network.path, "TWO", addresses=["b:1", "c:1"])
    assert 'address = "a:1"' in test_network.path.read_text()
    test_network.issue_certificates()
    node = load_network(test_network.path).nodes["TWO"]
    certificate = x509.load_pem_x509_certificate((node.tls_dir / "node.crt").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert node.addresses == ("b:1", "c:1")
    assert {"b", "c"} <= set(names.get_values_for_type(x509.DNSName))
