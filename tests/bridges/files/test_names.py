import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmgr.bridges.files import names


@pytest.mark.parametrize(
    ("pattern", "matching_names", "other_names"),
    [
        ("*", ["a", "a.xml", "a\nb", "temp"], [".a", "a.tmp", "A.PART", "a~", "~$a.xlsx", ".qmgr-rejected"]),
        ("sale*", ["sale1.xml"], ["sale1.xml.tmp", "Sale1.xml"]),
        ("*.tmp", ["a.tmp"], [".a.tmp"]),
        (".*", [".a"], [".qmgr-rejected"]),
        ("й?.csv", ["йя.csv", "и\u0306я.csv"], ["й.csv"]),
    ],
)
def test_pattern_takes_hidden_and_temporary_names_only_on_request(pattern, matching_names, other_names):
    is_matching = names.compile_pattern(pattern)
    assert [name for name in matching_names + other_names if is_matching(name.encode())] == matching_names


def test_long_name_keeps_its_extension_and_whole_characters():
    assert names.decode_header("я" * 300 + ".xml", "id").decode() == "я" * 125 + ".xml"


@pytest.mark.slow
@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.one_of(st.text(), st.binary(), st.text("./я\0", min_size=200, max_size=400)))
def test_any_header_gives_visible_names_in_the_directory(value):
    alternatives = names.iter_alternatives(names.decode_header(value, "id"), "0" * 36)
    first_names = {next(alternatives) for _ in range(3)}
    assert len(first_names) == 3
    for name in first_names:
        assert 0 < len(name) <= 255
        assert not name.startswith(b".")
        assert not set(name) & set(b"/\0")
