from pathlib import Path

import pytest

from qmgr.config import parse_network
from qmgr.errors import ConfigError

NETWORK = """
[nodes.HQ]
address = "hq:1414"
data = "/srv/data/hq"
[nodes.SHOP1]
[systems.erp]
node = "HQ"
[systems.till1]
node = "SHOP1"
groups = ["tills"]
[classes.sale]
[files.sources.sales]
system = "tills"
class = "sale"
"""


def parse_bridges(text):
    return parse_network(NETWORK + text, Path("/etc/qmgr/qmgr.toml")).bridges


def test_defaults_and_placeholders():
    source, destination = parse_bridges(
        'directory = "out/{node}/{system}"\n[files.destinations.in]\nsystem = "erp"\ndirectory = "/in"\nmode = "0640"'
    )
    assert (source.pattern, source.settle_time, source.key, destination.mode) == ("*", 2, None, "640")
    assert source.resolve_directory(Path("/etc"), "SHOP1", "till1") == Path("/etc/out/SHOP1/till1")


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "The key directory is missing"),
        ('directory = "."', "contains the network file"),
        ('directory = "/"', "overlaps /etc/qmgr/var/SHOP1, the data directory of SHOP1"),
        ('directory = "var"', "the data directory of SHOP1"),
        ('directory = "out/../var/{node}/x"', "the data directory of SHOP1"),
        ('directory = "//srv/data/hq"', "the data directory of HQ"),
        ('directory = "tls/SHOP1"', "the tls_dir of SHOP1"),
        ('directory = "tls"', "the certificate authority"),
        ('directory = "{shop}"', r"Unknown placeholder \{shop\}"),
        ('directory = "out"\npattern = "a/*.xml"', "reads no subdirectories"),
        ('directory = "out"\nkey = "filename"', r'write "\{filename\}"'),
        ('directory = "out"\nsettle_time = "0s"', "1ms or more"),
        (
            'directory = "out"\n[files.destinations.in]\nsystem = "till1"\ndirectory = "./out/"',
            "send the destination's",
        ),
        ('directory = "out"\n[files.destinations.in]\nsystem = "erp"\ndirectory = "in"\nmode = 644', "octal"),
    ],
)
def test_invalid_setting_is_refused(text, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        parse_bridges(text)


def test_paths_on_other_nodes_do_not_conflict():
    text = 'directory = "/srv/data"\n[files.destinations.in]\nsystem = "tills"\ndirectory = "x"\n'
    text += '[files.sources.prices]\nsystem = "erp"\nclass = "sale"\ndirectory = "x"'
    assert len(parse_bridges(text)) == 3


@pytest.mark.parametrize(
    ("pattern", "other_pattern", "is_overlap"),
    [
        ("*", "*", True),
        ("*", "*.xml", True),
        ("sale*.xml", "*.xml", True),
        ("[ab]*", "[ab]*", True),
        ("*.csv", "*.xml", False),
        ("[!a]*", "[a]*", False),
        ("*", ".*", False),
    ],
)
def test_sources_share_a_directory_only_with_patterns_that_do_not_overlap(pattern, other_pattern, is_overlap):
    text = f'directory = "out"\npattern = "{pattern}"\n[files.sources.other]\nsystem = "till1"\nclass = "sale"\n'
    text += f'directory = "out"\npattern = "{other_pattern}"'
    if is_overlap:
        with pytest.raises(ConfigError, match="either source could take a file"):
            parse_bridges(text)
    else:
        assert len(parse_bridges(text)) == 2


@pytest.mark.parametrize("pattern", ["*.xml;*.csv", "*.xml, *.csv", "*.{xml,csv}", "{system}*", r".*\.xml"])
def test_pattern_in_another_syntax_is_refused(pattern):
    with pytest.raises(ConfigError, match="would be matched literally"):
        parse_bridges(f"directory = 'out'\npattern = '{pattern}'")


@pytest.mark.parametrize(
    ("pattern", "expected_pattern"), [("{*}.xml", "{*}.xml"), ("sale, *.xml", "sale, *.xml"), ("и\u0306*", "\u0439*")]
)
def test_valid_pattern_is_normalized_as_names_are(pattern, expected_pattern):
    assert parse_bridges(f"directory = 'out'\npattern = '{pattern}'")[0].pattern == expected_pattern


def test_members_of_a_group_on_one_node_need_their_own_directories():
    second_till = '\n[systems.till2]\nnode = "SHOP1"\ngroups = ["tills"]'
    assert parse_bridges('directory = "out/{system}"' + second_till)
    with pytest.raises(ConfigError, match=r"Put \{system\} in the directory"):
        parse_bridges('directory = "out"' + second_till)
